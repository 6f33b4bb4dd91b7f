"""Recognises the kinds of data that `datasets=` takes, without importing their libraries."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from trialhead._model.capture import short_repr
from trialhead._worker import session
from trialhead.train.data._columns import arrow_to_numpy, column_of, is_a
from trialhead.train.data._tables import Arrays, Arrow, Frame, HuggingFace, Table


def table_of(name: str, data: Any) -> Table:
    table = _recognise(f"datasets[{name!r}]", data() if callable(data) else data)
    if not len(table):
        raise ValueError(f"datasets[{name!r}] has no rows. Give it some, or leave it out.")
    return table


def _recognise(what: str, data: Any) -> Table:
    if is_a(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            twice = list(data.columns[data.columns.duplicated()])
            raise ValueError(f"{what} has several columns named {twice}. Give each its own name.")
        return Frame(data)
    if is_a(data, "pyarrow", "Table") or is_a(data, "pyarrow", "RecordBatch"):
        # Picking rows from a column in many chunks would join the chunks anew for every batch.
        return Arrow(sys.modules["pyarrow"].table(data).combine_chunks())
    if is_a(data, "datasets", "Dataset"):
        return HuggingFace(data)
    if is_a(data, "ray.data", "Dataset"):
        return _gather_ray_data(data)
    if is_a(data, "datasets", "DatasetDict"):
        raise TypeError(f"{what} holds the splits {list(data)}. Give one split, or datasets=dict(splits).")
    if isinstance(data, np.ndarray) or is_a(data, "torch", "Tensor"):
        fields = getattr(data.dtype, "names", None)
        return _arrays(what, {field: data[field] for field in fields} if fields else {"data": data})
    if isinstance(data, Mapping):
        return _arrays(what, data)
    raise TypeError(
        f"{what} is {short_repr(data)}. Give a pandas DataFrame, an Arrow table, a NumPy array, a dict of "
        "arrays, a Hugging Face Dataset or a Ray Data set. Open a stream or a torch Dataset in the training "
        "loop instead. There, train.torch.prepare_data_loader splits one that isn't an IterableDataset."
    )


def _arrays(what: str, columns: Mapping[Any, Any]) -> Arrays:
    arrays = {key: column_of(values) for key, values in columns.items()}
    for key, array in arrays.items():
        if not array.ndim:
            raise TypeError(f"{what}[{key!r}] is {short_repr(columns[key])}. Give one value for each row.")
    lengths = {key: len(array) for key, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of {what} differ in length: {lengths}. Make them equally long.")
    return Arrays(arrays)


def _gather_ray_data(dataset: Any) -> Table:
    """Runs the pipeline once, on Ray, and collects its rows in the driver's memory."""
    import pyarrow as pa

    from trialhead._driver.loop import Driver

    # Trials may hold every CPU that the pipeline's tasks could use. One with a driver open lends its own.
    with Driver() if session.current() else contextlib.nullcontext():
        blocks = list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
    if not blocks:
        return Arrays({})
    table = pa.concat_tables(blocks, promote_options="default")
    if any(isinstance(kind, pa.ExtensionType) for kind in table.schema.types):
        # Ray's own column types, such as its tensors, would make every worker import Ray.
        return Arrays({name: arrow_to_numpy(table[name]) for name in table.column_names})
    return Arrow(table.replace_schema_metadata().combine_chunks())
