"""The fold's steps for a sweep that confirms its leaders."""

from __future__ import annotations

from msgspec.structs import replace

from trialhead._core.state import Confirmation, Placing, RunState
from trialhead._model import events as ev
from trialhead._model.specs import ConfirmedLeader


def apply(state: RunState, event: ev.Event) -> None:
    """Any event but the verdict itself takes the verdict back."""
    confirmation = state.confirmation = state.confirmation or Confirmation()
    if isinstance(event, ev.JobSubmitted) and event.job in confirmation.runs:
        confirmation.indexes.append(state.jobs[event.job].index)
    if isinstance(event, ev.Confirmed):
        _set_verdict(confirmation, event.leaders)
    elif isinstance(event, ev.ConfirmationPlanned):
        _plan(state, confirmation, event)
    elif confirmation.verdict is not None:
        _set_verdict(confirmation, None)


def _plan(state: RunState, confirmation: Confirmation, event: ev.ConfirmationPlanned) -> None:
    confirmation.leaders, confirmation.seeds, before = event.leaders, event.seeds, len(confirmation.runs)
    # Seed by seed, so that a run which is stopped has whole rounds.
    confirmation.runs = {
        f"{it}_s{number}": (it, seed) for number, seed in enumerate(event.seeds, 1) for it in event.leaders
    }
    if (planned := state.spec.planned_jobs) is not None:
        state.spec = replace(state.spec, planned_jobs=planned + len(confirmation.runs) - before)
    _set_verdict(confirmation, None)


def _set_verdict(confirmation: Confirmation, verdict: tuple[ConfirmedLeader, ...] | None) -> None:
    """The runs that stand for the leaders come first, then the leaders' own trials. Other runs come last."""
    placings = dict.fromkeys(confirmation.runs, Placing(-1))
    for place, leader in enumerate(reversed(verdict or ()), 1):
        if leader.result:
            placings[leader.result] = Placing(len(confirmation.leaders) + place, leader.mean, leader.n)
            placings[leader.trial] = Placing(place)
    confirmation.verdict, confirmation.placings = verdict, placings
