"""Starts links for the allocator, which learns from them what its nodes have. The launcher then uses them."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Sequence
from typing import Any

from trialhead._engines.launchers.fork.template import recipe_for
from trialhead._engines.protocol import Channel
from trialhead._engines.settings import EngineSettings
from trialhead._engines.slurm import client
from trialhead._engines.transports.slurm import payloads
from trialhead._engines.transports.slurm.link import Link
from trialhead._engines.transports.slurm.node import Setup
from trialhead._model.resources import Node, Resources

CLOSE_S = 10.0

_idle: dict[str, tuple[object, Link]] = {}  # Between runs, by node, with what each was started from.
os.register_at_fork(after_in_child=_idle.clear)


class SrunTransport:
    def __init__(self, settings: EngineSettings) -> None:
        self._recipe = recipe_for(settings)._replace(argv=())
        self._env = settings.env | ({"TMPDIR": settings.temp_dir} if settings.temp_dir else {})
        self.links: dict[str, Link] = {}  # By node.
        self._probe: str | None = None

    def start(self, node_id: str, options: Sequence[str], grant: Resources | None) -> Link:
        recipe, link = _idle.pop(node_id, (None, None))
        if link and (recipe != self._recipe or link.is_terminated or link.read() is None):
            link.close()
            link = None
        if link is None:
            self._probe = payloads.find_probe() if self._probe is None else self._probe
            shown = client.plain_environment()
            job_env = {name: it for name, it in os.environ.items() if grant and name not in shown}
            path, manages_gpus = list(self._recipe.path), client.config().manages_gpus
            setup = Setup(grant, manages_gpus, self._env, job_env, path, self._probe)
            link = Link(options, self._recipe.command, setup)
        self.links[node_id] = link
        return link

    def connect(self, node: Node, arguments: Sequence[str]) -> Channel:
        return self.links[node.id]

    def keep(self, node: Node, channel: Channel) -> None:
        """It stays the allocator's, until `close`."""

    def stage(self, frame: bytes) -> Any:
        return payloads.SharedFrame(frame) if len(frame) >= payloads.SHARED_FROM else frame

    def close(self, keep_warm: bool) -> None:
        ending = []
        for node_id, link in self.links.items():
            link.on_change = link.judge = link.wake = lambda: None
            if keep_warm and link.hello and not link.is_closed and node_id not in _idle:
                _idle[node_id] = self._recipe, link
            else:
                ending.append(link)
        _end(ending)


@atexit.register
def close_warm() -> None:
    _end([_idle.pop(node_id)[1] for node_id in list(_idle)])


def _end(links: Sequence[Link]) -> None:
    for link in links:
        link.close()
    deadline = time.monotonic() + CLOSE_S
    for link in links:
        link.has_ended.wait(max(0.0, deadline - time.monotonic()))
