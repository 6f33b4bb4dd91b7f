"""The older way to describe a sweep: arguments for `tune.run`, kept for later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Experiment:
    """A trainable and some arguments of `tune.run`, kept for `tune.run` or `tune.run_experiments`.

    Args:
        name: The run's folder in `storage_path`.
        run: A trainable, or its registered name.
        stop: A dict of values that end a trial, a function of `(trial_id, result)`, or a `Stopper`.
        time_budget_s: Ends the sweep after this long, counted over all of its restores.
        config: The search space, as `Tuner`'s `param_space`.
        resources_per_trial: What each trial needs, as for `with_resources`.
        num_samples: How often to sample the space, or to run its whole grid. -1 has no end.
        storage_path: A folder or a URI. The default is `RAY_STORAGE`, or else `~/ray_results`.
        storage_filesystem: A pyarrow or fsspec filesystem that `storage_path` is on.
        sync_config: Whether trials' own files are uploaded to remote storage.
        checkpoint_config: Which checkpoints are made and kept.
        trial_name_creator: Gives a trial's name, from its `Trial`.
        trial_dirname_creator: Gives the name of a trial's folder, from its `Trial`.
        log_to_file: True writes `stdout` and `stderr` in each trial's folder. Or one or two file names.
        export_formats: Refused. Export from `save_checkpoint`, or from the best checkpoint.
        max_failures: How often each trial is retried. -1 is no limit.
        restore: A checkpoint that each trial starts from.
        local_dir: Refused. Use `storage_path`.
    """

    def __init__(
        self,
        name: str,
        run: Any,
        *,
        stop: Any = None,
        time_budget_s: Any = None,
        config: Mapping[str, Any] | None = None,
        resources_per_trial: Any = None,
        num_samples: int = 1,
        storage_path: Any = None,
        storage_filesystem: Any = None,
        sync_config: Any = None,
        checkpoint_config: Any = None,
        trial_name_creator: Any = None,
        trial_dirname_creator: Any = None,
        log_to_file: Any = False,
        export_formats: Any = None,
        max_failures: int = 0,
        restore: Any = None,
        local_dir: None = None,
    ) -> None:
        self.spec = {key: value for key, value in locals().items() if key not in ("self", "run")}
        self.name, self._run = name, run

    @property
    def run_identifier(self) -> Any:
        """The trainable, or its registered name."""
        return self._run

    @classmethod
    def from_json(cls, name: str, spec: Mapping[str, Any]) -> Experiment:
        """Makes an experiment from a dict.

        Args:
            name: The run's folder.
            spec: The constructor's other arguments, with the trainable under "run".
        """
        if "run" not in spec:
            raise ValueError(f'The experiment {name!r} has no "run". Set that key to its trainable.')
        return cls(name, **spec)
