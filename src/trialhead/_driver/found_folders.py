"""Folders that lie in a run and that its journal doesn't account for, such as an earlier Ray run's."""

from __future__ import annotations

import time

from trialhead._checkpoints.folders import folders_with_files
from trialhead._driver.run import Run
from trialhead._journal.errors import accepts_damage
from trialhead._model import events as ev
from trialhead._model import layout


def note_found_folders(run: Run) -> None:
    """Looks before anything has run, and again when part of the journal may have been set aside."""
    state = run.state
    if state.jobs_made and not accepts_damage():
        return
    ours = {c.path for c in run.view.every_checkpoint.values() if c.state not in ("uploading", "deleted")}
    found = folders_with_files(run.storage, but={layout.INTERNAL, *state.earlier_folders})
    if not (new := found - ours - state.found_folders):
        return
    run.record(ev.FoldersFound(time.time(), tuple(sorted(new))))
    from trialhead._history.ray_import.train import SNAPSHOT

    if state.kind == "train" and not state.jobs_made and run.storage.is_file(SNAPSHOT):
        run.note(
            "warning",
            "ray-run-found",
            f"{run.storage.uri} holds a run of Ray's. trialhead leaves its checkpoints alone, and does not "
            "resume from them. To go on from one, pass Checkpoint(path) in train_loop_config and load it "
            "when get_checkpoint() is None.",
        )
