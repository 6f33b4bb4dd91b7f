"""The checkpoints that we deleted, under each rule."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.state import RunState, StoredCheckpoint
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._model.units import count_of, format_bytes

CODE = "checkpoint-deleted"
MAX_LISTED = 4
_FIXES = {
    "num_to_keep": "To keep all:\nCheckpointConfig(num_to_keep=None)",
    "keep_best_trials": "To keep every trial's:\nCheckpointConfig(keep_best_trials=None)",
}


def check(state: RunState, facts: Facts, now: float) -> Iterator[Finding]:
    groups: dict[str, list[StoredCheckpoint]] = {}
    lost = {it.checkpoint.id for it in facts.lost}
    for checkpoint in state.checkpoints.values():
        if checkpoint.state in ("deleting", "deleted") and checkpoint.reason and checkpoint.id not in lost:
            is_open = checkpoint.state == "deleting" or checkpoint.unconfirmed
            groups.setdefault("unconfirmed" if is_open else checkpoint.reason.kind, []).append(checkpoint)
    for kind, gone in groups.items():
        reason = gone[0].reason
        assert reason is not None
        count, size = count_of(len(gone), "checkpoint"), sum(checkpoint.size for checkpoint in gone)
        freed = f" ({format_bytes(size)})" * bool(size)
        if kind == "unconfirmed":
            summary = f"trialhead set out to delete {count}, and has no record that it did."
        elif kind == "incomplete":
            summary = (
                f"trialhead gave up {count_of(len(gone), 'incomplete checkpoint')}, which no run could "
                "resume from."
            )
        elif kind == "replaced":
            summary = f"Your own code replaced {count}, and trialhead removed no file."
        elif kind in reason.facts:
            summary = f"{facts.written_by} deleted {count}{freed} under {kind}={reason.facts[kind]}."
        else:
            summary = f"{facts.written_by} deleted {count}: {reason}."
        evidence = [_line(state, checkpoint) for checkpoint in gone[:MAX_LISTED]]
        if len(gone) > MAX_LISTED:
            evidence.append(w.other_checkpoints(len(gone) - MAX_LISTED, facts))
        trials = tuple(dict.fromkeys(checkpoint.job for checkpoint in gone))
        numbers = {"rule": kind, "deleted": len(gone), "size": size}
        yield Finding(CODE, "info", summary, tuple(evidence), _FIXES.get(kind, ""), trials, numbers, kind)


def _line(state: RunState, checkpoint: StoredCheckpoint) -> str:
    owner = f" of {w.name(state, state.jobs[checkpoint.job])}" * (state.kind == "tune")
    return f"{checkpoint.path.rpartition('/')[2]}{owner}: {checkpoint.reason}."
