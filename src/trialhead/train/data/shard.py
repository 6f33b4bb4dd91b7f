"""One rank's rows, with the reading methods of Ray's `DataIterator`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trialhead._model.checks import check_choice, check_count
from trialhead._worker import session
from trialhead.train.data._tables import Picked, Rows, Table

_FORMATS = {
    "default": "to_numpy",
    "numpy": "to_numpy",
    None: "to_numpy",
    "pandas": "to_pandas",
    "pyarrow": "to_arrow",
}
_RAYS_COLLATORS = {"ArrowBatchCollateFn": "pyarrow", "PandasBatchCollateFn": "pandas"}  # By base class.
_REPEATS = (
    "A data set's rows don't divide among the workers. With batch_size=1, a worker with a row less repeats "
    "its last, so that all take equally many steps. A larger batch_size and iter_rows give each row once."
)


class DatasetShard:
    """What `train.get_dataset_shard` returns. It can be read any number of times."""

    def __init__(self, table: Table, rows: range) -> None:
        """`rows` goes through the whole table, in steps of the number of ranks that share it."""
        self._table, self._rows = table, rows

    def __repr__(self) -> str:
        return f"DatasetShard({len(self._rows)} of {len(self._table)} rows)"

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Batches:
        """Returns the shard in batches. Every rank gets equally many, even if it has a row less.

        Args:
            prefetch_batches: How many batches a thread prepares ahead.
            batch_size: The rows in a batch. None gives the whole shard as one.
            batch_format: "numpy" for dicts of arrays, "pandas" for frames, or "pyarrow" for tables.
            drop_last: Leaves out a last batch that is smaller than the others.
            local_shuffle_buffer_size: Any size shuffles the whole shard on each pass.
            local_shuffle_seed: Gives the same order on every pass. Without it, each pass has a new order.
        """
        check_choice("batch_format", batch_format, _FORMATS)
        shuffle = local_shuffle_buffer_size is not None
        if shuffle:
            check_count("local_shuffle_buffer_size", local_shuffle_buffer_size)
        if local_shuffle_seed is not None:
            check_count("local_shuffle_seed", local_shuffle_seed, least=0)
            if not shuffle:
                raise ValueError("local_shuffle_seed shuffles nothing without local_shuffle_buffer_size.")
        return Batches(
            self._table,
            self._rows,
            -(-len(self._table) // self._rows.step)
            if batch_size is None
            else check_count("batch_size", batch_size),
            _FORMATS[batch_format],
            drop_last and batch_size is not None,
            shuffle,
            local_shuffle_seed,
            check_count("prefetch_batches", prefetch_batches, least=0),
        )

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Batches:
        """Returns the shard in batches, as `iter_batches` does, each a dict of tensors.

        Args:
            prefetch_batches: How many batches a thread prepares ahead.
            batch_size: The rows in a batch. None gives the whole shard as one.
            dtypes: One torch type for all columns, or a dict of them by column.
            device: Where the tensors go. "auto" is the worker's own device.
            collate_fn: Makes the batch in our place, from a dict of NumPy arrays. Its tensors are moved.
            drop_last: Leaves out a last batch that is smaller than the others.
            local_shuffle_buffer_size: Any size shuffles the whole shard on each pass.
            local_shuffle_seed: Gives the same order on every pass. Without it, each pass has a new order.
            pin_memory: Pins the tensors, so that they are copied to a GPU without waiting.
        """
        from trialhead.train.data._tensors import collator

        bases = [kind.__name__ for kind in type(collate_fn).__mro__]
        batches = self.iter_batches(
            prefetch_batches=prefetch_batches,
            batch_format=next((_RAYS_COLLATORS[name] for name in bases if name in _RAYS_COLLATORS), "numpy"),
            batch_size=batch_size,
            drop_last=drop_last,
            local_shuffle_buffer_size=local_shuffle_buffer_size,
            local_shuffle_seed=local_shuffle_seed,
        )
        return replace(batches, _finish=collator(dtypes, device, collate_fn, pin_memory))

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yields each row as a dict."""
        return self._each_of(self._rows)

    def _each_of(self, rows: range) -> Iterator[dict[str, Any]]:
        for start in range(0, len(rows), 256):
            batch = self._pick(rows[start : start + 256]).to_numpy()
            columns = (c.tolist() if c.ndim == 1 and c.dtype.kind in "biufUS" else c for c in batch.values())
            for values in zip(*columns, strict=True):
                yield dict(zip(batch, values, strict=True))

    def materialize(self) -> DatasetShard:
        """Returns the shard itself, since its rows are already loaded."""
        return self

    def to_pandas(self, limit: int | None = None) -> Any:
        """Returns all of the shard's rows as a frame.

        Args:
            limit: Raises if the shard has more rows than this.
        """
        if limit is not None and self.count() > limit:
            raise ValueError(f"The shard has {self.count()} rows, more than limit={limit}. Raise the limit.")
        return self._pick(self._rows).to_pandas()

    def count(self) -> int:
        """The number of rows in this shard."""
        return len(self._rows)

    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._pick(self._rows[:1]).to_numpy())

    def schema(self) -> Any:
        """An Arrow schema, with `names` and `types`."""
        return self._pick(self._rows[:1]).to_arrow().schema

    def take(self, limit: int = 20) -> list[dict[str, Any]]:
        """Returns the first rows, as dicts.

        Args:
            limit: The most rows.
        """
        return list(self._each_of(self._rows[: check_count("limit", limit, least=0)]))

    def take_all(self) -> list[dict[str, Any]]:
        """Returns all of the shard's rows, as dicts."""
        return list(self.iter_rows())

    def _pick(self, rows: range) -> Picked:
        return self._table.pick(_numbers(rows))


@dataclass(frozen=True, eq=False, repr=False)
class Batches:
    """A shard's batches. Each loop over it is one pass, and its length is the number of batches."""

    _table: Table
    _rows: range
    _size: int
    _conversion: str
    _drop_last: bool
    _shuffle: bool
    _seed: int | None
    _ahead: int
    _finish: Callable[[Any], Any] | None = None

    def __len__(self) -> int:
        whole, rest = divmod(len(self._table), self._size * self._rows.step)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        batches = self._prefetched() if self._ahead else map(self._read, self._order())
        # On the caller's thread, so that a collate_fn draws its random numbers in a fixed order.
        return map(self._finish, batches) if self._finish else batches

    def _order(self) -> Iterator[Rows]:
        rows = _numbers(self._rows)
        if self._shuffle:
            np.random.default_rng(self._seed).shuffle(rows)
        starts = range(0, min(len(rows), len(self) * self._size), self._size)
        for start in starts:
            batch = rows[start : start + self._size]
            if start != starts[-1] or len(starts) == len(self):
                yield batch
            elif len(batch) > 1:  # Another rank has a batch more, and would wait for ever in its all-reduce.
                yield from np.array_split(batch, 2)
            else:
                if active := session.current():
                    active.note("warning", "shard-repeats-rows", _REPEATS)
                yield from (batch, batch)

    def _read(self, rows: Rows) -> Any:
        return getattr(self._table.pick(rows), self._conversion)()

    def _prefetched(self) -> Iterator[Any]:
        coming: deque[Future[Any]] = deque()
        reader = ThreadPoolExecutor(1, "trialhead-batches")
        try:
            for rows in self._order():
                coming.append(reader.submit(self._read, rows))
                if len(coming) > self._ahead:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
        finally:
            reader.shutdown(wait=False, cancel_futures=True)


def _numbers(rows: range) -> Rows:
    return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
