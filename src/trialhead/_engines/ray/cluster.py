"""This process's connection to a Ray cluster: its nodes, its autoscaler, and the agents kept between runs."""

from __future__ import annotations

import copy
import ipaddress
import logging
import os
import socket
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from msgspec import Struct
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trialhead._engines.protocol import Channel
from trialhead._engines.ray import internals, tasks
from trialhead._engines.ray.autoscaler import NodeType, node_types_of
from trialhead._engines.settings import EngineSettings
from trialhead._model.errors import ClusterConnectionError
from trialhead._model.resources import ACCELERATOR_LABEL, Node
from trialhead._worker import ray_core

ray.cloudpickle.register_pickle_by_value(tasks)

ACCELERATOR_RESOURCE = "accelerator_type:"
_HEAD = "node:__internal_head__"
_CONNECT_TIMEOUT_S = 5.0
_HEAD_TIMEOUT_S = 30.0


class Census(Struct, frozen=True):
    nodes: tuple[Node, ...]  # Those that take new work.
    draining: dict[str, int]  # See `internals.draining_nodes`.


def take_census() -> Census:
    draining = internals.draining_nodes()
    alive = [node for node in ray.nodes() if node["Alive"]]
    places = Counter(map(_place_of, alive))
    nodes = (
        _node_from(node, ambiguous=places[_place_of(node)] > 1)
        for node in alive
        if node["NodeID"] not in draining
    )
    return Census(tuple(sorted(nodes, key=lambda node: (_HEAD not in node.resources, node.host))), draining)


def _place_of(node: Mapping[str, Any]) -> tuple[str, str]:
    return node["NodeManagerHostname"], node["NodeManagerAddress"]


def _node_from(node: Mapping[str, Any], ambiguous: bool) -> Node:
    host, ip = _place_of(node)
    name = (
        f"{host} ({ip}, node {node['NodeID'][:4]}..{node['NodeID'][-4:]})" if ambiguous else f"{host} ({ip})"
    )
    resources = {
        key: value for key, value in sorted(node["Resources"].items()) if key != "object_store_memory"
    }
    labels = dict(node.get("Labels") or {})
    for resource in resources:
        if resource.startswith(ACCELERATOR_RESOURCE):
            labels.setdefault(ACCELERATOR_LABEL, resource.removeprefix(ACCELERATOR_RESOURCE))
    return Node(node["NodeID"], name, resources, ip, labels=labels)


class Cluster:
    def __init__(self, is_ours: bool) -> None:
        self.is_ours = is_ours  # We called `ray.init`, and not the user.
        self.asked_address: str | None = None
        self.asked: object = None  # All else that went into that call.
        self.identity = _identity()
        self.idle_channels: dict[str, Channel] = {}  # By node. Their agents keep a template warm.
        self.address: str = ray.get_runtime_context().gcs_address
        config = self._autoscaler_config()
        self.node_types: tuple[NodeType, ...] | None = None if config is None else node_types_of(config)
        if config is None and internals.autoscaler_activity() is None:
            self.node_types = ()
        ray_core.let_references_travel()

    def close(self) -> None:
        still_connected = ray.is_initialized() and _identity() == self.identity
        while self.idle_channels and still_connected:
            self.idle_channels.popitem()[1].close()
        if self.is_ours and still_connected:
            ray.shutdown()

    def _autoscaler_config(self) -> dict[str, Any] | None:
        port = self.address.rpartition(":")[2]
        head = next(
            (node["NodeID"] for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"]), ""
        )
        if head in ("", ray.get_runtime_context().get_node_id()):
            return tasks.autoscaler_config(port)
        on_head = NodeAffinitySchedulingStrategy(head, soft=False)
        task = ray.remote(num_cpus=0, scheduling_strategy=on_head, runtime_env=tasks.PLAIN_ENVIRONMENT)
        try:
            config: dict[str, Any] | None = ray.get(
                task(tasks.autoscaler_config).remote(port), timeout=_HEAD_TIMEOUT_S
            )
        except ray.exceptions.RayError:
            return None
        return config


_current: Cluster | None = None


def connect(settings: EngineSettings) -> Cluster:
    """Uses the connection that this process has, whoever made it."""
    global _current
    asked = (settings.runtime_env, settings.ray_options, settings.temp_dir)
    if _current and _current.is_ours:
        moved = settings.address not in ("auto", _current.address, _current.asked_address)
        if moved or asked != _current.asked:  # Such as by an `init` after a run that had none.
            disconnect()
    if not ray.is_initialized():
        _init_ray(settings)
        _current = Cluster(is_ours=True)
        _current.asked_address, _current.asked = settings.address, asked
    elif ray.util.client.ray.is_connected():
        raise ClusterConnectionError("a Ray Client address", _NO_CLIENT)
    elif _current is None or _current.identity != _identity():
        _current = Cluster(is_ours=False)
    if not _current.is_ours:
        _refuse_what_comes_too_late(settings, _current.address)
    return _current


def _refuse_what_comes_too_late(settings: EngineSettings, connected_to: str) -> None:
    if settings.address and settings.address != "auto" and not _is_same(settings.address, connected_to):
        advice = (
            f"ray.init has joined the one at {connected_to}. Call ray.shutdown() first, or give no address."
        )
        raise ClusterConnectionError(settings.address, advice)
    names = (settings.runtime_env.keys() - {"env_vars"}) | settings.ray_options.keys()
    if settings.temp_dir:
        in_use = ray.get_runtime_context().get_temp_dir()
        if os.path.realpath(settings.temp_dir) != os.path.realpath(in_use):
            names.add("_temp_dir")
    for name in sorted(names):
        raise ValueError(f"ray.init was called already, so {name} can't take effect. Pass it to ray.init.")


def _is_same(one: str, other: str) -> bool:
    return one == other or bool(_endpoints(one) & _endpoints(other))


def _endpoints(address: str) -> set[tuple[str, str]]:
    """As in Ray, `localhost` stands for this node's own address."""
    host, _, port = address.rpartition(":")
    try:
        ips = {str(found[4][0]) for found in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return set()
    return {
        (ray.util.get_node_ip_address() if ipaddress.ip_address(ip).is_loopback else ip, port) for ip in ips
    }


def disconnect() -> None:
    global _current
    cluster, _current = _current, None
    if cluster:
        cluster.close()


def _identity() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.gcs_address, context.get_worker_id()


_NO_CLIENT = (
    "The driver must run on one of the cluster's nodes. Start it with `ray job submit -- python SCRIPT`, "
    'or on the head with the address "auto".'
)


def _init_ray(settings: EngineSettings) -> None:
    address = settings.address or "auto"
    if "://" in address:
        raise ClusterConnectionError(address, f"That is not the head's host:port. {_NO_CLIENT}")
    if address != "auto":
        _knock(address)
    options = {"logging_level": logging.WARNING, "_temp_dir": settings.temp_dir, **settings.ray_options}
    try:
        ray.init(
            address,
            runtime_env=copy.copy(settings.runtime_env) or None,  # Ray rewrites its paths.
            log_to_driver=settings.log_to_driver,
            **options,
        )
    except ConnectionError as error:
        advice = f"{str(error).rstrip('.')}. Start one with `ray start --head`, or give no address."
        raise ClusterConnectionError(address, advice) from None


def _knock(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise ClusterConnectionError(address, 'Give "auto", or the head\'s host:port, such as 10.0.0.1:6379.')
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        advice = (
            f"{error.strerror or 'It did not answer'}. Check the address and RAY_ADDRESS, and `ray status`."
        )
        raise ClusterConnectionError(address, advice) from None
