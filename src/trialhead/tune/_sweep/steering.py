"""What a sweep makes of a user's request: above all, of a trial to add and of limits to change."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

from trialhead._core.score import TRIAL_INDEX
from trialhead._core.steering import decide, decide_for_sweep
from trialhead._driver.run import RunView
from trialhead._model.checks import check_count, check_seconds, near_match
from trialhead._model.secrets import is_hidden
from trialhead._model.steering import Decision, Request
from trialhead._model.units import count_of, format_duration, listing
from trialhead._model.values import Values, flatten, is_number, opaque_leaves
from trialhead.tune._sweep.settings import Settings
from trialhead.tune._sweep.sources import Proposal
from trialhead.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from trialhead.tune.search._points import is_inside, pin
from trialhead.tune.search._resolve import resolve
from trialhead.tune.search._space import Drawn, is_grid, is_section, key_of, leaves, parse, walk
from trialhead.tune.search.sample import Float, Integer

LIMITS = ("num_samples", "max_concurrent_trials", "time_budget_s")


class SweepSteering:
    def __init__(
        self, run: RunView, settings: Settings, check_resources: Callable[[dict[str, Any]], object]
    ) -> None:
        self._run, self._state, self._settings = run, run.state, settings
        self._check_resources = check_resources
        assert run.state.created
        self._created = run.state.created

    def decide(self, request: Request) -> Decision:
        run, state = self._run, self._state
        if request.job is not None and request.action not in ("add", "set"):
            if (job := run.view.every_job.get(request.job)) is None:
                raise ValueError(f"The run has no trial {request.job!r}.")
            return decide(state, request.action, job, run.attempt_of(job.id))
        if state.steering and state.steering.stopped:
            raise ValueError("The sweep has been stopped.")
        if request.action == "add":
            return self._add(request.values)
        if request.action == "set":
            return self._set(request.values)
        return decide_for_sweep(state, request.action, [*filter(None, map(run.attempt_of, state.live))])

    def proposal(self, trial_id: str, given: Values, index: int) -> Proposal:
        """The same each time. Keys that aren't given are drawn, a grid's like a choice's."""
        root, seed = parse(pin(self._space(), given, warn=False)), f"{self._created.seed}/added/{index}"
        with self._run.objects.secrets.hidden_in_errors():
            variant = resolve(
                root, seed, random.Random(f"{seed}/grid").randrange(root.grid_size), seed_globals=True
            )
        return Proposal(trial_id, index + (not self._settings.uses_variants), *variant)

    def _space(self) -> dict[str, Any]:
        """A searcher may have a space of its own, of which only its suggestions tell."""
        space = self._settings.space
        return space if is_grid(space) else _filled(space, self._first_suggestion())

    def _first_suggestion(self) -> Values:
        jobs = () if self._settings.uses_variants else self._run.view.every_job.values()
        return next((job.suggestion for job in jobs if job.suggestion), {})

    def _add(self, given: Values) -> Decision:
        state = self._state
        if any(map(is_hidden, opaque_leaves(self._run.objects.secrets.redact_values(given)))):
            raise ValueError("A value is one of the run's secrets. Leave it out, and the space gives it.")
        remarks = self._check_keys(flatten(given))
        index = state.jobs_made
        trial_id = f"{self._created.run_id[:5]}_{index:05d}"
        proposal = self.proposal(trial_id, given, index)
        self._check_resources(proposal.config)
        shown = flatten(self._run.objects.capture(proposal.config))
        varied = tuple(f"{key}/" for key in map(key_of, proposal.varied))
        keys = (key for key in shown if f"{key}/".startswith(varied))
        pairs = listing([f"{key}={shown[key]!r:.40}" for key in keys], 10)
        is_paused = state.steering and state.steering.paused_at is not None
        when = "first once the sweep is resumed" if is_paused else "next"
        message = f"Added trial {trial_id}{f' ({pairs})' * bool(pairs)}. It runs {when}.{remarks}"
        return Decision("add", message, trial_id, given)

    def _check_keys(self, given: Values) -> str:
        """Raises for a key or a kind of value that the space lacks. Returns remarks on unusual values."""
        space = self._space()
        configs = space["grid_search"] if is_grid(space) else [space]
        known = {key_of(path): it for config in configs for path, it in leaves(config)}
        for key in given:
            if not any(key == it or key.startswith(f"{it}/") for it in known):
                near = near_match(key, known)
                hint = f"Did you mean {near!r}?" if near else f"It has: {listing([*known], 20) or 'no keys'}."
                raise ValueError(f"The search space has no key {key!r}. {hint}")
        if is_grid(space):
            return ""
        own = {key_of(path) for path, _ in leaves(self._settings.space)}
        if missing := [key for key in known if key not in (*own, *given, TRIAL_INDEX)]:
            raise ValueError(
                f"Give {listing(missing, 20)} too: {self._settings.searcher_name} has a space of its own, "
                "from which nothing else can draw."
            )
        for node in walk(parse(self._settings.space)):
            if isinstance(node, Drawn) and node.key in given:
                value, is_whole = given[node.key], isinstance(node.source, Integer)
                if isinstance(node.source, Float | Integer) and not is_number(value):
                    raise ValueError(f"{node.key} is {value!r:.80}, and the space has numbers there.")
                if is_whole and not isinstance(value, int):
                    raise ValueError(f"{node.key} is {value!r}, and the space has whole numbers there.")
        outside = [key for key in given if key in own and not is_inside(known[key], given[key])]
        return f" The search itself would not give {listing(outside, 10)} such a value." * bool(outside)

    def _set(self, given: Values) -> Decision:
        """All of them or none."""
        state, planned, said = self._state, None, []
        values: Values = {}
        for name, value in given.items():
            if name not in LIMITS:
                near = near_match(name, LIMITS)
                hint = f"Did you mean {near}?" if near else f"Only these can: {', '.join(LIMITS)}."
                raise ValueError(f"{name!r} can't be set on a live run. {hint}")
            if name == "num_samples":
                values[name] = check_count(name, value, special="no end")
                planned = self._planned(value)
                made = "trials without end" if planned is None else f"{count_of(planned, 'trial')} in all"
                said.append(f"num_samples is now {value}: the search makes {made}.")
            elif name == "max_concurrent_trials":
                values[name] = self._concurrency(value)
                over = f" The {len(state.live):,} that run now go on." * (len(state.live) > value)
                said.append(f"max_concurrent_trials is now {value}.{over}")
            else:
                values[name] = budget = check_seconds(name, value)
                left_s = budget - state.budget_used_s(self._run.now())
                if left_s == math.inf:
                    raise ValueError("time_budget_s is inf. Give a finite number of seconds.")
                left = (
                    f"{format_duration(left_s)} is left" if left_s > 0 else "that is spent, so the sweep ends"
                )
                said.append(f"time_budget_s is now {budget:g}: {left}.")
        return Decision("set", " ".join(said), None, values, planned)

    def _planned(self, samples: int) -> int | None:
        state, settings = self._state, self._settings
        if state.search_ended is not None:
            raise ValueError(
                f"num_samples would change nothing, since the search has ended: {state.search_ended}."
            )
        planned = None if samples < 0 else samples
        if settings.uses_variants and isinstance(settings.searcher, BasicVariantGenerator):
            planned = settings.searcher.total(samples)
        elif any(isinstance(it, BasicVariantGenerator) for it in settings.searchers()):
            most = int(settings.tune.num_samples)
            if most >= 0 and (planned is None or planned > most):
                raise ValueError(
                    f"{type(settings.searcher).__name__} was set up for num_samples={most}, and gives no "
                    f"more. Once the run has ended, restore it with num_samples={samples}."
                )
        made = state.searched_before(state.jobs_made)
        if planned is not None and planned < made:
            raise ValueError(
                f"num_samples={samples} makes {count_of(planned, 'trial')}, and the search has made {made:,} "
                "already, those in the queue included. Give more, or stop the trials that you don't want."
            )
        return planned

    def _concurrency(self, value: Any) -> int:
        searcher = self._settings.searcher
        if isinstance(searcher, ConcurrencyLimiter | BasicVariantGenerator) and searcher.max_concurrent:
            raise ValueError(
                f"This run's limit is {type(searcher).__name__}'s max_concurrent={searcher.max_concurrent}, "
                "which is fixed. A limit given as TuneConfig(max_concurrent_trials=) can be changed."
            )
        return check_count("max_concurrent_trials", value)


def _filled(space: dict[str, Any], suggestion: Values) -> dict[str, Any]:
    """The space, with the keys that only the suggestion has."""
    filled = {**suggestion, **space} if suggestion.keys() - space.keys() else dict(space)
    for name, value in suggestion.items():
        if is_section(space.get(name)) and isinstance(value, dict):
            filled[name] = _filled(space[name], value)
    return filled
