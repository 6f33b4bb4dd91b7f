"""Data in the form that the user gave it, with one way to pick rows and to change form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trialhead.train.data._columns import Column, arrow_to_numpy, column_of, numpy_to_arrow, would_round

Rows = NDArray[np.int64]


class Picked(Protocol):
    """Rows that were copied out of a table, so that writing to them spoils no later epoch."""

    def to_numpy(self) -> dict[str, Column]: ...
    def to_pandas(self) -> Any: ...
    def to_arrow(self) -> Any: ...


class Table(Protocol):
    def __len__(self) -> int: ...
    def pick(self, rows: Rows) -> Picked: ...


@dataclass
class Arrays:
    columns: dict[str, Column]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def pick(self, rows: Rows) -> Arrays:
        return Arrays({name: column[rows] for name, column in self.columns.items()})

    def to_numpy(self) -> dict[str, Column]:
        return self.columns

    def to_pandas(self) -> Any:
        import pandas as pd

        return pd.DataFrame({name: c if c.ndim == 1 else list(c) for name, c in self.columns.items()})

    def to_arrow(self) -> Any:
        import pyarrow as pa

        return pa.table({str(name): numpy_to_arrow(name, column) for name, column in self.columns.items()})


@dataclass
class Frame:
    frame: Any

    def __len__(self) -> int:
        return len(self.frame)

    def pick(self, rows: Rows) -> Frame:
        return Frame(self.frame.take(rows).reset_index(drop=True))

    def to_numpy(self) -> dict[str, Column]:
        return {name: column_of(series) for name, series in self.frame.items()}

    def to_pandas(self) -> Any:
        return self.frame

    def to_arrow(self) -> Any:
        import pyarrow as pa

        objects = {name: series for name, series in self.frame.items() if series.dtype == object}
        table = pa.Table.from_pandas(self.frame.drop(columns=list(objects)), preserve_index=False)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns |= {str(name): numpy_to_arrow(name, series.to_numpy()) for name, series in objects.items()}
        return pa.table(
            {str(name): columns[str(name)] for name in self.frame}, metadata=table.schema.metadata
        )


@dataclass
class Arrow:
    table: Any

    def __len__(self) -> int:
        return len(self.table)

    def pick(self, rows: Rows) -> Arrow:
        return Arrow(self.table.take(rows))

    def to_numpy(self) -> dict[str, Column]:
        return {name: arrow_to_numpy(self.table[name]) for name in self.table.column_names}

    def to_pandas(self) -> Any:
        import pandas as pd

        frame = self.table.to_pandas()
        for name in self.table.column_names:
            if name in frame and frame[name].dtype.kind in "fO" and would_round(self.table[name]):
                frame[name] = pd.Series(self.table[name].to_pylist(), frame.index, object)
        return frame

    def to_arrow(self) -> Any:
        return self.table


class HuggingFace:
    """Read through the library, which knows the data set's row order, columns, decoders and transform."""

    def __init__(self, dataset: Any) -> None:
        form = dataset.format
        decodes = any(_is_decoded(feature) for feature in dataset.features.values())
        self._in_arrow = form["type"] != "custom" and not decodes
        if form["type"] != "custom":
            kind = "arrow" if self._in_arrow else None
            dataset = dataset.with_format(kind, None if form["output_all_columns"] else form["columns"])
        self._dataset = dataset
        self._columns = None if form["output_all_columns"] else form["columns"]

    def __len__(self) -> int:
        return len(self._dataset)

    def pick(self, rows: Rows) -> Picked:
        batch = self._dataset[rows.tolist()]
        if self._in_arrow:
            return Arrow(batch if self._columns is None else batch.select(self._columns))
        return Arrays({name: column_of(values) for name, values in batch.items()})


def _is_decoded(feature: Any) -> bool:
    """Images, audio and the like are stored as bytes, and may be nested in lists and dicts."""
    inner = (
        feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)])
    )
    return bool(getattr(feature, "decode", False)) or any(map(_is_decoded, inner))
