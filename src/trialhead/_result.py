"""What one trial, or one training run, came to."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from trialhead._checkpoints import Checkpoint, checkpoint_at
from trialhead._core.rows import FILLED_IN_KEYS, checkpoint_result, last_result_of
from trialhead._core.score import NAN, rank_of
from trialhead._core.state import Attempt, Job, StoredCheckpoint
from trialhead._history import frames
from trialhead._history.errors import error_of, final_failure
from trialhead._history.history import History
from trialhead._history.ranking import check_mode, name_the_keys
from trialhead._history.reader import open_run, read_each_sweep
from trialhead._model.errors import NotARunError
from trialhead._model.layout import sweep_address
from trialhead._model.provenance import Provenance
from trialhead._model.specs import Objective, Parent, Reason
from trialhead._model.values import are_same, flatten, lookup

if TYPE_CHECKING:
    from pandas import DataFrame

    from trialhead._present.why import Findings

_R = TypeVar("_R", bound="Result")
_Opener = Callable[..., History]
_FIELDS = (
    *("metrics", "config", "checkpoint", "best_checkpoints", "error", "path", "filesystem", "stop_reason"),
    *("code_version", "provenance", "seed", "return_value", "metrics_dataframe", "rank_metrics_dataframe"),
    "parent",
)


class Result:
    """The outcome of a trial or a training run.

    `fit()` and `Result.from_path` make these, and each field is then loaded when it is first read.

    Args:
        metrics: The last report.
        checkpoint: The latest checkpoint.
        error: Why it failed, if it did.
        path: Its folder.
        metrics_dataframe: One row for each report.
        best_checkpoints: The kept checkpoints, each with its metrics.
        return_value: What the training loop returned on rank 0.
    """

    _checkpoint_cls: type[Checkpoint] = Checkpoint
    _delimiter = "/"
    _run: History
    _job: Job

    def __init__(
        self,
        metrics: dict[str, Any] | None,
        checkpoint: Checkpoint | None,
        error: Exception | None,
        path: str,
        metrics_dataframe: DataFrame | None = None,
        best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] | None = None,
        *,
        return_value: Any = None,
    ) -> None:
        vars(self).update(dict.fromkeys(_FIELDS))
        self.metrics, self.checkpoint, self.error, self.path = metrics, checkpoint, error, path
        self.metrics_dataframe, self.best_checkpoints = metrics_dataframe, best_checkpoints or []
        self.config, self.return_value = (metrics or {}).get("config"), return_value

    @classmethod
    def _of(cls: type[_R], run: History, job: Job, checkpoint_cls: type[Checkpoint] = Checkpoint) -> _R:
        result = cls.__new__(cls)
        result._run, result._job, result._checkpoint_cls = run, job, checkpoint_cls
        result._delimiter = run.state.spec.delimiter
        return result

    @classmethod
    def from_path(
        cls: type[_R], path: str | os.PathLike[str], storage_filesystem: Any = None, *, trust: bool = False
    ) -> _R:
        """Reads back a trial from its folder, or a training run from `storage_path/name`.

        Args:
            path: The folder, or its URI.
            storage_filesystem: A PyArrow filesystem on which to find `path`.
            trust: Whether to unpickle stored objects, which may run any code. Otherwise they are stand-ins.
        """
        try:
            return cls._read(open_run, path, storage_filesystem, trust)
        except NotARunError:
            from trialhead._history.folders import open_any_run

        return cls._read(open_any_run, path, storage_filesystem, trust)  # Ray's take longer to look for.

    @classmethod
    def _read(
        cls: type[_R], opener: _Opener, path: str | os.PathLike[str], filesystem: Any, trust: bool
    ) -> _R:
        try:
            run = opener(path, filesystem, trust=trust)
        except NotARunError as not_a_run:
            return cls._of(*_find_trial(opener, os.fspath(path), filesystem, trust, not_a_run))
        if run.state.kind != "train" or not run.all_jobs:
            raise ValueError(
                f"{os.fspath(path)} is a whole run, not one result. Give a trial's folder, or read all "
                "the trials with tune.ResultGrid(tune.ExperimentAnalysis(path))."
            )
        return cls._of(run, run.all_jobs[0])

    @cached_property
    def metrics(self) -> dict[str, Any] | None:
        """The last report, nested as it was given."""
        state, job = self._run.state, self._job
        if job.last is None:
            return None if state.kind == "train" else {"trial_id": job.id, "config": self.config}
        last = last_result_of(state, job)
        saved = job.last.report.checkpoint
        if saved is not None and self._run.every_checkpoint[saved].validation == "validated":
            last.update(self._run.every_checkpoint[saved].validation_values)
        return dict(self._run.objects.revive(last))

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """The config that made `metrics`."""
        return dict(self._run.objects.revive(self._job.result_config))

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The latest checkpoint, or None if it has none."""
        kept = self._job.checkpoints
        return self._handles[kept[-1]] if kept else None

    @cached_property
    def best_checkpoints(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        """The kept checkpoints with their metrics, worst first. Without a score, oldest first."""
        state = self._run.state
        kept = [self._run.every_checkpoint[number] for number in self._job.checkpoints]
        pairs = [(self._handles[stored.id], self._metrics_at(stored)) for stored in kept]
        if (objective := state.spec.retention.score) is not None:
            pairs.sort(key=lambda pair: self._rank(pair[1], objective))
        return pairs

    @cached_property
    def error(self) -> Exception | None:
        """Why it failed, as a `TrialError` that is also an instance of the class that was raised."""
        failure = final_failure(self._job)
        return None if failure is None else error_of(self._run, failure)

    @cached_property
    def path(self) -> str:
        """Its folder, on `filesystem`."""
        return self._run.path_of(self._job)

    @cached_property
    def filesystem(self) -> Any:
        """The PyArrow filesystem that holds `path`."""
        return self._run.storage.filesystem

    @cached_property
    def stop_reason(self) -> Reason | None:
        """Why it ended: it returned, or which rung, stopper, budget, error or signal ended it."""
        return self._job.reason if self._job.ended else self._run.stop_reason

    @cached_property
    def code_version(self) -> str | None:
        """A digest of the code that made `metrics`."""
        return self._run.state.drivers[self._attempt.driver].started.code_version if self._attempt else None

    @cached_property
    def provenance(self) -> Provenance | None:
        """The git commit, command line and package versions of the `fit()` that made `metrics`."""
        return self._run.state.drivers[self._attempt.driver].started.provenance if self._attempt else None

    @cached_property
    def seed(self) -> int | None:
        """What its `random`, NumPy and torch were seeded with. Rank r had `seed + r`."""
        return self._attempt.seed if self._attempt else None

    @cached_property
    def parent(self) -> Parent | None:
        """Under `tune.continue_from`: the `run` and `trial` that it went on from, at which `iteration`."""
        return self._job.parent

    @cached_property
    def return_value(self) -> Any:
        """What the training loop returned on rank 0."""
        return self._run.objects.revive((self._job.returned or {}).get("value"))

    @cached_property
    def metrics_dataframe(self) -> DataFrame | None:
        """One row for each report, with flattened keys. A step that was redone appears once.

        A continued trial's begins with its parent's rows, which have that one's `trial_id`.
        """
        frame, rows = frames.history(self._run, self._job), self._run.rows(self._job)
        configs = {id(row.config): row.config for row in rows}
        if self._run.state.kind == "train" and len(configs) > 1:  # Tune's rows have their configs anyway.
            flat = {number: frames.flat(self._run, {"config": it}) for number, it in configs.items()}
            for key in dict.fromkeys(key for it in flat.values() for key in it):
                first, *others = (it.get(key) for it in flat.values())
                if key not in frame and not all(are_same(first, it) for it in others):
                    frame[key] = [flat[id(row.config)].get(key) for row in rows]
        return frame

    @cached_property
    def rank_metrics_dataframe(self) -> DataFrame | None:
        """What every rank reported, with `report` and `rank` columns."""
        return frames.history_by_rank(self._run, self._job)

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """Returns the kept checkpoint with the best value of a metric.

        Args:
            metric: The metric's name. A nested one is written as "eval/acc".
            mode: "min" or "max".

        Raises:
            RuntimeError: If no checkpoint has a number for the metric.
        """
        objective = Objective(metric, check_mode(mode))
        if not self.best_checkpoints:
            raise RuntimeError(f"{self.path} has no checkpoint. Pass one to report(..., checkpoint=...).")
        checkpoint, metrics = max(self.best_checkpoints, key=lambda pair: self._rank(pair[1], objective))
        if (rank := self._rank(metrics, objective))[0] <= NAN:
            keys = {key for _, saved in self.best_checkpoints for key in flatten(saved, self._delimiter)}
            detail = "It is NaN, or not a number." if metric in keys else name_the_keys(metric, keys)
            raise RuntimeError(f"No checkpoint of {self.path} can be ranked by {metric!r}. {detail}")
        if "_run" in vars(self):
            self._warn_if_a_better_is_gone(rank, objective)
        return checkpoint

    def get_checkpoint_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns the config that made a checkpoint. After a resume it may differ from `config`.

        Args:
            checkpoint: One of `best_checkpoints`.
        """
        self._require_run("get_checkpoint_config(...)")
        for number, handle in self._handles.items():
            if handle.path == checkpoint.path:
                row = self._run.every_checkpoint[number].row
                return dict(self._run.objects.revive(row.config if row else self._job.config))
        raise ValueError(f"{checkpoint} is not a checkpoint of {self.path}. Give one of best_checkpoints.")

    def why(self) -> Findings:
        """The findings about this trial or the whole run, worst first. Print them to read them."""
        from trialhead._present.why import Findings, why

        self._require_run("why()")
        whole = self._run.state.kind == "train"
        return Findings(it for it in why(self._run) if whole or not it.trials or self._job.id in it.trials)

    @property
    def _attempt(self) -> Attempt | None:
        """The one that made `metrics`, or else the latest."""
        return self._job.last.attempt if self._job.last else next(reversed(self._job.attempts), None)

    def _require_run(self, call: str) -> None:
        if "_run" not in vars(self):
            raise RuntimeError(
                f"This Result is a copy without its run. Use Result.from_path(result.path).{call}."
            )

    @cached_property
    def _handles(self) -> dict[int, Checkpoint]:
        """One object for each checkpoint, because checkpoints compare by identity."""
        storage, stored = self._run.storage, self._run.every_checkpoint
        return {
            n: checkpoint_at(storage, stored[n].path, self._checkpoint_cls) for n in self._job.checkpoints
        }

    def _metrics_at(self, stored: StoredCheckpoint) -> dict[str, Any]:
        return dict(self._run.objects.revive(checkpoint_result(self._run.state, self._job, stored)))

    def _rank(self, metrics: dict[str, Any], objective: Objective) -> tuple[int, float]:
        return rank_of(lookup(metrics, objective.metric, self._delimiter), objective)

    def _warn_if_a_better_is_gone(self, best: tuple[int, float], objective: Objective) -> None:
        """Retention may have gone by age, by another metric, or by the other mode."""
        state = self._run.state
        gone = (it for it in self._run.checkpoints_of(self._job) if it.reason and it.row)
        ranks = ((self._rank(checkpoint_result(state, self._job, it), objective), it) for it in gone)
        rank, better = max(ranks, key=lambda pair: pair[0], default=(best, None))
        if better and rank > best:
            logging.getLogger("trialhead.checkpoints").warning(
                "%s had a better %s (%g) than any kept checkpoint, and is gone: %s.",
                *(better.path, objective.metric, objective.signed(rank[1]), better.reason),
            )

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result stands alone, without the rest of its run and without its secrets."""
        source = self
        if "_run" in vars(self) and self._run.objects.secrets:
            view = copy.copy(self._run)
            view.objects = view.objects.hiding()
            source = self._of(view, self._job, self._checkpoint_cls)
        return {name: getattr(source, name) for name in (*_FIELDS, "_delimiter")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(dict.fromkeys(_FIELDS), **state)  # A stored one may lack later fields.

    def _shown(self) -> dict[str, Any]:
        reported = self.metrics and {k: v for k, v in self.metrics.items() if k not in FILLED_IN_KEYS}
        shown = {
            "error": self.error,
            "metrics": reported,
            # A training loop's whole config may hold data and secrets.
            "config": (self._job.result_config if "_job" in vars(self) else self.config) or None,
            "path": self.path,
            "checkpoint": self.checkpoint,
            "stop_reason": self.stop_reason and str(self.stop_reason),
        }
        return {name: value for name, value in shown.items() if value is not None}

    def __repr__(self) -> str:
        return (
            "Result(\n" + ",\n".join(f"  {name}={value!r}" for name, value in self._shown().items()) + "\n)"
        )

    def _repr_html_(self) -> str:
        from trialhead._present.html import result_html

        return result_html(self._shown(), self._delimiter)


def _find_trial(
    opener: _Opener, path: str, filesystem: Any, trust: bool, not_a_run: NotARunError
) -> tuple[History, Job]:
    if filesystem is None and "://" not in path:
        path = os.path.abspath(os.path.expanduser(path))
    path = parent = path.rstrip("/")
    while (parent := parent.rpartition("/")[0]) and not parent.endswith((":", "/")):
        try:  # trial_dirname_creator may have put the trial several folders down.
            run = opener(parent, filesystem, trust=trust)
        except (ValueError, OSError):
            continue
        folder = path[len(parent) + 1 :]
        if folder in run.state.other_folders:
            for number, sweep in enumerate(read_each_sweep(run.storage), 1):
                if any(job.folder == folder for job in sweep.all_jobs):
                    run = open_run(sweep_address(parent, number), filesystem, trust=trust)
        for job in chain(run.all_jobs.where("id", folder.__contains__), run.all_jobs):  # The likeliest first.
            if job.folder == folder:
                return run, job
        raise ValueError(f"The run {parent} has no trial in a folder named {folder!r}.") from None
    raise not_a_run from None
