"""Where configs come from: the lazy grid, or a searcher on a thread of its own."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from trialhead._core.state import Job
from trialhead._driver.run import RunView
from trialhead._model import commands as cmd
from trialhead._model import events as ev
from trialhead._model.errors import TuneError
from trialhead._model.secrets import is_hidden
from trialhead._model.specs import Parent
from trialhead._model.values import Values, are_same
from trialhead.tune._sweep.catch_up import CatchUp
from trialhead.tune._sweep.snapshots import Snapshots
from trialhead.tune.search import BasicVariantGenerator, Searcher
from trialhead.tune.search._resolve import Variant, merge_suggestion

if TYPE_CHECKING:
    from trialhead.tune.search._distinct import DistinctDraws

ASK_AGAIN_S = 0.2


class Proposal(NamedTuple):
    trial_id: str
    number: int  # For its tag.
    config: dict[str, Any]
    varied: dict[tuple[Any, ...], Any]
    suggestion: dict[str, Any] | None = None
    parent: Parent | None = None

    def refusal(self, problem: str) -> ValueError:
        return ValueError(
            f"The config of trial {self.trial_id} {problem}, so the sweep ends here and keeps its results. "
            "Search over a name or an index, and pass the values themselves with tune.with_parameters."
        )


class Source:
    """Grid and random search, which learn nothing. Also what a scheduler sees as `search_alg`."""

    searcher: Any = None
    gave_up = False  # The searcher has said that it is finished.
    declined = False  # Its last answer was "ask later".
    busy = False

    def __init__(self, run: RunView, generator: Searcher) -> None:
        self._run, self._generator = run, generator
        self._looked_at = 0  # Jobs, for configs that the generator did not draw.

    def take(self) -> Proposal | None:
        assert self._run.state.created
        index = self._run.state.jobs_made
        with self._run.objects.secrets.hidden_in_errors():  # Before the journal quotes it.
            variant = self._variant(index)
        return Proposal(f"{self._run.state.created.run_id[:5]}_{index:05d}", index, *variant)

    def config_again(self, job: Job) -> dict[str, Any]:
        return self._variant(job.index)[0]

    def _variant(self, index: int) -> Variant:
        assert isinstance(self._generator, BasicVariantGenerator)
        if self._generator._distinct:
            self._note_other_configs(self._generator._distinct)
        return self._generator.variant(self._run.state.searched_before(index))

    def _note_other_configs(self, distinct: DistinctDraws) -> None:
        """Those that a user added, that Ray drew, or that came from the space before a restore changed it."""
        state, since = self._run.state, 0.0
        if not self._looked_at:
            for before, after in pairwise(driver.started for driver in state.drivers):
                if before.is_rays or not are_same(*(it.settings["param_space"] for it in (before, after))):
                    since = after.t
        added = state.steering.added if state.steering else ()
        for index in range(self._looked_at, state.jobs_made) if since or added else ():
            job = self._run.view.job_at(index)
            if is_earlier := job.submitted_at < since:
                distinct.skip_to(state.searched_before(index + 1))
            if is_earlier or index in added:
                config = job.attempts[0].config if job.attempts else job.config
                distinct.avoid(self._run.objects.revive(config), state.searched_before(index))
        self._looked_at = state.jobs_made

    def replay(self, event: ev.JobSubmitted) -> None:
        pass

    def catch_up(self, catch_up: CatchUp) -> None:
        pass

    def go_live(self) -> None:
        pass

    def on_result(self, job: Job, result: dict[str, Any]) -> None:
        pass

    def on_complete(self, job: Job, result: dict[str, Any] | None, error: bool) -> None:
        pass

    def on_pause(self, trial_id: str) -> None:
        pass

    def on_unpause(self, trial_id: str) -> None:
        pass

    def set_max_concurrency(self, limit: int) -> None:
        pass

    def close(self) -> None:
        pass


class SearcherSource(Source):
    """A searcher may think for seconds, so the loop never waits for it. Its calls stay in order."""

    def __init__(
        self, run: RunView, searcher: Searcher, space: dict[str, Any], seed: int, is_fresh: bool
    ) -> None:
        """One that isn't fresh has been through this run already, in this process."""
        super().__init__(run, searcher)
        self.searcher, self._space, self._seed = searcher, space, seed
        self._thread = run.thread("trialhead-searcher")
        self._snapshots = None if searcher.replayable else Snapshots(run, searcher)
        self._listener = searcher  # Or its stand-in, while what it has heard already is replayed.
        self._is_fresh = is_fresh
        self._heard = 0
        self._open: set[str] = set()  # Trials that it suggested and has not heard the end of.
        self._ready: deque[tuple[str, dict[str, Any]]] = deque()
        self._asking = False
        self._ask_at = 0.0
        self._warmup: tuple[int, int] | None = None

    @property
    def busy(self) -> bool:  # type: ignore[override]
        return self._thread.outstanding > 0

    def take(self) -> Proposal | None:
        """The next one if it is ready. Otherwise asks for it, and wakes the run when it comes."""
        if self._ready:
            trial_id, suggestion = self._ready.popleft()
            self._open.add(trial_id)
            index = self._run.state.jobs_made
            with self._run.objects.secrets.hidden_in_errors():
                variant = merge_suggestion(self._space, suggestion, f"{self._seed}/{index}")
            return Proposal(trial_id, index + 1, *variant, suggestion)
        if not self._asking and not self.gave_up and self._run.reactor.now() >= self._ask_at:
            self._asking, self.declined = True, False
            trial_id = os.urandom(4).hex()
            while trial_id in self._run.view.every_job:
                trial_id = os.urandom(4).hex()
            self._thread.submit(
                partial(self._suggest, trial_id, self._heard), partial(self._on_answer, trial_id)
            )
        return None

    def config_again(self, job: Job) -> dict[str, Any]:
        suggestion = _without_hidden(self._run.objects.revive(job.suggestion or {}))
        return merge_suggestion(self._space, suggestion, f"{self._seed}/{job.index}")[0]

    def replay(self, event: ev.JobSubmitted) -> None:
        if self._snapshots and self._is_fresh and not self._snapshots.load():
            return  # It starts anew, so results of trials that it never suggested would only confuse it.
        self._open.add(event.job)
        if self._snapshots is None:
            config = self._run.objects.revive(event.suggestion or {})
            self._listener.replay_suggestion(event.job, config)

    def catch_up(self, catch_up: CatchUp) -> None:
        if self._snapshots is None:
            self._listener = catch_up.searcher(self.searcher)

    def go_live(self) -> None:
        self._listener = self.searcher
        if self._snapshots:
            self._ready.extend(self._snapshots.not_submitted())

    def on_result(self, job: Job, result: dict[str, Any]) -> None:
        if job.id in self._open:
            self._tell(partial(self._listener.on_trial_result, job.id, result))

    def on_complete(self, job: Job, result: dict[str, Any] | None, error: bool) -> None:
        if job.id in self._open:
            self._open.remove(job.id)
            self._tell(partial(self._listener.on_trial_complete, job.id, result=result, error=error))
        elif job.is_rays and result and not self._run.is_live and self._is_fresh and self._snapshots:
            self._add_evaluated(self._snapshots, job, result)

    def _add_evaluated(self, snapshots: Snapshots, job: Job, result: dict[str, Any]) -> None:
        """A searcher that can't replay Ray's suggestions may still take their scores."""
        if not snapshots.load() and isinstance(metric := self.searcher.metric, str) and metric in result:
            with contextlib.suppress(NotImplementedError):
                self.searcher.add_evaluated_point(self._run.objects.revive(job.config), result[metric])

    def on_pause(self, trial_id: str) -> None:
        if trial_id in self._open and (hook := getattr(self._listener, "on_pause", None)):
            self._tell(partial(hook, trial_id))

    def on_unpause(self, trial_id: str) -> None:
        if trial_id in self._open and (hook := getattr(self._listener, "on_unpause", None)):
            self._tell(partial(hook, trial_id))

    def set_max_concurrency(self, limit: int) -> None:
        if self._run.is_live:  # A restore has told it already.
            self._thread.submit(partial(self.searcher.set_max_concurrency, limit))

    def close(self) -> None:
        self._thread.close()

    def _tell(self, call: Callable[[], object]) -> None:
        self._heard += 1
        if self._run.is_live:
            self._ask_at, self.declined = 0.0, False
            self._thread.submit(call, lambda _: self._run.wake())
        elif self._snapshots is None or (self._is_fresh and self._heard > self._snapshots.heard):
            call()

    def _suggest(self, trial_id: str, heard: int) -> tuple[Any, tuple[int, int] | None]:
        answer = self.searcher.suggest(trial_id)
        if self._snapshots and isinstance(answer, dict):
            self._snapshots.save(heard, trial_id, answer)
        return answer, self.searcher.warmup()

    def _on_answer(self, trial_id: str, outcome: tuple[Any, tuple[int, int] | None]) -> None:
        answer, warmup = outcome
        self._asking = False
        self._run.wake()
        if warmup and not (self._warmup and (warmup == self._warmup or self._warmup[0] >= self._warmup[1])):
            self._warmup = warmup
            facts = {"has": int(warmup[0]), "needs": int(warmup[1])}
            self._run.issue(cmd.SaveState("warmup", facts))
        if isinstance(answer, dict):
            self._ready.append((trial_id, answer))
        elif answer is None:
            self.declined, self._ask_at = True, self._run.reactor.now() + ASK_AGAIN_S
        elif answer == Searcher.FINISHED:
            self.gave_up = True
        else:
            raise TuneError(
                f"{type(self.searcher).__name__}.suggest returned {answer!r}. Return a dict, None to be "
                "asked later, or Searcher.FINISHED."
            )


def _without_hidden(suggestion: Values) -> Values:
    """So that the space computes those values again."""
    kept = {key: it for key, it in suggestion.items() if not is_hidden(it)}
    return {key: _without_hidden(it) if isinstance(it, dict) else it for key, it in kept.items()}
