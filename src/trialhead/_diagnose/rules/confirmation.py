"""What the leaders' runs under fresh seeds showed. A run's summary says the same sentences."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.score import score
from trialhead._core.state import Confirmation
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import as_reported, notes
from trialhead._history.history import History
from trialhead._model.specs import ConfirmedLeader, Severity
from trialhead._model.units import count_of, listing

CODE = "confirmation"


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    if run.drivers and run.spec.objective == run.drivers[-1].started.spec.objective:  # Not `why --metric`.
        yield from findings_on(run)


def findings_on(run: History) -> Iterator[Finding]:
    if (confirmation := run.state.confirmation) is None:
        for note in notes(run, "not-confirmed")[-1:]:
            yield _finding("warning", "skipped", note.reason.message)
    elif confirmation.verdict is None:
        ended = len(run.all_jobs.at(confirmation.indexes).among("status", "TERMINATED", "ERROR"))
        summary = f"{ended:,} of the leaders' {len(confirmation.runs):,} runs under fresh seeds have ended."
        yield _finding("info", "open", f"{summary} The best so far is the search's, and is not confirmed.")
    elif (winner := confirmation.winner) is None:
        why = "none of their runs gave a result" if confirmation.verdict else "the run was stopped too soon"
        yield _finding(
            "warning", "skipped", f"The leaders were not confirmed: {why}. The best is the search's."
        )
    else:
        yield _verdict(run, winner, confirmation.verdict[1:], len(confirmation.seeds))
        yield from _failures(run, confirmation)
        if winner.low is None and winner.n > 1:
            yield _no_spread(run, winner)


def search_score(run: History, leader: ConfirmedLeader) -> float | None:
    assert run.spec.objective
    signed = score(run, run.every_job[leader.trial], run.spec.objective)
    return None if signed is None else as_reported(signed, run.spec.objective)


def interval_of(leader: ConfirmedLeader) -> str:
    return f"95% interval {w.value(leader.low)} to {w.value(leader.high)}"


def _finding(severity: Severity, topic: str, summary: str) -> Finding:
    return Finding(CODE, severity, summary, topic=topic, announced=True)


def _verdict(
    run: History, winner: ConfirmedLeader, others: tuple[ConfirmedLeader, ...], seeds: int
) -> Finding:
    tied, name = [it for it in others if it.tied], w.name(run, run.every_job[winner.trial])
    summary = (
        f"The best config is that of {name}, which had {w.value(search_score(run, winner))} in the search."
    )
    if tied:
        rivals = w.names(run, [run.every_job[it.trial] for it in tied])
        means = listing([w.value(it.mean) for it in tied[: w.MAX_NAMED]], total=len(tied))
        summary += f" It can't be told apart from {rivals} ({w.plural(len(tied), 'mean', 'means')} {means})."
    elif others and winner.low is not None and not any(it.failed for it in others):
        summary += f" It beats the other {w.plural(len(others), 'leader', 'leaders')} by more than the noise."
    if run.every_job[winner.trial].parent:
        summary += " Its runs go on from one checkpoint, so they keep the luck of the training before that."
    if len(winner.values) < seeds:
        summary += f" The run was stopped after {len(winner.values)} of {seeds} seeds."
    fix = ""
    if tied and winner.low is not None:
        fix = (
            "Choose among them on other grounds, such as cost. Or narrow the intervals with more seeds:\n"
            f"TuneConfig(confirm=tune.Confirm(top={len(others) + 1}, seeds={4 * seeds}))"
        )
    return Finding(
        CODE,
        "info",
        summary,
        tuple(_describe(run, it) for it in (winner, *others)[:10]),
        fix,
        trials=tuple(it.trial for it in (winner, *tied)),
        facts={"winner": winner.trial, "tied": [it.trial for it in tied]},
        topic="tied" if tied else "clear",
        announced=True,
    )


def _describe(run: History, leader: ConfirmedLeader) -> str:
    name = w.capital(w.name_and_config(run, run.every_job[leader.trial]))
    if leader.mean is None:
        return f"{name} gave no result."
    interval = "" if leader.low is None else f" ({interval_of(leader)})"
    return (
        f"{name} has a mean of {w.value(leader.mean)} in {count_of(leader.n, 'run')}{interval}, and had "
        f"{w.value(search_score(run, leader))} in the search."
    )


def _failures(run: History, confirmation: Confirmation) -> Iterator[Finding]:
    if not (failing := [it for it in confirmation.verdict or () if it.failed]):
        return
    shares = [f"{it.failed} of {len(it.values)} for {w.name(run, run.every_job[it.trial])}" for it in failing]
    yield Finding(
        CODE,
        "warning",
        f"Some runs gave no result: {listing(shares, w.MAX_NAMED)}. A leader with more of those ranks lower, "
        "whatever the mean of its other runs.",
        ("Each of them failed, was stopped by a user, or ended without a finite score.",),
        "If a failure was not the config's doing, restore the run with resume_errored=True.",
        trials=tuple(it.trial for it in failing),
        facts={"failed": {it.trial: it.failed for it in failing}},
        topic="failed",
        announced=True,
    )


def _no_spread(run: History, winner: ConfirmedLeader) -> Finding:
    is_command = "command" in run.drivers[-1].started.settings
    how = "pass it {seed}" if is_command else 'take it from config["seed"], and put "seed": 0 in param_space'
    return Finding(
        CODE,
        "warning",
        f"All {winner.n} runs of the winner gave exactly {w.value(winner.mean)}. The seed changed nothing, "
        "so there is no interval, and no measure of luck.",
        fix=f"If the code sets a seed of its own, {how}. If nothing in it is random, drop confirm.",
        trials=(winner.trial,),
        topic="no-spread",
        announced=True,
    )
