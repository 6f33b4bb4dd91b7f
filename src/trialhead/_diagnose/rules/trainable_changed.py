"""Results in one run that came from different code."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids
from trialhead._history.history import History
from trialhead._model.events import DriverStarted
from trialhead._model.specs import Reason
from trialhead._model.units import listing

CODE = "trainable-changed"


def changed_files(before: DriverStarted, after: DriverStarted) -> list[str]:
    if not (before.provenance and after.provenance) or before.code_version == after.code_version:
        return []
    return sorted({name for name, _ in before.provenance.files.items() ^ after.provenance.files.items()})


def _versions(run: History) -> list[str]:
    """A driver that recorded no provenance knew only its function, so a later one is compared by that."""
    starts = [driver.started for driver in run.drivers]
    same = {it.provenance.function: it.code_version for it in reversed(starts) if it.provenance}
    known = (
        it.code_version if it.provenance else same.get(it.code_version, it.code_version) for it in starts
    )
    versions = [f"{it.code_name} (version {version})" for it, version in zip(starts, known, strict=True)]
    if len(starts) > 1 and starts[0].is_rays:  # Ray records none, so no change from it can be seen.
        versions[0] = versions[1]
    return versions


def latest_change(run: History) -> Reason | None:
    """What to tell the user as a restore begins."""
    versions = _versions(run)[-2:]
    if len(set(versions)) < 2:
        return None
    (before, after), files = versions, changed_files(*(it.started for it in run.drivers[-2:]))
    where = f", in {listing(files)}" if files else ""
    message = f"The code has changed from {before} to {after}{where}. Each result says which version made it."
    return Reason(CODE, message, {"before": before, "after": after, "files": files})


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    versions = _versions(run)
    if len(set(versions)) < 2:
        return
    pairs = itertools.pairwise(driver.started for driver in run.drivers)
    files = sorted({file for pair in pairs for file in changed_files(*pair)})
    bits = dict.fromkeys(versions, 0)  # Of the drivers that had each version.
    for driver, version in enumerate(versions):
        bits[version] |= 1 << driver
    users = {version: run.all_jobs.where("drivers", its.__and__) for version, its in bits.items()}
    spanning = run.all_jobs.where("drivers", lambda used: sum(bool(used & its) for its in bits.values()) > 1)
    mixed = [job for job in spanning if job.attempts[-1].resume_from is not None]
    evidence = [
        f"{version} ran {w.names(run, jobs) if jobs else 'nothing'}." for version, jobs in users.items()
    ]
    if files:
        evidence.append(f"What changed: {listing(files)}.")
    if mixed:
        evidence.append(
            f"{w.capital(w.names(run, mixed))} went on from a checkpoint that the earlier code saved."
        )
    is_mixed = sum(map(bool, users.values())) > 1
    yield Finding(
        CODE,
        "warning",
        "The code changed when the run was resumed"
        + (", so its results may not be comparable." if is_mixed else "."),
        tuple(evidence),
        "If the change affects results, start a new run under another name. result.code_version says which "
        "code made each result.",
        facts={"versions": list(users), "mixed": list(ids(mixed)), "files": files},
        announced=True,
    )
