"""Sends each worker's commands to the agent on its node, and starts an agent where there is none."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from trialhead._engines.launchers.agent.client import AgentClient, StagedPayload
from trialhead._engines.launchers.agent.main import start_arguments
from trialhead._engines.protocol import ClusterNodes, Exit, Listener, Transport
from trialhead._model.messages import Launch
from trialhead._model.resources import Node, Slot
from trialhead._os.reactor import Reactor
from trialhead._worker.payload import Payload

IDLE_S = 10.0  # An autoscaler can't remove a node while an agent lives there.
IDLE_CHECK_S = 1.0
CLOSE_S = 10.0


class AgentLauncher:
    forks_here = False

    def __init__(
        self,
        transport: Transport,
        nodes: ClusterNodes,
        memory_limit_of: Callable[[Node], int | None],
        spare_share: float,
        keeps_idle_agents: bool = False,
    ) -> None:
        """With `keeps_idle_agents`, it is the allocator that gives idle nodes back."""
        self._transport, self._nodes = transport, nodes
        self._memory_limit_of, self._spare_share = memory_limit_of, spare_share
        self._ends_idle_agents = nodes.can_grow and not keeps_idle_agents
        self._preload: list[str] = []  # What one node's workers had to import, the others' will too.
        self._agents: dict[str, AgentClient] = {}  # By node.
        self._agent_of: dict[int, AgentClient] = {}  # By worker.
        self._env_of: dict[int, Mapping[str, str]] = {}
        self._staged: weakref.WeakKeyDictionary[Payload, StagedPayload] = weakref.WeakKeyDictionary()

    def open(self, reactor: Reactor, listener: Listener) -> None:
        self._reactor, self._listener = reactor, listener
        self._nodes.on_draining = self._on_draining
        self._close_idle_agents()

    def close(self) -> None:
        for agent in self._agents.values():
            agent.begin_closing()
        deadline = time.monotonic() + CLOSE_S
        for agent in self._agents.values():
            if agent.finish_closing(deadline) and not self._ends_idle_agents:
                self._transport.keep(agent.node, agent.channel)
            else:
                agent.channel.close()
        self._staged.clear()

    def spawn(self, worker: int, slot: Slot, payload: Payload, preload: Sequence[str] = ()) -> None:
        staged = self._staged.get(payload)
        if staged is None:
            staged = self._staged[payload] = StagedPayload(payload, self._transport)
            weakref.finalize(payload, self._reactor.call_soon, partial(_forget, self._agents, staged.name))
        if env := self._nodes.env_for(slot):
            self._env_of[worker] = env
        self._preload += preload
        agent = self._agent_of[worker] = self._agents.get(slot.node) or self._connect(slot.node)
        agent.spawn(worker, staged, self._preload)

    def send(self, worker: int, call_id: int, message: Any) -> None:
        if worker in self._env_of and isinstance(message, Launch):
            message = replace(message, env={**message.env, **self._env_of[worker]})
        if agent := self._agent_of.get(worker):
            agent.tell("send", worker, call_id, message)

    def signal(self, worker: int, signum: int) -> None:
        if agent := self._agent_of.get(worker):
            agent.signal(worker, signum)

    def phase(self, worker: int) -> str:
        return self._agent_of[worker].phase(worker)

    def _connect(self, node_id: str) -> AgentClient:
        node = self._nodes.node(node_id)
        channel = self._transport.connect(node, start_arguments())
        agent = AgentClient(node, channel, self._reactor, self._listener, self._on_exit, self._on_lost)
        agent.open(sys.argv, self._memory_limit_of(node), self._spare_share)
        self._agents[node_id] = agent
        return agent

    def _on_exit(self, worker: int, exit: Exit) -> None:
        del self._agent_of[worker]
        self._env_of.pop(worker, None)
        self._listener.on_exit(worker, exit)

    def _on_lost(self, agent: AgentClient, node_is_gone: bool) -> None:
        if self._agents.get(agent.node.id) is agent:
            del self._agents[agent.node.id]
        if node_is_gone:  # Sooner than the allocator would notice, so that the retry doesn't go there too.
            self._nodes.remove_node(agent.node.id)

    def _on_draining(self, node_id: str, deadline_ms: int) -> None:
        if agent := self._agents.get(node_id):
            agent.announce_drain(deadline_ms)

    def _close_idle_agents(self) -> None:
        self._reactor.call_later(IDLE_CHECK_S, self._close_idle_agents)
        for node_id, agent in list(self._agents.items()):
            is_idle = self._ends_idle_agents and self._reactor.now() - agent.idle_since > IDLE_S
            if not agent.workers and (is_idle or agent.drain):
                self._agents.pop(node_id).channel.close()


def _forget(agents: dict[str, AgentClient], payload: int) -> None:
    for agent in agents.values():
        agent.forget(payload)
