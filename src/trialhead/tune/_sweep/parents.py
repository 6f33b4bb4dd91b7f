"""The driver's part in `continue_from`: copies what each trial starts from, and links it to its parent."""

from __future__ import annotations

import bisect
import contextlib
import os
from typing import Any

import msgspec

from trialhead._checkpoints import verify
from trialhead._checkpoints.folders import copy_empty_folders, copy_files
from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._driver.run import RunView
from trialhead._history.frames import flat_result, metrics_of
from trialhead._history.parents import Origin, Point, curve_before
from trialhead._journal.objects import pack_numbers
from trialhead._model import layout
from trialhead._model.secrets import is_hidden
from trialhead._model.specs import Parent
from trialhead._model.values import SCALARS, Values
from trialhead._storage import redact
from trialhead.tune._sweep.arguments import Sweep
from trialhead.tune._sweep.settings import Settings
from trialhead.tune._sweep.sources import Proposal, Source
from trialhead.tune.search._space import Grid, is_grid


class ContinuedSource(Source):
    """The space is a grid of whole configs, one for each parent."""

    def __init__(self, run: RunView, sweep: Sweep, settings: Settings, recipe: Values) -> None:
        """Adds the parents to the `recipe`, from which a restore has them."""
        super().__init__(run, settings.searcher)
        if not settings.uses_variants or settings.searcher._points:  # type: ignore[attr-defined]
            raise ValueError(
                "continue_from says which configs run, so there is nothing for search_alg to choose. "
                "Leave that out."
            )
        if sweep.stored:
            stored = sweep.stored.drivers[-1].started.settings.get("parents", ())
            self._parents = msgspec.convert(stored, list[Parent])
            _check_same(self._parents, sweep, settings.space)
        else:
            self._parents = _take_in(run, sweep.origins)
        recipe["parents"] = msgspec.to_builtins(self._parents)
        self._grid = Grid((), settings.space)

    def take(self) -> Proposal | None:
        number = self._run.state.searched_before(self._run.state.jobs_made)
        parent = self._parents[bisect.bisect_right(self._grid.starts, number % self._grid.grid_size) - 1]
        proposal = super().take()
        return proposal and proposal._replace(parent=parent)


def _check_same(parents: list[Parent], sweep: Sweep, space: dict[str, Any]) -> None:
    given = [(_run_id(origin), origin.job.id) for origin in sweep.origins]
    has_one_each = is_grid(space) and len(space["grid_search"]) == len(parents)
    if not has_one_each or (given and given != [(it.run_id, it.trial) for it in parents]):
        raise ValueError(
            f"This run continues {', '.join(it.trial for it in parents) or 'no trial'}, and param_space has "
            "others. Give the same results in the same order, or start a new run."
        )


def _run_id(origin: Origin) -> str:
    return origin.run.state.created.run_id if origin.run.state.created else ""


def _take_in(run: RunView, origins: list[Origin]) -> list[Parent]:
    """All at once and before the sweep is recorded, so that not even a restore needs the parents' runs."""
    folder = f"{layout.PARENTS}/{os.urandom(4).hex()}"
    try:
        return [_copied(run, origin, f"{folder}-{number}") for number, origin in enumerate(origins)]
    except BaseException:
        with contextlib.suppress(OSError):
            for number in range(len(origins)):
                run.storage.remove_folder(f"{folder}-{number}")
        raise


def _copied(run: RunView, origin: Origin, path: str) -> Parent:
    theirs, job, checkpoint = origin
    source, target = theirs.storage.child(checkpoint.path), run.storage.child(path)
    copied = []
    if source.exists(""):
        copy_empty_folders(source, target)
        copied = copy_files(source, target, {entry.path: entry for entry in source.list()})
    fault = verify(run.storage, path, checkpoint.files)
    digests = {file.path: file.digest for file in checkpoint.files}
    changed = [it.path for it in copied if digests.get(it.path) not in (None, it.digest)]
    if fault or changed:
        raise ValueError(
            f"The checkpoint {checkpoint.path} of {origin} is no longer as it was saved: "
            f"{fault[1] if fault else f'{changed[0]} has changed'}. Leave that trial out."
        )
    run.storage.make_durable(path)
    curve = curve_before(theirs, job)
    for row in theirs.rows(job)[: checkpoint.rows]:
        report = row.report
        steps = {"training_iteration": report.iteration, "time_total_s": report.total_s, "trial_id": job.id}
        result = {**steps, **flat_result(theirs, job, row), **metrics_of(theirs, row), "done": False}
        curve.append(Point(report.iteration, report.total_s, _plain(run, result)))
    digest, data = pack_numbers(curve)
    run.objects.add_file(digest, data)
    metrics = {key: it for key, it in checkpoint.metrics().items() if key not in FILLED_IN_KEYS}
    return Parent(
        redact(theirs.address),
        _run_id(origin),
        job.id,
        path,
        curve[-1].iteration,
        curve[-1].total_s,
        _plain(run, metrics),
        digest,
    )


def _plain(run: RunView, values: Values) -> Values:
    """Arrays and objects stay behind, in the parent's folder."""

    def text(value: object) -> str:
        return run.objects.secrets.redact(str(value)).encode(errors="replace").decode()

    def is_text(value: Any) -> bool:
        return type(value) is str or is_hidden(value) or (type(value) is int and value.bit_length() > 63)

    kept = ((key, it) for key, it in values.items() if type(it) in SCALARS or is_hidden(it))
    return {text(key): text(it) if is_text(it) else it for key, it in kept}
