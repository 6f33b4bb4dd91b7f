"""Goes on with a sweep that Ray wrote: puts its past in a journal beside Ray's files, for a plain restore."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from trialhead._history import History, open_run
from trialhead._history.ray_import import tune as ray_tune
from trialhead._history.ray_import.files import Folder
from trialhead._history.ray_import.pickles import record_in
from trialhead._history.ray_import.trials import RayTrial, iteration_of
from trialhead._journal import JournalWriter
from trialhead._journal.objects import Objects
from trialhead._journal.secrets import without_secrets
from trialhead._model import events as ev
from trialhead._model.resources import Request, Slot
from trialhead._model.specs import Reason
from trialhead._model.values import Values
from trialhead.tune._sweep import naming, ray_settings
from trialhead.tune._sweep.arguments import Sweep
from trialhead.tune._sweep.settings import Settings
from trialhead.tune.execution.placement_groups import PlacementGroupFactory, request_from
from trialhead.tune.search import BasicVariantGenerator
from trialhead.tune.search._earlier import is_alike
from trialhead.tune.search._resolve import draft_of
from trialhead.tune.search._space import Grid, Path, describe_space, key_of, parse, walk
from trialhead.tune.trainable.util import resources_of


def fill_in(sweep: Sweep) -> None:
    """Gives the sweep what `Tuner.restore` was not handed, from Ray's pickles."""
    assert sweep.stored
    folder = Folder(sweep.stored.storage)
    for argument in ("param_space", "tune_config", "run_config"):
        if getattr(sweep, argument) is None:
            setattr(sweep, argument, ray_settings.setting_of(folder, argument))


def take_over(stored: History, settings: Settings, recipe: Values, objects: Objects, seed: int) -> History:
    """Its last event is a driver's stop. Without that it was cut off, and the next restore starts anew."""
    storage = stored.storage
    if stored.written_by == "Ray" and stored.driver_alive:
        warnings.warn(
            f"Ray may still be running {storage.uri}. If so, stop it: what it does from here on won't count.",
            UserWarning,
            stacklevel=4,
        )
    events = list(_Past(Folder(storage), settings, objects, seed).events(recipe))
    with contextlib.closing(JournalWriter(storage)) as journal:
        journal.save_objects = objects.save
        if ev.DriverStopped in set(map(type, journal.history())):  # Another process was quicker.
            events = []
        for event in events:
            journal.append(without_secrets(event, objects.secrets))
    ours = open_run(storage.path, storage)
    ours.objects = objects
    return ours


class _Past:
    def __init__(self, folder: Folder, settings: Settings, objects: Objects, seed: int) -> None:
        self._folder, self._settings, self._objects, self._seed = folder, settings, objects, seed
        self._run_id = os.urandom(8).hex()
        self._requests: dict[str, Request] = {}

    def events(self, recipe: Values) -> Iterator[ev.Event]:
        settings = self._settings
        for event in ray_tune.events(self._folder, self._arranged):
            match event:
                case ev.RunCreated():
                    event = replace(event, run_id=self._run_id, seed=self._seed)
                case ev.DriverStarted():
                    search = {"space": describe_space(settings.space), "searcher": settings.searcher_name}
                    event = replace(event, spec=settings.spec(None), settings=recipe, search=search)
                case ev.JobSubmitted():
                    suggestion = None if settings.uses_variants else event.config
                    event = replace(event, request=self._requests[event.job], suggestion=suggestion)
                case ev.CheckpointDeleting():  # So that they are not counted among ours.
                    event = replace(event, reason=Reason("deleted-by-ray", event.reason.message))
                case ev.AttemptStarted():
                    event = replace(
                        event, slots=tuple(Slot("", it) for it in self._requests[event.job].bundles)
                    )
            yield event
        if self._folder.unreadable:
            warnings.warn(f"{self._folder.unreadable[0]} The sweep goes on without that.", stacklevel=5)

    def _arranged(self, trials: list[RayTrial]) -> list[RayTrial]:
        """Those that never began are drawn anew, as are any that Ray's folder has too little of."""
        begun = [it for it in trials if (it.rows or it.failures or it.status == "TERMINATED")]
        begun = [it for it in begun if self._load_config(it) or not self._settings.space]
        stored = next((it.resources for it in trials if it.resources), "")
        if self._settings.uses_variants:
            begun = self._in_grid_order(begun)
        for trial in begun:
            _adopt_unrecorded(trial)
            asked = resources_of(self._settings.trainable, trial.config)
            self._requests[trial.id] = request_from(asked or _resources_in(trial.resources or stored))
            trial.config = self._objects.capture(trial.config)
        return begun

    def _load_config(self, trial: RayTrial) -> bool:
        with contextlib.suppress(FileNotFoundError):
            pickled = self._folder.storage.read(f"{trial.folder}/params.pkl") if trial.folder else b""
            trial.config = ray_settings.config_in(pickled) or trial.config
        trial.config = trial.config or (trial.rows[-1].get("config", {}) if trial.rows else {})
        return bool(trial.config)

    def _in_grid_order(self, trials: list[RayTrial]) -> list[RayTrial]:
        """A sweep takes its grid points by number. So each trial gets its point's, and gaps new trials."""
        settings, generator = self._settings, copy.copy(self._settings.searcher)
        assert isinstance(generator, BasicVariantGenerator)
        generator.set_search_properties(None, None, settings.space, seed=self._seed)
        grids = [it for it in walk(parse(settings.space)) if isinstance(it, Grid)]
        varying = {it.path for it in grids if any(branch.varies for branch in it.branches)}
        paths = [it.path for it in grids if it.path not in varying]
        placed: dict[int, RayTrial] = {}
        first_free, end, reach = 0, 0, generator.total(len(generator._points) + 1) or 1

        def fits(trial: RayTrial, index: int) -> bool:
            point = draft_of(generator._root_of(index), generator._plain_draw(index))
            return all(
                any(is_alike(_at(point, path), it) for it in _values_at(trial, path)) for path in paths
            )

        for trial in trials:
            free = (it for it in range(first_free, end + reach) if it not in placed)
            if (index := next((it for it in free if fits(trial, it)), None)) is None:
                raise ValueError(
                    f"Ray's trial {trial.id} is at no point of the grid over {', '.join(map(key_of, paths))} "
                    "in param_space. Restore with Ray's grid, and run new points under another name."
                )
            placed[index], end = trial, max(end, index + 1)
            while first_free in placed:
                first_free += 1
        for trial in trials if generator._distinct else ():
            generator._distinct.avoid(trial.config, 0)  # type: ignore[union-attr]
        return [placed.get(it) or self._new(generator, it) for it in range(end)]

    def _new(self, generator: BasicVariantGenerator, index: int) -> RayTrial:
        config, varied = generator.variant(index)
        trial_id, tag = f"{self._run_id[:5]}_{index:05d}", naming.tag_of(index, {}, {})
        name, drawn = f"{self._settings.name}_{trial_id}", {key_of(path): it for path, it in varied.items()}
        return RayTrial(trial_id, name, "", tag, "PENDING", config, drawn, {}, None, [], [], set())


def _adopt_unrecorded(trial: RayTrial) -> None:
    """Ray deletes old checkpoints sooner than it records new ones, so all that it recorded may be gone."""
    saved = [row for row in trial.rows if _number_in(row.get("checkpoint_dir_name")) >= 0]
    if trial.status == "TERMINATED" or not saved or saved[-1]["checkpoint_dir_name"] in trial.subfolders:
        return
    known = _number_in(saved[-1]["checkpoint_dir_name"])
    newer = sorted((it for it in trial.subfolders if _number_in(it) > known), key=_number_in)
    if not newer:
        return
    name = newer[-2:][0]  # Of several, the newest may be half uploaded. A lone one has displaced another.
    every = iteration_of(saved[-1]) - (iteration_of(saved[-2]) if saved[1:] else 0)
    iteration = max(iteration_of(saved[-1]) + every * (_number_in(name) - known), trial.length + 1)
    clock = {key: it for key, it in trial.rows[-1].items() if key in ("timestamp", "time_total_s")}
    trial.rows.append({**clock, "training_iteration": iteration, "checkpoint_dir_name": name})
    warnings.warn(
        f"Ray had not recorded {name} of trial {trial.id}, and had deleted the last that it did. The trial "
        f"goes on from it, as iteration {iteration}. Its metrics since iteration "
        f"{iteration_of(trial.rows[-2])} are lost.",
        stacklevel=8,
    )


def _number_in(name: object) -> int:
    """-1 unless it is the name of a checkpoint's folder."""
    match = re.fullmatch(r"checkpoint_(\d{6,9})", str(name))
    return int(match[1]) if match else -1


def _values_at(trial: RayTrial, path: Path) -> list[Any]:
    """Its config's, and the one that was drawn, since PBT changes the config."""
    drawn = trial.varied or {}
    return [_at(trial.config, path), *([drawn[key]] if (key := key_of(path)) in drawn else [])]


def _at(config: Any, path: Path) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        for name in path:
            config = config[name]
        return config
    return None


def _resources_in(pickled: str) -> PlacementGroupFactory | None:
    if not (bundles := getattr(factory := record_in(pickled), "_bundles", None)):
        return None
    head: list[dict[str, float]] = [{}] * getattr(factory, "_head_bundle_is_empty", False)
    return PlacementGroupFactory([*head, *bundles], factory._strategy)
