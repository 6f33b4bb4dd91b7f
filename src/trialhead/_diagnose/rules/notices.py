"""What the runtime or the reader remarked on, and no other rule takes up."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._history.history import History
from trialhead._model import events as ev

_TAKEN_UP = {
    *("worker-start-slow", "late-rank", "memory-request-passed", "identical-configs", "trainable-changed"),
    *("storage-error", "storage-warning", "storage-retry", "checkpoint-missing", "restored", "resumed"),
    *("name-reused", "shutdown", "stop-key-missing", "hang", "held-up", "confirming", "not-confirmed"),
}
_CODES = {"searcher-stalled": "search-not-learning"}
MAX_LISTED = 4


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    for notice in facts.notices:
        yield Finding("journal", "info", notice)
    groups: dict[str, list[ev.Noted]] = {}
    for note in run.state.notes:
        if note.reason.kind not in _TAKEN_UP:
            groups.setdefault(note.reason.kind, []).append(note)
    for kind, notes in groups.items():
        first, *others = dict.fromkeys(note.reason.message for note in notes)
        summary, _, rest = first.partition("\n")
        yield Finding(
            _CODES.get(kind, kind),
            notes[0].severity,
            summary,
            (*filter(None, [rest]), *others[-MAX_LISTED:]),
            trials=tuple(dict.fromkeys(note.job for note in notes if note.job)),
            facts=notes[0].reason.facts,
            topic=kind,
            announced=True,
        )
