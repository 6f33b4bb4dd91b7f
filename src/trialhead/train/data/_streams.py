"""Streams Ray Data sets to the workers. No row passes through the driver."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trialhead._worker import ray_core, session
from trialhead.train.data._columns import arrow_to_numpy
from trialhead.train.data._dealer import Dealer, PassId
from trialhead.train.data._parts import Part, TablePart, check_enough_rows
from trialhead.train.data._tables import Arrays, Arrow, Picked, Rows, Table

if TYPE_CHECKING:
    from trialhead.train.config import ScalingConfig


@contextlib.contextmanager
def streaming(datasets: dict[str, Any], scaling: ScalingConfig) -> Iterator[Streams]:
    """In the driver, for the length of a fit."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from trialhead._driver.loop import Driver

    if reason := _why_no_cpu_is_left(scaling):
        logging.getLogger("trialhead.train").warning(
            "%s, so Ray Data runs %s once, before training, and its rows wait in Ray's object store.",
            reason,
            ", ".join(map(repr, datasets)),
        )
        with Driver() if session.current() else contextlib.nullcontext():  # A trial lends its CPUs meanwhile.
            datasets = {name: dataset.materialize() for name, dataset in datasets.items()}
    ray_core.let_references_travel()
    dealer = ray.remote(
        num_cpus=0,
        max_concurrency=4 * (int(scaling.max_workers) + 1) * len(datasets),
        scheduling_strategy=NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        ),
    )(Dealer).remote(datasets)
    try:
        yield Streams(dealer)
    finally:
        ray.kill(dealer)


def _why_no_cpu_is_left(scaling: ScalingConfig) -> str:
    """A pipeline's tasks would then wait for ever."""
    import ray

    from trialhead._setup.init import current_settings

    if session.current():
        return "Other trials may take every CPU"
    if current_settings().address in (None, "slurm"):  # The workers' CPUs are not Ray's.
        return ""
    each, total = scaling._bundle().get("CPU", 0), ray.cluster_resources().get("CPU", 0)
    # A cluster that is too small for the workers must grow, and can then grow for the tasks too.
    fills_it = each and each * scaling.min_workers <= total < each * scaling.max_workers + 1
    return f"The workers may take all {total:g} CPUs" if fills_it else ""


class Streams:
    """A worker's way to the dealer. The ranks' first passes over a data set belong together, and so on."""

    def __init__(self, dealer: Any) -> None:
        self.dealer = dealer
        self._attempt = ""
        self._passes: Counter[tuple[str, int | None]] = Counter()

    def open(self, active: session.Session) -> None:
        import ray

        attempt = os.urandom(8).hex()
        if active.launch.ranks.world_rank == 0:
            ray.get(self.dealer.begin.remote(attempt))
        self._attempt, self._passes = active.collective("start-up", attempt), Counter()

    def part(self, name: str, reader: int, rank: int, ranks: int) -> Part:
        return StreamedPart(self, name, reader, rank, ranks)

    def new_pass(self, name: str, ranks: int, reader: int) -> PassId:
        alone = reader if ranks == 1 else None
        self._passes[name, alone] += 1
        return PassId(self._attempt, name, self._passes[name, alone], ranks, alone)


@dataclass
class StreamedPart:
    streams: Streams
    name: str
    reader: int  # The worker's own rank.
    rank: int
    ranks: int
    _total: int | None = None  # Of the latest pass.

    def __str__(self) -> str:
        return f"part {self.rank + 1} of {self.ranks} of the Ray Data set {self.name!r}"

    def total(self) -> int:
        import ray

        if self._total is None:
            self._total = int(ray.get(self.streams.dealer.count.remote(self.name)))
        return self._total

    def chunks(
        self, size: int | None, shuffle: int = 0, seed: int | None = None
    ) -> Iterator[tuple[Table, Rows]]:
        return in_chunks(self._blocks(), size, shuffle, seed)

    def head(self, count: int) -> Picked:
        table, rows = next(self._unsplit().chunks(count))
        return table.pick(rows)

    def loaded(self) -> Part:
        ((table, _),) = self.chunks(None)
        return _LoadedPart(table, self.rank, self.ranks, self.total(), self.whole)

    def whole(self) -> Table:
        ((table, _),) = self._unsplit().chunks(None)
        return table

    def _unsplit(self) -> StreamedPart:
        return StreamedPart(self.streams, self.name, self.reader, 0, 1)

    def _blocks(self) -> Iterator[Any]:
        import ray
        from ray.data.block import BlockAccessor

        dealer, which = self.streams.dealer, self.streams.new_pass(self.name, self.ranks, self.reader)
        try:
            piece = ray.get(dealer.next_piece.remote(which, self.rank))
            while not isinstance(piece, int):
                coming = dealer.next_piece.remote(which, self.rank)
                block = BlockAccessor.for_block(ray.get(piece.block)).slice(piece.start, piece.stop, False)
                yield BlockAccessor.for_block(block).to_arrow()
                piece = ray.get(coming)
        finally:
            if ray.is_initialized():  # A pass that was left unfinished may be collected after the fit.
                dealer.leave.remote(which, self.rank)
        check_enough_rows(self.name, piece, self.ranks)
        self._total = piece


@dataclass
class _LoadedPart(TablePart):
    """Its table has only this rank's rows."""

    _total: int
    _load_whole: Callable[[], Table]

    def total(self) -> int:
        return self._total

    def whole(self) -> Table:
        return self._load_whole()

    def _own(self) -> Rows:
        return np.arange(len(self.table), dtype=np.int64)


def in_chunks(
    blocks: Iterable[Any], size: int | None, shuffle: int, seed: int | None
) -> Iterator[tuple[Table, Rows]]:
    """Cuts Arrow tables into chunks. At least `shuffle` rows stay behind, to be mixed with the next."""
    from ray.data.block import BlockAccessor

    generator = np.random.default_rng(seed)
    waiting: list[Any] = []
    for block in itertools.chain(blocks, [None]):
        if block is not None:
            waiting.append(block)
            if size is None or sum(map(len, waiting)) < size + 2 * shuffle:
                continue
        if not waiting:
            return
        builder = BlockAccessor.for_block(waiting[0]).builder()  # It joins Ray's tensors of different shapes.
        for each in waiting:
            builder.add_block(each)
        joined = builder.build()
        order = generator.permutation(len(joined)) if shuffle else np.arange(len(joined))
        step = size or len(order)
        due = len(order) if block is None else (len(order) - shuffle) // step * step
        table = _table_of(joined)
        yield from ((table, order[start : start + step]) for start in range(0, due, step))
        waiting = [BlockAccessor.for_block(joined).take(order[due:])] if due < len(order) else []


def _table_of(table: Any) -> Table:
    import pyarrow as pa

    if any(isinstance(kind, pa.ExtensionType) for kind in table.schema.types):  # Such as Ray's tensors.
        return Arrays({name: arrow_to_numpy(table[name]) for name in table.column_names})
    return Arrow(table.replace_schema_metadata().combine_chunks())
