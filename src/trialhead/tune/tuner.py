"""The entry point of a sweep."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trialhead._model.checks import check_count, check_type
from trialhead._model.lazy import collector_paused
from trialhead.tune._sweep.arguments import Sweep, checked_trainable
from trialhead.tune.config import ResumeConfig, RunConfig, TuneConfig, as_run_config

if TYPE_CHECKING:
    from trialhead._history import History
    from trialhead.tune.confirm import Confirm
    from trialhead.tune.continuation import Continuation
    from trialhead.tune.result_grid import ResultGrid


class Tuner:
    """Runs a trainable once for each config from `param_space`, each time in a fresh process.

    Args:
        trainable: A function of the config, a `Trainable` subclass, or the name that one is registered as.
        param_space: The config, with domains such as `tune.uniform` in place of the values to search.
            Or what `tune.continue_from` returns.
        tune_config: What to optimise, and how to search.
        run_config: Where the sweep is stored, when its trials stop, and what it shows.

    Example:
        >>> results = tune.Tuner(
        ...     lambda config: {"loss": (config["x"] - 2) ** 2},
        ...     param_space={"x": tune.grid_search([1, 2, 3])},
        ...     tune_config=tune.TuneConfig(metric="loss", mode="min"),
        ... ).fit()
        >>> results.get_best_result().config
        {'x': 2}
    """

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Mapping[str, Any] | Continuation | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        checked_trainable(trainable)
        origins = []
        if not isinstance(param_space, Mapping | None):
            from trialhead.tune.continuation import Continuation

            if isinstance(param_space, Continuation):
                origins, param_space = param_space.origins, param_space.space
        check_type("param_space", param_space, Mapping, "a dict")
        check_type("tune_config", tune_config, TuneConfig, "a trialhead.tune.TuneConfig")
        self._sweep = Sweep(
            trainable,
            None if param_space is None else dict(param_space),
            tune_config,
            None if run_config is None else as_run_config(run_config),
            origins=origins,
        )
        self._run: History | None = None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Mapping[str, Any] | Continuation | None = None,
        storage_filesystem: Any = None,
        *,
        num_samples: int | None = None,
        confirm: Confirm | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> Tuner:
        """Opens the run in `storage_path/name`, wherever that folder is now. `fit` then goes on with it.

        It loads the run's pickles, so restore only runs that you trust. A sweep that Ray wrote goes on in
        the same folder, and Ray's files stay as they are.

        Args:
            path: The run's folder or URI. Under a reused name, `path/sweep-1` is the first sweep.
            trainable: The one that the run began with. It is not stored.
            resume_unfinished: False ends unfinished trials as they are.
            resume_errored: Runs failed trials again, from their last checkpoints.
            restart_errored: Runs failed trials again, from the start.
            param_space: Hands back the secrets and objects that were not stored. Further trials use it.
            storage_filesystem: A pyarrow or fsspec filesystem that `path` is on.
            num_samples: Extends the run to this many samples in all.
            confirm: Confirms the leaders of a run that has searched already, or was stopped.
            tune_config: Replaces the stored one, and so hands back plug-ins that could not be stored.
            run_config: Replaces the stored one. The run stays at `path`, whatever this names.

        Example:
            >>> def objective(config):
            ...     return {"loss": 1.0}
            >>> first = tune.Tuner(objective).fit()
            >>> extended = tune.Tuner.restore(first.experiment_path, objective, num_samples=2).fit()
            >>> len(extended)
            2
        """
        if resume_errored and restart_errored:
            raise ValueError("resume_errored and restart_errored are both True. Choose one.")
        if num_samples is not None:
            check_count("num_samples", num_samples, special="no end")
        resume = ResumeConfig(
            unfinished="resume" if resume_unfinished else "skip",
            errored="resume" if resume_errored else "restart" if restart_errored else "skip",
        )
        tuner = cls(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config)
        tuner._sweep.num_samples, tuner._sweep.confirm = num_samples, confirm
        tuner._go_on_from(path, storage_filesystem, resume)
        return tuner

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        """Whether there is a run at `path`, or a sweep of Ray's.

        Args:
            path: A run's folder or URI.
            storage_filesystem: A pyarrow or fsspec filesystem that `path` is on.
        """
        from trialhead._history.reader import locate_sweep, read_each_sweep
        from trialhead._journal import is_run
        from trialhead._storage import open_storage

        storage, number = locate_sweep(open_storage(path, storage_filesystem))
        if number is not None:
            return 1 <= number <= len(read_each_sweep(storage))
        return is_run(storage) or storage.exists("tuner.pkl")

    def fit(self) -> ResultGrid:
        """Runs the sweep. Failed trials don't raise: see `ResultGrid.errors`. Ctrl-C stops it and returns."""
        with collector_paused():
            from trialhead._setup.init import start_template

            start_template("trialhead.tune.trainable._programs")
            from trialhead.tune._sweep.fit import fit

        self._check_space()
        self._run = fit(self._sweep)
        if self._sweep.stored:
            self._sweep.stored = self._run
        return self.get_results()

    def get_results(self) -> ResultGrid:
        """The results of a fitted or restored tuner, without running anything."""
        from trialhead.tune.result_grid import ResultGrid

        if self._run is None:
            raise RuntimeError("There are no results yet. Call fit(), or open a run with Tuner.restore.")
        return ResultGrid(self._run)

    def _go_on_from(self, path: str | os.PathLike[str], filesystem: Any, resume: ResumeConfig) -> None:
        from trialhead.tune._sweep.fit import adopt
        from trialhead.tune.analysis.experiment_analysis import open_sweep

        self._run = self._sweep.stored = open_sweep(path, filesystem)
        self._sweep.resume = resume
        self._check_space()
        adopt(self._run, self._sweep.param_space)

    def _check_space(self) -> None:
        from trialhead.tune.search._space import with_own_domains

        self._sweep.param_space = with_own_domains(self._sweep.param_space)
