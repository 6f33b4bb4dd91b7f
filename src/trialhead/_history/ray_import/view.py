"""Recognises Ray's folders, and presents one as a run."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Literal

from msgspec.structs import replace

from trialhead._core.state import Job, RunState
from trialhead._history.history import History
from trialhead._history.ray_import import train, tune
from trialhead._history.ray_import.files import Folder
from trialhead._journal.objects import Objects
from trialhead._journal.secrets import hide_stored_secrets
from trialhead._model import events as ev
from trialhead._model.errors import NotARunError
from trialhead._model.specs import Objective
from trialhead._storage import Storage, open_storage

NEARBY_SHOWN = 8
NEARBY_SEARCHED = 40


class RayHistory(History):
    written_by = "Ray"

    def __init__(self, folder: Folder, events: list[ev.Event]) -> None:
        objects = Objects(folder.storage, trusted=False, reveals=False)
        super().__init__(RunState(), folder.storage, objects)
        for number, event in enumerate(events):
            self.apply(hide_stored_secrets(event, objects.secrets, number))
        self.driver_alive = self.kind == "tune" and self.drivers[-1].stopped is None
        self._unreadable = tuple(folder.unreadable)

    @property
    def outcome(self) -> ev.RunOutcome | Literal["running", "unknown"]:
        return "unknown" if self.state.kind == "train" else super().outcome

    @property
    def unreadable(self) -> tuple[str, ...]:
        return self._unreadable

    def waiting_for(self, job: Job) -> str | None:
        if self.outcome == "running" and job.status in ("PENDING", "PAUSED"):
            return "something that Ray does not record"
        return super().waiting_for(job)


def without_guessed_mode(run: History) -> History:
    """For results, which have no place to say that the best was picked by a guess."""
    if run.written_by == "Ray" and run.kind == "tune":
        metric, mode = tune.stated_objective(Folder(run.storage))
        metric = metric or (run.spec.objective.metric if run.spec.objective else run.spec.metric)
        objective = Objective(metric, mode) if metric and mode else None
        run.state.spec = replace(run.spec, objective=objective, metric=None if objective else metric)
    return run


def holds_ray_run(storage: Storage) -> bool:
    folder = Folder(storage)
    return tune.is_there(folder) or train.is_there(folder)


def is_ray_folder(path: str) -> bool:
    with suppress(OSError, ValueError):
        return holds_ray_run(open_storage(path))
    return False


def open_ray_folder(path: str | os.PathLike[str], not_ours: NotARunError, filesystem: Any = None) -> History:
    """For a path that has no journal. If it is not Ray's either, that error also lists Ray's runs nearby."""
    folder = Folder(open_storage(path, filesystem))
    for layout in (tune, train):
        if layout.is_there(folder):
            return RayHistory(folder, layout.events(folder))
    nearby = (*not_ours.nearby, *_nearby(folder.storage))[:NEARBY_SHOWN]
    raise NotARunError(not_ours.path, nearby) from None


def _nearby(storage: Storage) -> list[str]:
    parent, found = storage.parent(), []
    with suppress(OSError):
        inside = [
            place.child(name) for place in (storage, parent) for name in place.folders()[-NEARBY_SEARCHED:]
        ]
        found = [it.uri for it in (parent, *inside) if it.exists(tune.TUNER) or it.exists(train.SNAPSHOT)]
    return found
