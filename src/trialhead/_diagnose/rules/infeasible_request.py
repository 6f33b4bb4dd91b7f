"""A request that no amount of waiting would make fit."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts, fatal, fatal_text
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import failed, ids, jobs_of
from trialhead._history.catalog import by_cause
from trialhead._history.history import History
from trialhead._model.resources import describe
from trialhead._model.units import format_amount, listing

CODE = "infeasible-request"
MAX_NODES = 5


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    if (error := fatal(facts, "InfeasibleRequestError")) is not None:
        resource = str(error["resource"])
        asked, present = (format_amount(resource, error[key]) for key in ("asked", "present"))
        yield Finding(
            CODE,
            "error",
            f"The run was refused: it asks for {asked}, and {error['where']} has {present}.",
            _nodes(run),
            str(error.get("advice") or fatal_text(facts)),
            facts={key: error[key] for key in ("resource", "asked", "present")},
            announced=True,
        )
    for cases in by_cause(failed(run, "infeasible")):
        problem, _, advice = cases[0].failure.error_text.partition(". ")
        jobs = jobs_of(run, cases)
        yield Finding(
            CODE,
            "error",
            w.sentence(f"{w.who(run, jobs)} asked for workers that can never start"),
            (w.sentence(problem), *_nodes(run)),
            advice,
            ids(jobs),
            announced=True,
        )


def _nodes(run: History) -> tuple[str, ...]:
    shapes: dict[str, list[str]] = {}
    for node in run.state.nodes:
        shapes.setdefault(describe(node.resources), []).append(node.host)
    return tuple(
        f"{w.plural(len(hosts), 'Node', 'Nodes')} {listing(hosts)} "
        f"{w.plural(len(hosts), 'has', 'each have')} {shape}."
        for shape, hosts in list(shapes.items())[:MAX_NODES]
    )
