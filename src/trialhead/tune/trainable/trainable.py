"""The class form of a trainable, and the counters that Tune sums for either form."""

from __future__ import annotations

import os
import pickle
import socket
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from trialhead import _checkpoints as checkpoints
from trialhead._worker import session
from trialhead.tune.checkpoint import Checkpoint
from trialhead.tune.execution.placement_groups import PlacementGroupFactory

_SUMMED = {"timesteps_this_iter": "timesteps_total", "episodes_this_iter": "episodes_total"}


class Totals:
    """Sums `timesteps_this_iter` and `episodes_this_iter` over a trial's results."""

    def __init__(self, resumed: Mapping[str, Any]) -> None:
        self._sums = {total: resumed[total] for total in _SUMMED.values() if resumed.get(total) is not None}
        self._timesteps_at_restore = self._sums.get("timesteps_total", 0)

    def added_to(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(metrics, (dict, Mapping)):  # `dict` first spares each report the slow check.
            for step, total in _SUMMED.items():
                if metrics.get(step) is not None:
                    self._sums[total] = self._sums.get(total, 0) + metrics[step]
            if self._sums:
                sums = dict(self._sums)
                if "timesteps_total" in sums:
                    sums["timesteps_since_restore"] = sums["timesteps_total"] - self._timesteps_at_restore
                return {**sums, **metrics}
        return metrics


_DICT_FILE = "_dict_checkpoint.pkl"


class TrainingResult(NamedTuple):
    checkpoint: checkpoints.Checkpoint
    metrics: Mapping[str, Any]


class Trainable:
    """A trainable as a class. Override `setup`, `step`, `save_checkpoint` and `load_checkpoint`.

    Tune calls `step` until a result has `done=True`, or a stopper or scheduler ends the trial. Outside Tune,
    drive it with `train`, `save`, `restore`, `reset` and `stop`.

    Args:
        config: The trial's config, which is kept as `self.config` and passed to `setup`.
        storage: Refused. Set `RunConfig(storage_path=...)`.

    Example:
        >>> class Halving(tune.Trainable):
        ...     def step(self):
        ...         return {"loss": self.config["start"] / 2**self.iteration, "done": self.iteration == 2}
        >>> results = tune.Tuner(Halving, param_space={"start": 8}).fit()
        >>> results[0].metrics["loss"]
        2.0
    """

    _since_restore: tuple[int, float]
    _totals: Totals
    _own_metrics: Mapping[str, Any]

    def __init__(self, config: dict[str, Any] | None = None, storage: None = None) -> None:
        _refuse_storage(storage)
        self.config = config or {}
        self._logdir: str | None = None
        self._start_from({})
        self.setup(self.config)

    def setup(self, config: dict[str, Any]) -> None:
        """Builds the model and loads the data. Called once, before the first `step`.

        Args:
            config: The trial's config. Objects from `with_parameters` follow it, as keywords.
        """

    def step(self) -> dict[str, Any]:
        """Trains for one iteration, and returns its metrics."""
        raise NotImplementedError(
            f"{type(self).__name__} must define step(), which returns a dict of metrics."
        )

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Saves the state: writes files into the folder, or returns a dict for `load_checkpoint`.

        Args:
            checkpoint_dir: A local folder, which becomes the checkpoint.
        """
        raise NotImplementedError(f"{type(self).__name__} must define save_checkpoint(checkpoint_dir).")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Loads the state that `save_checkpoint` saved.

        Args:
            checkpoint: The dict that it returned, or else the path of a folder with its files.
        """
        raise NotImplementedError(f"{type(self).__name__} must define load_checkpoint(checkpoint).")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Under `reuse_actors`, turns this instance into a new trial. Return True, or `setup` runs again.

        Args:
            new_config: The new trial's config.
        """
        return False

    def cleanup(self) -> None:
        """Releases what `setup` took."""

    def log_result(self, result: dict[str, Any]) -> None:
        """Called after each `step`, in the trial's own process.

        Args:
            result: The step's metrics, with the keys that Tune adds.
        """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """What a trial needs: a dict, a `PlacementGroupFactory`, or None for 1 CPU.

        Args:
            config: The trial's config.
        """
        return None

    @property
    def iteration(self) -> int:
        """The number of steps so far, with those from before a restore."""
        return self._iteration

    training_iteration = iteration

    @property
    def logdir(self) -> str:
        """A local folder for the trial's own files."""
        if active := session.current():
            return active.work_dir
        if self._logdir is None:
            import tempfile

            self._logdir = tempfile.mkdtemp(prefix=f"{type(self).__name__}_")
        return self._logdir

    @property
    def trial_id(self) -> str:
        """The trial's id, or "default" outside Tune."""
        return active.launch.job if (active := session.current()) else "default"

    @property
    def trial_name(self) -> str:
        """The trial's name, or "default" outside Tune."""
        return active.launch.job_name if (active := session.current()) else "default"

    @property
    def trial_resources(self) -> PlacementGroupFactory | None:
        """What the trial has reserved, or None outside Tune."""
        active = session.current()
        return PlacementGroupFactory._from_request(active.launch.request) if active else None

    def get_config(self) -> dict[str, Any]:
        """The trial's config."""
        return self.config

    def train(self) -> dict[str, Any]:
        """Takes one `step`, and returns its metrics with the keys that Tune adds."""
        began = time.perf_counter()
        metrics = self.step()
        if not isinstance(metrics, Mapping):
            raise ValueError(f"{type(self).__name__}.step returned {metrics!r}. Return a dict of metrics.")
        seconds = metrics.get("time_this_iter_s") or time.perf_counter() - began
        self._iteration += 1
        self._since_restore = (self._since_restore[0] + 1, self._since_restore[1] + seconds)
        self._total_s += seconds
        self._own_metrics = self._totals.added_to(metrics)
        self._last_result = {
            "done": False,
            "training_iteration": self._iteration,
            "timestamp": int(time.time()),
            "time_this_iter_s": seconds,
            **self._own_metrics,
            "trial_id": self.trial_id,
            "date": time.strftime("%Y-%m-%d_%H-%M-%S"),
            "time_total_s": self._total_s,
            "pid": os.getpid(),
            "hostname": socket.gethostname(),
            "node_ip": os.environ.get("TRIALHEAD_NODE_IP", "127.0.0.1"),
            "config": self.config,
            "iterations_since_restore": self._since_restore[0],
            "time_since_restore": self._since_restore[1],
        }
        self.log_result(self._last_result)
        return self._last_result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> TrainingResult:
        """Calls `save_checkpoint`, and returns the checkpoint with the last result, for `restore`.

        Args:
            checkpoint_dir: The folder to save in. By default, a new temporary one.
        """
        import tempfile

        folder = os.fspath(checkpoint_dir or tempfile.mkdtemp(prefix="checkpoint_"))
        os.makedirs(folder, exist_ok=True)
        saved = self.save_checkpoint(folder)
        if isinstance(saved, dict):
            import cloudpickle

            with open(os.path.join(folder, _DICT_FILE), "wb") as file:
                cloudpickle.dump(saved, file)
        elif saved is not None and os.path.normpath(str(saved)) != os.path.normpath(folder):
            raise ValueError(
                f"save_checkpoint returned {saved!r}. Write into the checkpoint_dir that it is given, and "
                "return None, that same folder, or a dict."
            )
        return TrainingResult(Checkpoint.from_directory(folder), self._last_result)

    def restore(
        self, checkpoint_path: TrainingResult | checkpoints.Checkpoint | str | os.PathLike[str]
    ) -> None:
        """Calls `load_checkpoint`.

        Args:
            checkpoint_path: A checkpoint, its path, or what `save` returned, which restores the counters too.
        """
        source = checkpoint_path
        if isinstance(source, TrainingResult):
            self._start_from(source.metrics)
            source = source.checkpoint
        elif not isinstance(source, checkpoints.Checkpoint):
            source = Checkpoint(os.fspath(source))
        with source.as_directory() as folder:
            if os.path.exists(os.path.join(folder, _DICT_FILE)):
                with open(os.path.join(folder, _DICT_FILE), "rb") as file:
                    self.load_checkpoint(pickle.load(file))
            else:
                self.load_checkpoint(folder)

    def reset(self, new_config: dict[str, Any], storage: None = None) -> bool:
        """Calls `reset_config`. If that returns True, so does this, and the counters start over.

        Args:
            new_config: The new trial's config.
            storage: Refused, as in the constructor.
        """
        _refuse_storage(storage)
        self.config = new_config
        if not self.reset_config(new_config):
            return False
        self._start_from({})
        return True

    def stop(self) -> None:
        """Calls `cleanup`."""
        self.cleanup()

    def _start_from(self, result: Mapping[str, Any]) -> None:
        self._iteration: int = result.get("training_iteration", 0)
        self._total_s: float = result.get("time_total_s", 0.0)
        self._since_restore = (0, 0.0)
        self._totals = Totals(result)
        self._last_result = dict(result)
        self._own_metrics = {}


def _refuse_storage(storage: object) -> None:
    if storage is not None:
        raise ValueError(f"storage is {storage!r}. Leave it out, and set RunConfig(storage_path=...).")
