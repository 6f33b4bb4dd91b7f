"""A trial as schedulers, callbacks and name creators see it."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from trialhead._checkpoints import checkpoint_at
from trialhead._core.rows import last_result_of
from trialhead._core.state import Job
from trialhead._history import History, error_of
from trialhead._history.errors import final_failure
from trialhead._history.statistics import MetricStatistics
from trialhead._model.secrets import hidden_as_text
from trialhead._model.specs import Reason
from trialhead._model.values import Values

if TYPE_CHECKING:
    from trialhead._checkpoints import Checkpoint
    from trialhead.tune.execution.placement_groups import PlacementGroupFactory


# Set while a logger or a reporter runs, since those store or show whatever they are given.
HIDES_SECRETS = ContextVar("hides_secrets", default=False)


class Trial:
    """One trial of a sweep, as schedulers, callbacks and `ExperimentAnalysis` get it.

    It always shows the trial as it is now, and changes nothing in the run. Users don't make these.

    Args:
        run: The run that it belongs to.
        job: The run's record of it.
    """

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(self, run: History, job: Job) -> None:
        self._run, self._job = run, job
        self._config: tuple[Values, dict[str, Any]] | None = None  # What it was revived from, and to.
        self._checkpoint: tuple[tuple[int, str], Checkpoint] | None = None
        self._statistics: MetricStatistics | None = None

    def __repr__(self) -> str:
        return self._job.name

    @property
    def trial_id(self) -> str:
        """Its id, which no other trial of the run has."""
        return self._job.id

    @property
    def index(self) -> int:
        """Its place in the order of creation, from 0."""
        return self._job.index

    @property
    def status(self) -> str:
        """One of `PENDING`, `RUNNING`, `PAUSED`, `TERMINATED` and `ERROR`."""
        return self._job.status

    def is_finished(self) -> bool:
        """Returns whether it has ended, with or without an error."""
        return self._job.ended

    @property
    def stop_reason(self) -> Reason | None:
        """Why it ended. None until it has."""
        return self._job.reason if self._job.ended else None

    @property
    def config(self) -> dict[str, Any]:
        """What its next attempt gets. Once none will come, the config that made its last result."""
        stored = self._stored_config()
        if HIDES_SECRETS.get():
            return self._revive(stored)
        if self._config is None or self._config[0] is not stored:
            self._config = (stored, self._run.objects.revive(stored))
        return self._config[1]

    @config.setter
    def config(self, config: dict[str, Any]) -> None:
        self._config = (self._stored_config(), config)

    def _revive(self, stored: Values) -> dict[str, Any]:
        objects = self._run.objects
        if HIDES_SECRETS.get():
            return dict(hidden_as_text(objects.revive_shown(stored)))
        return dict(objects.revive(stored))

    def _stored_config(self) -> Values:
        is_over = self._job.ended or not self._run.driver_alive
        return self._job.result_config if is_over else self._job.config

    @property
    def evaluated_params(self) -> dict[str, Any]:
        """The values that the search chose, by flat key."""
        return self._revive(self._job.varied)

    @property
    def experiment_tag(self) -> str:
        """Its number and the values that the search chose, as in its folder's name."""
        return self._job.tag

    @property
    def trainable_name(self) -> str:
        """The name of the function or class that it runs."""
        drivers = self._run.state.drivers
        return drivers[-1].started.code_name if drivers else ""

    @property
    def last_result(self) -> dict[str, Any]:
        """Its latest report, with the keys that Tune fills in."""
        if not self._job.row_count:
            return {"trial_id": self._job.id}
        return self._revive(last_result_of(self._run.state, self._job))

    @property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        """For each numeric key: `max`, `min`, `avg`, `last`, `last-5-avg` and `last-10-avg`."""
        if self._statistics is None:
            self._statistics = MetricStatistics()
        return self._statistics.of(self._run, self._job)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that it would resume from."""
        from trialhead.tune.checkpoint import Checkpoint

        if self._job.resume_from is None:
            parent = self._job.parent
            return checkpoint_at(self._run.storage, parent.checkpoint, Checkpoint) if parent else None
        stored = self._run.every_checkpoint[self._job.resume_from]
        if self._checkpoint is None or self._checkpoint[0] != (stored.id, stored.path):
            handle = checkpoint_at(self._run.storage, stored.path, Checkpoint)
            self._checkpoint = ((stored.id, stored.path), handle)
        return self._checkpoint[1]

    def has_checkpoint(self) -> bool:
        """Returns whether it has a checkpoint to resume from."""
        return self._job.resume_from is not None or self._job.parent is not None

    @property
    def placement_group_factory(self) -> PlacementGroupFactory:
        """The resources that it asks for."""
        from trialhead.tune.execution.placement_groups import PlacementGroupFactory

        return PlacementGroupFactory._from_request(self._job.request)

    @property
    def start_time(self) -> float | None:
        """When its first attempt started, in seconds since the epoch."""
        return self._job.attempts[0].started_at if self._job.attempts else None

    @property
    def node_ip(self) -> str | None:
        """Where its latest result came from."""
        return self.last_result.get("node_ip")

    def has_reported_at_least_once(self) -> bool:
        """Returns whether it has any result."""
        return bool(self._job.row_count)

    @property
    def num_failures(self) -> int:
        """Its own failures. Preemptions and requeues for memory are not among them."""
        return self._job.failures.get("worker", 0) + (self._job.status == "ERROR")

    def get_error(self) -> Exception | None:
        """Returns the error that it failed with, or None."""
        failure = final_failure(self._job)
        return None if failure is None else error_of(self._run, failure)

    @property
    def error_file(self) -> str | None:
        """The path of its `error.txt`, if it has failed."""
        return f"{self.path}/error.txt" if self._job.status == "ERROR" else None

    @property
    def path(self) -> str:
        """Its folder in the run's storage."""
        return self._run.path_of(self._job)

    @property
    def relative_logdir(self) -> str:
        """Its folder, relative to the run's."""
        return self._job.folder

    @property
    def local_path(self) -> str:
        """A folder on the driver's machine. What a callback writes there ends up in `path`."""
        return os.path.join(self._run.local_root(), self._job.folder)

    logdir = local_path

    def init_local_path(self) -> None:
        """Creates `local_path`."""
        os.makedirs(self.local_path, exist_ok=True)
