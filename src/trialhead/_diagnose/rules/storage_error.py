"""Storage that refused, or that worked only after retries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts, fatal, fatal_text
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import failed, ids, jobs_of, notes
from trialhead._history.catalog import by_cause
from trialhead._history.history import History
from trialhead._model.units import count_of
from trialhead._storage.errors import StorageError

CODE = "storage-error"
MANY_RETRIES = 20


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    doctor = w.command("doctor", "--storage", facts.uri)
    groups = by_cause(failed(run, "storage"))
    for cases in groups:
        job, attempt, failure = cases[-1].job, cases[-1].attempt, cases[-1].failure
        nodes = {slot.node for slot in attempt.slots[failure.rank : failure.rank + 1]}
        host = next((node.host for node in run.state.nodes if node.id in nodes), "a node that has left")
        problem, advice = _parts(failure.error_text)
        yield Finding(
            CODE,
            "error" if facts.outcome == "failed" or any(case.is_final for case in cases) else "warning",
            w.sentence(f"storage failed {w.who(run, jobs_of(run, cases))}, on {host}"),
            (
                problem,
                f"It happened {w.times(len(cases))}, last to rank {failure.rank} of {w.name(run, job)}.",
            ),
            f"{advice} Then check it with:\n{doctor}".lstrip(),
            ids(jobs_of(run, cases)),
            announced=True,
        )
    fields = fatal(facts, "StorageError")
    if fields is not None and not any(fields["uri"] in cases[-1].failure.error_text for cases in groups):
        error = StorageError(fields["operation"], fields["uri"], fields["kind"], fields["error"])
        yield Finding(
            CODE,
            "error",
            f"The run ended because the driver could not {error.operation} its storage: {error.cause}.",
            (f"On {run.drivers[-1].started.host}, at {error.uri}: {error.error}",),
            f"{error.fix} Then check it with:\n{doctor}".lstrip(),
            facts={"kind": error.kind, "operation": error.operation},
            announced=True,
        )
    elif (fields := fatal(facts, "NodeStorageError")) is not None:
        summary = f"Node {fields['node']} cannot use the run's storage."
        fix = f"Mend it on that node, then check it with:\n{doctor}"
        yield Finding(CODE, "error", summary, (fields["detail"],), fix, announced=True)
    elif fatal(facts, "StorageNotSharedError") is not None and not groups:
        problem, advice = _parts(fatal_text(facts))
        yield Finding(
            CODE, "error", "The run's storage is not shared by all nodes.", (problem,), advice, announced=True
        )
    if told := notes(run, CODE, "storage-warning"):
        texts = list(dict.fromkeys(note.reason.message for note in told))
        more = [f"And {len(texts) - 4:,} more."] * (len(texts) > 4)
        yield Finding(
            CODE,
            "warning",
            w.first_line(texts[0], 300),
            (*texts[1:4], *more),
            f"Check it with:\n{doctor}",
            announced=True,
        )
    if retries := notes(run, "storage-retry"):
        errors = Counter(str(note.reason.facts.get("error", note.reason.message)) for note in retries)
        many = len(retries) >= MANY_RETRIES
        yield Finding(
            CODE,
            "warning" if many else "info",
            f"{count_of(len(retries), 'storage operation')} failed and "
            f"{w.plural(len(retries), 'was', 'were')} retried.",
            tuple(f"{w.capital(w.times(n))}: {w.clip(text, 400)}" for text, n in errors.most_common(3)),
            "Save checkpoints less often, or in fewer files, and check the store's request limits." * many,
            facts={"retries": len(retries)},
            announced=True,
        )


def _parts(text: str) -> tuple[str, str]:
    """A storage error's text ends with its fix."""
    for end in ("). ", ". "):
        problem, found, advice = text.rpartition(end)
        if found:
            return problem + found.rstrip(), advice
    return text, ""
