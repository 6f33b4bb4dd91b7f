"""What a framework does on each worker around the training loop."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import cloudpickle

from trialhead._model.messages import Ranks
from trialhead._model.specs import TrainerKind

if TYPE_CHECKING:
    from trialhead._worker.session import Session

Gather = Callable[[Any], list[Any]]


class BackendWorker:
    """What `BackendConfig.setup` is given. All ranks must make the same collective calls, in order."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def rank(self) -> int:
        """Its number among all workers."""
        return self._session.launch.ranks.world_rank

    @property
    def world_size(self) -> int:
        """How many workers this attempt has."""
        return self._session.launch.ranks.world_size

    @property
    def host(self) -> str:
        """The IP address at which the others reach it."""
        return self._session.node_ip

    @property
    def gpus(self) -> list[int]:
        """Its own GPUs, by their numbers among those that it sees."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")  # The whole gang's on this node.
        return [visible.index(gpu) for gpu in self._session.launch.gpu_ids]

    def free_address(self) -> str:
        """Returns "host:port", with a port that is free now."""
        is_v6 = ":" in self.host
        with socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET) as probe:
            probe.bind((self.host, 0))
            return f"{f'[{self.host}]' if is_v6 else self.host}:{probe.getsockname()[1]}"

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every worker's value, by rank.

        Args:
            value: Anything that can be pickled.
        """
        return list(map(pickle.loads, self._session.all_gather("setup", cloudpickle.dumps(value))))

    def barrier(self) -> None:
        """Returns when every worker has called it."""
        self._session.collective("setup")


class BackendConfig:
    """The base of the frameworks' settings, such as `TorchConfig`. To add a framework, define `setup`.

    Example:
        >>> import contextlib, os
        >>> class Rendezvous(train.BackendConfig):
        ...     @contextlib.contextmanager
        ...     def setup(self, worker):
        ...         os.environ["PEERS"] = ",".join(worker.all_gather(worker.free_address()))
        ...         yield
        >>> trainer = train.DataParallelTrainer(lambda: os.environ["PEERS"], backend_config=Rendezvous())
        >>> result = trainer.fit()
        >>> result.return_value.startswith("127.0.0.1:")
        True
    """

    _trainer: TrainerKind = "train"
    _shares_gpus = False  # Whether a rank sees the GPUs of its gang's other ranks on its node.

    def __init_subclass__(cls) -> None:
        if "backend_cls" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.backend_cls would never be used. Define setup(self, worker) instead, a "
                "context manager that every worker enters around the training loop."
            )

    def setup(self, worker: BackendWorker) -> contextlib.AbstractContextManager[object]:
        """Returns a context manager that every worker enters before the loop, in each attempt.

        In a subclass of a framework's config, that framework is set up by then.

        Args:
            worker: This worker's place in the gang, and its way to the others.
        """
        return contextlib.nullcontext()

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """Ray's hook: makes a context manager that is entered inside that of `setup`."""
        return contextlib.nullcontext

    @contextlib.contextmanager
    def _users_hooks(self, session: Session) -> Iterator[None]:
        with self.setup(BackendWorker(session)), self.train_func_context():
            yield

    @contextlib.contextmanager
    def _joined(self, session: Session) -> Iterator[None]:
        """Entered on every rank, as part of start-up. Ranks find each other with `session.collective`."""
        yield

    @contextlib.contextmanager
    def _joined_by_launcher(self) -> Iterator[tuple[Ranks, Gather]]:
        """With `num_workers=0`: this process's place among those that a launcher such as torchrun started."""
        yield Ranks(), lambda value: [value]

    def _preloads(self) -> tuple[str, ...]:
        """Modules that the workers will need."""
        return ()
