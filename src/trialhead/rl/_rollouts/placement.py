"""How learners get episodes: by sampling them, or from rollout workers, to whom they send their weights."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trialhead.rl._generators.protocol import NamedWeights, in_buckets
from trialhead.rl._learning.learner import Learner
from trialhead.rl._ranks import Ranks
from trialhead.rl._records import Group
from trialhead.rl._rollouts.runner import EpisodeRunner, RolloutRequest

Pending = Callable[[], list[Group]]
"""Waits for a request's groups, and returns all of them on every learner."""


class Rollouts(Protocol):
    """Every learner makes the same calls, in the same order."""

    def publish(self, version: int) -> None:
        """Requests from now on are sampled with the learners' present weights, or later ones."""

    def submit(self, request: RolloutRequest) -> Pending: ...

    def sleep(self) -> None:
        """Leaves the learners' devices to an update, until the next `publish`."""

    def close(self) -> None: ...


class ColocatedRollouts:
    """Each learner samples a share. A generator that has the learner's own model is sent no weights."""

    def __init__(self, ranks: Ranks, learner: Learner, runner: EpisodeRunner, shares_model: bool) -> None:
        self._ranks, self._learner, self._runner, self._shares_model = ranks, learner, runner, shares_model
        self._version = -1

    def publish(self, version: int) -> None:
        self._version, generator = version, self._runner.generator
        generator.load_weights(() if self._shares_model else self._learner.whole_weights(), version)
        generator.wake()

    def submit(self, request: RolloutRequest) -> Pending:
        return partial(self._collect, request)

    def sleep(self) -> None:
        self._runner.generator.sleep()

    def close(self) -> None:
        pass

    def _collect(self, request: RolloutRequest) -> list[Group]:
        ours = self._runner.run(request.share(self._ranks.rank, self._ranks.learners), self._version)
        return [group for share in self._ranks.from_every_learner(ours) for group in share]


class RemoteRollouts:
    """The learners' end of the link to the rollout workers, who answer requests in the order given.

    A message is a request, None for the end, or a version. After a version come its buckets, each a layout
    and then one flat tensor, and None for their end.
    """

    def __init__(self, ranks: Ranks, learner: Learner) -> None:
        self._ranks, self._learner = ranks, learner
        self._awaited: deque[list[Group]] = deque()

    def publish(self, version: int) -> None:
        ranks = self._ranks
        self._tell(version)
        for bucket in in_buckets(self._learner.whole_weights()):
            if ranks.rank == 0:
                flat = torch.cat([weight.flatten() for weight in bucket.values()]).to(ranks.weights_device)
                self._tell((flat.dtype, {name: weight.shape for name, weight in bucket.items()}))
                dist.broadcast(flat, 0, ranks.weights)
        self._tell(None)

    def submit(self, request: RolloutRequest) -> Pending:
        self._tell(request)
        groups: list[Group] = []
        self._awaited.append(groups)
        return partial(self._collect, groups)

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        while self._awaited:
            self._receive()
        self._tell(None)

    def _tell(self, message: Any) -> None:
        if self._ranks.rank == 0:
            dist.broadcast_object_list([message], 0, self._ranks.requests)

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


class _Update(NamedTuple):
    weights: NamedWeights
    version: int


class RolloutWorker:
    """Answers requests. Weights change only between them, so that an episode comes from one version."""

    def __init__(self, ranks: Ranks, runner: EpisodeRunner, samples_ahead: bool) -> None:
        self._ranks, self._runner, self._samples_ahead = ranks, runner, samples_ahead
        self._requests: queue.SimpleQueue[RolloutRequest | BaseException | None] = queue.SimpleQueue()
        self._newest: deque[_Update] = deque(maxlen=1)

    def serve(self) -> None:
        ranks, version = self._ranks, -1
        sender = ThreadPoolExecutor(1, "trialhead-rl-results")
        for message in self._read_ahead() if self._samples_ahead else self._messages():
            if isinstance(message, _Update):
                self._runner.generator.load_weights(message.weights, version := message.version)
                del message  # It may hold a whole model.
                continue
            share = message.share(ranks.rank - ranks.learners, len(ranks.rollout_ranks))
            sending = sender.submit(
                dist.send_object_list, [self._runner.run(share, version)], 0, ranks.results
            )
            if self._samples_ahead:
                sending.add_done_callback(self._on_sent)
            else:
                sending.result()
        sender.shutdown()

    def _messages(self) -> Iterator[RolloutRequest | _Update]:
        """An update's weights arrive as they are read, so they take one bucket's memory."""
        for message in iter(self._hear, None):
            yield _Update(self._weights(), message) if isinstance(message, int) else message

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for dtype, shapes in iter(self._hear, None):
            sizes = [shape.numel() for shape in shapes.values()]
            flat = torch.empty(sum(sizes), dtype=dtype, device=self._ranks.weights_device)
            dist.broadcast(flat, 0, self._ranks.weights)
            for (name, shape), part in zip(shapes.items(), torch.split(flat, sizes), strict=True):
                yield name, part.view(shape)

    def _hear(self) -> Any:
        box = [None]
        dist.broadcast_object_list(box, 0, self._ranks.requests)
        return box[0]

    def _read_ahead(self) -> Iterator[RolloutRequest | _Update]:
        """A thread listens, so that the learners never wait for this worker to be free."""
        threading.Thread(target=self._listen, name="trialhead-rl-requests", daemon=True).start()
        while (request := self._requests.get()) is not None:
            if isinstance(request, BaseException):
                raise request
            if self._newest:
                yield self._newest.pop()
            yield request

    def _listen(self) -> None:
        try:
            if self._ranks.device.type == "cuda":
                torch.cuda.set_device(self._ranks.device)  # It is a setting of each thread.
            for message in self._messages():
                if isinstance(message, _Update):  # It waits on the host, since the generator fills the GPU.
                    self._newest.append(_Update([(n, w.cpu()) for n, w in message.weights], message.version))
                else:
                    self._requests.put(message)
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def _on_sent(self, sending: Future[None]) -> None:
        if error := sending.exception():
            self._requests.put(error)
