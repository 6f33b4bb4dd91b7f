"""The contract between a sweep and whatever chooses its configs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from trialhead._model.rebuildable import Rebuildable
from trialhead._model.values import lookup
from trialhead.tune.search import _saving


class Searcher(Rebuildable):
    """Chooses configs, and learns from their results. A subclass defines `suggest` and `on_trial_complete`.

    A sweep calls `set_search_properties` once, then the other methods in order, on one thread. To survive a
    restore, a searcher either sets `replayable` and defines `replay_suggestion`, or is saved through `save`
    and `restore`.

    Args:
        metric: The result key to optimise, or a list of them. Defaults to the run's.
        mode: "min" or "max", or a list with one for each metric. Defaults to the run's.

    Method args:
        trial_id: The id of the trial that the call is about.
        result: What it last reported, if anything, with nested keys joined by "/".
        error: Whether it failed.
        checkpoint_path: The file that `save` writes and `restore` reads.
        checkpoint_dir: The folder that `save_to_dir` writes in and `restore_from_dir` reads.

    Example:
        >>> class Fixed(tune.search.Searcher):
        ...     def suggest(self, trial_id):
        ...         return {"lr": 0.1}
        ...     def on_trial_complete(self, trial_id, result=None, error=False):
        ...         pass
        >>> config = tune.TuneConfig(search_alg=Fixed(), num_samples=3)
    """

    FINISHED = "FINISHED"
    CKPT_FILE_TMPL = "searcher-state-{}.pkl"

    # A subclass need not call __init__.
    _metric: Any = None
    _mode: Any = None
    _takes_several_objectives = True
    _drivers_heard: Mapping[str, int] = {}  # By run. See `CatchUp`.
    _secrets: Mapping[str, Any] = {}  # Of the `param_space`, by place.
    _unloaded: bytes | None = None  # A saved state that waits for them.

    replayable: bool = False
    """Whether a new instance, told of the same suggestions and results, ends up in the same state."""

    def __init__(self, metric: str | list[str] | None = None, mode: str | list[str] | None = None) -> None:
        _check_objective(metric, mode)
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        """The result key to optimise, or a list of them."""
        return self._metric

    @property
    def mode(self) -> Any:
        """Either "min" or "max", or a list with one for each metric."""
        return self._mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        """Takes the sweep's objective and space. Returns whether the searcher will search that space.

        Args:
            metric: The run's metric, or a list of them.
            mode: The run's mode, or a list with one for each metric.
            config: The `param_space`.
            spec: `num_samples`; `seed`; `seeded`, which says whether the user chose that seed; and
                `restored_run`, the id of the run that is being restored, or None.
        """
        self._take_secrets(config)
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return False

    def _take_secrets(self, space: dict[str, Any]) -> None:
        if (secrets := _saving.KnownSecrets.within("param_space", space)) or self._secrets:
            self._secrets = secrets
        if self._unloaded is not None:
            self._load(self._unloaded)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """Returns values to lay over `param_space`, None to be asked later, or `Searcher.FINISHED`."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest(trial_id).")

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Called with each result of a trial that goes on."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Called when a trial has finished, was stopped early, or has failed."""
        raise NotImplementedError(
            f"{type(self).__name__} must define on_trial_complete(trial_id, result, error)."
        )

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        """On a restore, changes the state as an earlier `suggest(trial_id)` did.

        Args:
            config: What that call returned.
        """
        raise NotImplementedError(f"{type(self).__name__} must define replay_suggestion to be replayable.")

    def _has_served_only(self, run_id: str | None) -> bool:
        """Then that run's journal holds all that it knows."""
        return self._drivers_heard.keys() == {run_id}

    def warmup(self) -> tuple[int, int] | None:
        """How many results it has, and how many its model needs to start. None if it has no such phase."""
        return None

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        """Returns True if the searcher will itself keep to a `ConcurrencyLimiter`'s limit.

        Args:
            max_concurrent: The most live trials.
        """
        return False

    def add_evaluated_point(
        self,
        parameters: dict[str, Any],
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """Learns from a config that was evaluated elsewhere.

        Args:
            parameters: The config.
            value: Its value of the metric.
            pruned: Whether it was stopped early.
            intermediate_values: Its earlier values, of which the last may stand in for `value`.
        """
        raise NotImplementedError(f"{type(self).__name__} can't learn from points evaluated elsewhere.")

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: str) -> None:
        """Learns from the trials of an earlier run that ended without an error.

        Args:
            trials_or_analysis: A `ResultGrid`, an `ExperimentAnalysis`, or one or more trials.
            metric: The result key to read from them.
        """
        trials = getattr(trials_or_analysis, "trials", trials_or_analysis)
        if not isinstance(trials, Iterable) and not hasattr(trials, "__getitem__"):
            trials = [trials]
        added = 0
        for trial in trials:
            last = trial.last_result if hasattr(trial, "last_result") else trial.metrics
            value = lookup(last or {}, metric)
            failed = getattr(trial, "status", None) == "ERROR" or getattr(trial, "error", None)
            if value is not None and not failed:
                self.add_evaluated_point(trial.config, value)
                added += 1
        if not added:
            raise ValueError(f"None of those trials ended well with the metric {metric!r}. Check its name.")

    def get_state(self) -> dict[str, Any]:
        """What `save` stores. By default, every attribute."""
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes on a saved state.

        Args:
            state: What `get_state` returned.
        """
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        """Pickles `get_state()`, without secrets. Those come from the constructor and `param_space` again."""
        state = self._unloaded or _saving.dumps(self.get_state(), self._all_secrets())
        with open(checkpoint_path, "wb") as file:
            file.write(state)

    def restore(self, checkpoint_path: str) -> None:
        """Loads the state that `save` wrote."""
        with open(checkpoint_path, "rb") as file:
            self._unloaded = file.read()
        self.replayable = False  # It now knows more than its constructor arguments say.
        with contextlib.suppress(_saving.MissingSecretError):  # The space is yet to come.
            self._load(self._unloaded)

    def _load(self, saved: bytes) -> None:
        secrets, self._unloaded = self._secrets, None
        try:
            self.set_state(_saving.loads(saved, self._all_secrets()))
        except _saving.MissingSecretError:
            self._unloaded = saved
            raise
        self._secrets, self.replayable = secrets, False

    def _all_secrets(self) -> dict[str, Any]:
        return _saving.KnownSecrets.within("arguments", self._constructed_with) | dict(self._secrets)

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """Calls `save` for a file in a folder, which it replaces in one step.

        Args:
            session_str: Part of the file's name.
        """
        name = self.CKPT_FILE_TMPL.format(session_str)
        unfinished = os.path.join(checkpoint_dir, f".{name}.tmp")
        self.save(unfinished)
        os.replace(unfinished, os.path.join(checkpoint_dir, name))

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        """Loads the newest state that `save_to_dir` wrote there."""
        import glob

        pattern = self.CKPT_FILE_TMPL.format("*")
        saved = glob.glob(os.path.join(glob.escape(os.fspath(checkpoint_dir)), pattern))
        if not saved:
            raise RuntimeError(
                f"{checkpoint_dir} has no {pattern}, which save_to_dir writes. To go on with a run, use "
                "Tuner.restore; to learn from one, use add_evaluated_trials."
            )
        self.restore(max(saved, key=os.path.getmtime))


def give_search_properties(
    searcher: Searcher, metric: Any, mode: Any, config: dict[str, Any], **spec: Any
) -> bool:
    """Call `set_search_properties`, also on a searcher whose version of it takes no `**spec`."""
    searcher._take_secrets(config)
    code = getattr(searcher.set_search_properties, "__code__", None)
    takes_any_keyword = 0x08  # inspect.CO_VARKEYWORDS, without that module's import time.
    if code is not None and not code.co_flags & takes_any_keyword:
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        spec = {name: value for name, value in spec.items() if name in named}
    return searcher.set_search_properties(metric, mode, config, **spec)


def refuse_several_objectives(searcher: Searcher, metric: Any, mode: Any) -> None:
    if isinstance(metric, list) or isinstance(mode, list):
        raise ValueError(
            f"{type(searcher).__name__} optimises one metric, not {metric!r}. For several, use "
            'search_alg="auto" or OptunaSearch.'
        )


def _check_objective(metric: Any, mode: Any) -> None:
    modes = mode if isinstance(mode, list) else [] if mode is None else [mode]
    # Among several objectives, "obs" marks a metric that is only observed.
    allowed = ("min", "max", "obs") if isinstance(mode, list) else ("min", "max")
    if any(each not in allowed for each in modes):
        raise ValueError(f"mode is {mode!r}. Use 'min' or 'max'.")
    if metric is None or mode is None:
        return
    if isinstance(metric, list) != isinstance(mode, list) or (
        isinstance(metric, list) and len(metric) != len(modes)
    ):
        raise ValueError(f"metric is {metric!r} and mode is {mode!r}. Give one mode for each metric.")
