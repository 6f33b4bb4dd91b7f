"""Grid and random search: the default."""

from __future__ import annotations

import bisect
import copy
import itertools
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trialhead._model.checks import check_count
from trialhead.tune.search._points import checked_points, pin
from trialhead.tune.search._resolve import Draw, Variant, draft_of, resolve
from trialhead.tune.search._space import Choice, Drawn, Grid, Node, parse, walk
from trialhead.tune.search.sample import Float, Function, Integer
from trialhead.tune.search.searcher import Searcher

if TYPE_CHECKING:
    from trialhead.tune.search._distinct import DistinctDraws

MAX_GRID_POINTS = 1_000_000


class BasicVariantGenerator(Searcher):
    """Runs every grid point once for each sample, and draws the other domains at random.

    Where all domains are finite, no config is drawn twice while an untried one remains.

    Args:
        points_to_evaluate: Configs to try first. Each uses up one sample; keys that it leaves out are
            drawn, and grids that it leaves out are expanded.
        max_concurrent: The most trials at once, or 0 for no limit.
        constant_grid_search: Draw once for each sample, so that its grid points differ only in the grids.
        random_state: A seed or a NumPy generator. It wins over `TuneConfig(seed=)`.
    """

    replayable = True
    _distinct: DistinctDraws | None = None

    def __init__(
        self,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        self.max_concurrent = check_count("max_concurrent", max_concurrent, least=0)
        self._points = checked_points(points_to_evaluate)
        self._constant_grid_search = constant_grid_search
        self._own_seed = _seed_from(random_state)
        self._suggested = 0
        self._live: set[str] = set()
        self._use_space({}, [], {})

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        self._use_space(config or {}, self._points, spec)
        return True

    def _use_space(self, space: dict[str, Any], points: list[dict[str, Any]], spec: dict[str, Any]) -> None:
        seed = spec.get("seed") if self._own_seed is None else self._own_seed
        self._seed = os.urandom(8).hex() if seed is None else seed
        self._seed_globals = bool(
            self._own_seed is not None or spec.get("seeded") or self._constant_grid_search
        )
        self._num_samples = spec.get("num_samples", -1)
        self._roots = [*(parse(pin(space, point)) for point in points), parse(space)]
        self._starts = [0, *itertools.accumulate(root.grid_size for root in self._roots[:-1])]
        self._avoid_repeats()

    def _avoid_repeats(self) -> None:
        self._distinct, space, is_shared = None, self._roots[-1], self._constant_grid_search
        if _is_finite_and_drawn(space, is_shared):
            from trialhead.tune.search._distinct import DistinctDraws

            self._distinct = DistinctDraws(space, str(self._seed), self._plain_draw, is_shared)
            self._distinct.skip_to(first := self._starts[-1])
            for index in range(first):
                self._distinct.avoid(draft_of(self._root_of(index), self._plain_draw(index)), first)

    def total(self, num_samples: int) -> int | None:
        """How many trials a sweep has, starting points included, or None if it has no end.

        Args:
            num_samples: As in `TuneConfig`.
        """
        space = self._roots[-1]
        if space.grid_size > MAX_GRID_POINTS:
            raise _too_large(space)
        if num_samples < 0:
            return None
        return self._starts[-1] + max(num_samples - len(self._points), 0) * space.grid_size

    def variant(self, index: int) -> Variant:
        """Returns a trial's config, and the values that were chosen for it, by key path.

        Args:
            index: The trial's number, from 0.
        """
        draw = self._distinct.draw(index) if self._distinct else self._plain_draw(index)
        return resolve(self._root_of(index), *draw, seed_globals=self._seed_globals)

    def _root_of(self, index: int) -> Node:
        return self._roots[bisect.bisect_right(self._starts, index) - 1]

    def _plain_draw(self, index: int) -> Draw:
        at = bisect.bisect_right(self._starts, index) - 1
        sample, grid_index = divmod(index - self._starts[at], self._roots[at].grid_size)
        return Draw(f"{self._seed}/{at + sample if self._constant_grid_search else index}", grid_index)

    def get_state(self) -> dict[str, Any]:
        """Its record of what was tried holds only in this process, and is made again."""
        return super().get_state() | {"_distinct": None}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._avoid_repeats()

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        total = self.total(self._num_samples)
        if total is not None and self._suggested >= total:
            return Searcher.FINISHED
        if 0 < self.max_concurrent <= len(self._live):
            return None
        config, _ = self.variant(self._suggested)
        self.replay_suggestion(trial_id, config)
        return config

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        self._suggested += 1
        self._live.add(trial_id)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self._live.discard(trial_id)


def _is_finite_and_drawn(space: Node, shares_draws: bool) -> bool:
    """Grid points that share their draws must repeat together, which domains inside a grid would break."""
    nodes = [node for node in walk(space) if not isinstance(node.source, Function)]
    if shares_draws and any(isinstance(it, Grid) and any(b.varies for b in it.branches) for it in nodes):
        return False
    ranges = [node.source for node in nodes if isinstance(node, Drawn)]
    is_finite = all(type(it) in (Float, Integer) and it.size for it in ranges)
    return is_finite and any(isinstance(node, Drawn | Choice) for node in nodes)


def _seed_from(random_state: Any) -> int | None:
    if random_state is None:
        return None
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    if hasattr(random_state, "bytes"):
        return int.from_bytes(copy.deepcopy(random_state).bytes(8), "little")
    raise TypeError(f"random_state must be an integer or a NumPy generator, not {random_state!r}.")


def _too_large(space: Node) -> ValueError:
    grids = ", ".join(
        f"{node.key} ({len(node.branches):,})" for node in walk(space) if isinstance(node, Grid)
    )
    return ValueError(
        f"The grid has {space.grid_size:,} points, and the limit is {MAX_GRID_POINTS:,}. It crosses {grids}. "
        "Turn some of these into tune.choice, and set num_samples to the number of trials you want."
    )
