"""The HyperBand half of BOHB (Falkner et al., arXiv:1807.01774)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trialhead.tune.schedulers.hyperband import Bracket, HyperBandScheduler

if TYPE_CHECKING:
    from trialhead.tune.schedulers.controller import TuneController


class HyperBandForBOHB(HyperBandScheduler):
    """HyperBand for the `TuneBOHB` searcher, with the same arguments.

    It starts with the widest bracket, so that the model soon has data, and halves a bracket only once it
    is full or nothing else can run. A result at a milestone reaches the searcher with that milestone
    under "hyperband_info/budget".
    """

    _widest_bracket_first = True

    def on_idle(self, tune_controller: TuneController) -> None:
        if self._places_left and self._brackets[-1].members:
            self._places_left = 0  # Later trials would skip the early milestones, so they get a new bracket.
            self._halve_while_all_wait(tune_controller, self._brackets[-1])

    def _may_halve(self, bracket: Bracket) -> bool:
        return bracket is not self._brackets[-1] or not self._places_left

    def _on_milestone(self, result: dict[str, Any], milestone: int) -> None:
        result["hyperband_info/budget"] = milestone

    def _on_wait(self, controller: TuneController, trial_id: str, waiting: bool) -> None:
        if waiting:
            controller.search_alg.on_pause(trial_id)
        else:
            controller.search_alg.on_unpause(trial_id)
