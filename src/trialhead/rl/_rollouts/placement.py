"""How learners get episodes: by playing them, or from rollout workers, to whom they send their weights."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trialhead.rl._learning.learner import Learner
from trialhead.rl._models import trainable
from trialhead.rl._ranks import Ranks
from trialhead.rl._records import Group
from trialhead.rl._rollouts.runner import RolloutRequest

Sample = Callable[[RolloutRequest, int], list[Group]]
Pending = Callable[[], list[Group]]
"""Waits for an order's groups, and returns all of them on every learner."""


class Rollouts(Protocol):
    """Every learner makes the same calls, in the same order."""

    def publish(self, version: int) -> None:
        """Orders from now on are played with the learners' present weights, or later ones."""

    def submit(self, order: RolloutRequest) -> Pending: ...

    def close(self) -> None: ...


class ColocatedRollouts:
    """Each learner plays a share. Replies end at different times, so under FSDP it uses a whole `copy`."""

    def __init__(self, ranks: Ranks, learner: Learner, play: Sample, copy: Any) -> None:
        self._ranks, self._learner, self._play = ranks, learner, play
        self._copy = None if copy is None else trainable(copy)
        self._version = -1

    def publish(self, version: int) -> None:
        self._version = version
        if self._copy:
            for name, weight in self._learner.whole_weights():
                self._copy[name].data.copy_(weight)

    def submit(self, order: RolloutRequest) -> Pending:
        return partial(self._collect, order)

    def close(self) -> None:
        pass

    def _collect(self, order: RolloutRequest) -> list[Group]:
        ours = self._play(order.share(self._ranks.rank, self._ranks.learners), self._version)
        return [group for share in self._ranks.from_every_learner(ours) for group in share]


class RemoteRollouts:
    """The learners' end of the link to the rollout workers, who answer orders in the order given."""

    def __init__(self, ranks: Ranks, learner: Learner) -> None:
        self._ranks, self._learner = ranks, learner
        self._awaited: deque[list[Group]] = deque()

    def publish(self, version: int) -> None:
        self._tell(version)
        for _, weight in self._learner.whole_weights():
            if self._ranks.rank == 0:
                dist.broadcast(weight.to(self._ranks.weights_device).contiguous(), 0, self._ranks.weights)

    def submit(self, order: RolloutRequest) -> Pending:
        self._tell(order)
        groups: list[Group] = []
        self._awaited.append(groups)
        return partial(self._collect, groups)

    def close(self) -> None:
        while self._awaited:
            self._receive()
        self._tell(None)

    def _tell(self, message: RolloutRequest | int | None) -> None:
        if self._ranks.rank == 0:
            dist.broadcast_object_list([message], 0, self._ranks.orders)

    def _collect(self, groups: list[Group]) -> list[Group]:
        while any(groups is awaited for awaited in self._awaited):
            self._receive()
        return self._ranks.from_first_learner(groups)

    def _receive(self) -> None:
        groups = self._awaited.popleft()
        for rank in self._ranks.rollout_ranks if self._ranks.rank == 0 else ():
            box: list[Any] = [None]
            dist.recv_object_list(box, rank, self._ranks.results)
            groups += box[0]


class RolloutWorker:
    """Plays orders. Threads listen and answer, so that neither side waits for the other to be free."""

    def __init__(self, ranks: Ranks, model: Any, play: Sample, samples_ahead: bool) -> None:
        self._ranks, self._weights, self._play = ranks, list(trainable(model).values()), play
        self._samples_ahead = samples_ahead
        self._orders: queue.SimpleQueue[RolloutRequest | BaseException | None] = queue.SimpleQueue()
        self._newest: deque[tuple[int, list[Tensor]]] = deque(maxlen=1)

    def serve(self) -> None:
        ranks, version = self._ranks, -1
        threading.Thread(target=self._listen, name="trialhead-rl-orders", daemon=True).start()
        sender = ThreadPoolExecutor(1, "trialhead-rl-results")
        while (order := self._orders.get()) is not None:
            if isinstance(order, BaseException):
                raise order
            if self._newest:  # Only between orders, so that an episode comes from one version.
                version = self._adopt(*self._newest.pop())
            groups = self._play(order.share(ranks.rank - ranks.learners, len(ranks.rollout_ranks)), version)
            sender.submit(dist.send_object_list, [groups], 0, ranks.results).add_done_callback(self._on_sent)
        sender.shutdown()

    def _adopt(self, version: int, received: list[Tensor]) -> int:
        for weight, new in zip(self._weights, received, strict=True):
            weight.data = new.to(weight.device)
        return version

    def _on_sent(self, sending: Future[None]) -> None:
        if error := sending.exception():
            self._orders.put(error)

    def _listen(self) -> None:
        try:
            if self._ranks.device.type == "cuda":
                torch.cuda.set_device(self._ranks.device)  # It is a setting of each thread.
            while True:
                box: list[Any] = [None]
                dist.broadcast_object_list(box, 0, self._ranks.orders)
                if isinstance(box[0], int):
                    self._newest.append((box[0], [self._receive(weight) for weight in self._weights]))
                    continue
                self._orders.put(box[0])
                if box[0] is None:
                    return
        except BaseException as error:
            self._orders.put(error)

    def _receive(self, weight: Tensor) -> Tensor:
        device = self._ranks.weights_device
        # In lockstep nothing is being sampled now, so the model's own memory can be written to.
        in_place = not self._samples_ahead and weight.device == device and weight.is_contiguous()
        buffer = weight.data if in_place else torch.empty(weight.shape, dtype=weight.dtype, device=device)
        dist.broadcast(buffer, 0, self._ranks.weights)
        return buffer
