"""One Ray Tune trial, from the experiment's state and from its own folder. Either may be stale or missing."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from trialhead._history.ray_import.errors import failures_in
from trialhead._history.ray_import.files import Folder, field, without_pickles
from trialhead._history.ray_import.pickles import record_in
from trialhead._model.specs import Failure
from trialhead._model.values import Values

_NUMBER = (int, float)


@dataclass
class RayTrial:
    id: str
    name: str
    folder: str
    tag: str
    status: str
    config: Values
    varied: Values | None  # As drawn, by flat key. None where the experiment's state does not have the trial.
    stop: Values
    started_at: float | None
    rows: list[Values]
    failures: list[Failure]
    subfolders: set[str]
    resources: str = ""  # A pickle, in hexadecimal.

    @property
    def length(self) -> int:
        return iteration_of(self.rows[-1]) if self.rows else 0

    @property
    def was_told_to_stop(self) -> bool:
        """Ray marks the row at which it ends a trial, and no row of a function that returns."""
        return bool(self.rows) and self.rows[-1].get("done") is True


def iteration_of(row: Values) -> int:
    return int(field(row, "training_iteration", _NUMBER, 0))


def read_trial(folder: Folder, path: str, settings: Values, runtime: Values) -> RayTrial:
    """`path` is empty for a trial that never started."""
    rows: list[Values] = []
    last = without_pickles(field(runtime, "last_result", dict, {}))
    for row in folder.lines(f"{path}/result.json") if path else ():
        while rows and 0 < iteration_of(row) <= iteration_of(rows[-1]):  # A retry redid these.
            rows.pop()
        rows.append(row)
    if iteration_of(last) > (iteration_of(rows[-1]) if rows else 0):
        rows.append({**last, "done": False})
    failures = failures_in(folder.text(f"{path}/error.txt") or "") if path else []
    config = folder.document(f"{path}/params.json") if path else {}
    trial_id = field(settings, "trial_id", str, "") or (
        field(rows[-1], "trial_id", str, path) if rows else path
    )
    status = field(settings, "status", str, "")
    if status in ("", "RUNNING", "PENDING") and rows and rows[-1].get("done") is True:
        status = "TERMINATED"
    # Ray may end without a last update of the state, so error.txt can be ahead of it.
    retries, counted = field(settings, "max_failures", int, -1), field(runtime, "num_failures", int, 0)
    if status in ("RUNNING", "PENDING") and retries >= 0 and len(failures) > max(retries, counted):
        status = "ERROR"
    subfolders = set(folder.storage.folders(path)) if path else set()
    if subfolders and not any(row.get("checkpoint_dir_name") for row in rows):
        _name_checkpoints(rows, field(field(runtime, "checkpoint_manager", dict, {}), "value", str, ""))
    is_clone = "@perturbed" in field(settings, "experiment_tag", str, "") and status != "TERMINATED"
    if (
        is_clone
        and rows
        and without_pickles(settings.get("config")) != without_pickles(rows[-1].get("config"))
    ):
        _doubt_latest(rows, subfolders)
    return RayTrial(
        trial_id,
        field(settings, "custom_trial_name", str, "")
        or f"{field(settings, 'trainable_name', str, 'trial')}_{trial_id}",
        path,
        field(settings, "experiment_tag", str, ""),
        status or ("ERROR" if failures else "UNKNOWN"),
        config or without_pickles(field(settings, "config", dict, {})),
        field(settings, "evaluated_params", dict, {}) if settings else None,
        field(settings, "stopping_criterion", dict, {}),
        field(runtime, "start_time", _NUMBER, None),
        rows,
        failures,
        subfolders,
        field(settings, "placement_group_factory", str, ""),
    )


def _doubt_latest(rows: list[Values], subfolders: set[str]) -> None:
    """PBT has cloned into the trial since its last row, and Ray then writes over its latest checkpoint."""
    if any(field(row, "checkpoint_dir_name", str, "") in subfolders for row in rows[:-1]):
        rows[-1].pop("checkpoint_dir_name", None)


def _name_checkpoints(rows: list[Values], pickled: str) -> None:
    """A class saves after its result is logged, so only the checkpoint manager knows which row has which."""
    manager, by_iteration = record_in(pickled), {iteration_of(row): row for row in rows}
    with suppress(AttributeError, TypeError):
        for saved in (*manager._checkpoint_results, manager._latest_checkpoint_result):
            if row := by_iteration.get(iteration_of(saved.metrics)):
                row["checkpoint_dir_name"] = saved.checkpoint.path.rpartition("/")[2]
