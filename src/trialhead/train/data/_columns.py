"""Turns columns into NumPy arrays without changing a value.

Left alone, NumPy drops trailing zero bytes, makes text of a number beside text, and rounds a large integer
beside a float or a missing value. Such a column becomes an array of objects.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]
_EXACT_IN_FLOAT = 2**53


def is_a(data: Any, module: str, kind: str) -> bool:
    """Whether `data` is an instance of that module's class. The module is not imported."""
    return isinstance(data, getattr(sys.modules.get(module), kind, ()))


def column_of(values: Any) -> Column:
    """Rows of one shape become one array, and rows of different shapes an array of objects."""
    if is_a(values, "polars", "Series"):
        values = values.to_arrow()
    if is_a(values, "pyarrow", "Array") or is_a(values, "pyarrow", "ChunkedArray"):
        return arrow_to_numpy(values)
    if is_a(values, "pandas", "Series") or is_a(values, "pandas", "Index"):
        values = values.array
    if is_a(values, "pandas.api.extensions", "ExtensionArray"):
        return _pandas_to_numpy(values)
    if is_a(values, "numpy.ma", "MaskedArray") and np.ma.is_masked(values):
        fits = values.dtype.kind == "f" or (values.dtype.kind in "iu" and not _is_large(values.compressed()))
        return np.where(values.mask, np.nan, values) if fits else np.array(values.tolist(), object)
    if isinstance(values, np.ndarray):
        return _stacked(np.asarray(values))
    try:
        return _unchanged(np.asarray(values), values)
    except ValueError:  # The rows differ in shape.
        rows = [(row, column_of(row)) for row in values]
        kind = next((array.dtype for _, array in rows if array.ndim and array.size), None)
        return _objects((it if it.size else it.astype(kind)) if it.ndim else row for row, it in rows)


def _unchanged(array: Column, values: Any) -> Column:
    """Returns `array` if NumPy changed none of `values` in making it, or else an array that changes none."""
    kind = array.dtype.kind
    if kind in "biuO" or hasattr(values, "dtype") or (kind in "fc" and not _is_large(array)):
        return _stacked(array)
    objects = np.array(values, object)
    leaves = [it.item() if getattr(it, "ndim", None) == 0 and kind in "fc" else it for it in objects.flat]
    if kind in "fc":
        if all(isinstance(it, int) and 0 <= it < 2**64 for it in leaves):
            return np.array(leaves, np.uint64).reshape(array.shape)
        is_same = all(float(it) == it for it in leaves if isinstance(it, int))
    elif kind in "mM":
        is_same = all(np.asarray(row).dtype.kind == kind for row in (values if array.ndim else ()))
    else:
        is_same = kind == "V" or all(isinstance(it, str) and not it.endswith("\0") for it in leaves)
    return array if is_same else _objects(leaves).reshape(array.shape)


def _is_large(numbers: Column) -> bool:
    return bool((np.abs(numbers) >= np.float64(_EXACT_IN_FLOAT)).any())


def _objects(rows: Iterable[Any]) -> Column:
    return np.fromiter(rows, object)


def _stacked(column: Column) -> Column:
    if column.dtype != object or column.ndim != 1 or not len(column):
        return column
    if isinstance(column[0], (list, np.ndarray)):
        with contextlib.suppress(ValueError):  # The rows differ in shape.
            rows = [_stacked(row) if isinstance(row, np.ndarray) else row for row in column]
            if (stacked := np.asarray(rows)).ndim > 1:
                return _unchanged(stacked, rows)
    return column


def _pandas_to_numpy(values: Any) -> Column:
    if is_a(values.dtype, "pandas", "ArrowDtype"):
        return arrow_to_numpy(values.__arrow_array__())
    array: Column = np.array(values.to_numpy())
    if array.dtype.kind == "f" and values.dtype.kind != "f" and _is_large(array):
        present = zip(values, values.isna(), strict=True)
        return _objects(None if missing else np.asarray(it).item() for it, missing in present)
    return _stacked(array)


def arrow_to_numpy(column: Any) -> Column:
    import pyarrow as pa

    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if would_round(array):
        return column_of(array.to_pylist())
    if isinstance(array, pa.FixedShapeTensorArray):
        return np.array(array.to_numpy_ndarray())
    if pa.types.is_fixed_size_list(array.type) and not array.null_count:
        inner = arrow_to_numpy(array.flatten())
        return inner.reshape(len(array), array.type.list_size, *inner.shape[1:])
    values = _stacked(array.to_numpy(zero_copy_only=False))
    return values if values.flags.writeable else values.copy()


def would_round(array: Any) -> bool:
    """Whether Arrow would round large integers, at any depth, by making floats of a column with a null."""
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        return would_round(array.combine_chunks())
    if isinstance(array, pa.DictionaryArray):
        return would_round(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray):
        return would_round(array.storage)
    if isinstance(array, pa.StructArray):
        return any(map(would_round, array.flatten()))
    if pa.types.is_integer(array.type):
        return bool(array.null_count) and _is_large(array.to_numpy(zero_copy_only=False))
    return hasattr(array, "values") and would_round(array.values)


def numpy_to_arrow(name: Any, column: Column) -> Any:
    import pyarrow as pa

    if not column.size:  # Arrow has no lists of a fixed size of 0.
        return pa.array(column.tolist())
    flat = column.reshape(-1)
    try:
        # From NumPy's own text, Arrow would take only what stands before the first zero byte.
        array = pa.array(flat) if flat.dtype.kind not in "OSU" else _objects_to_arrow(flat.tolist())
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TypeError(
            f"Column {name!r} has no Arrow type that holds all of its values ({error}). Give them one type, "
            'or read it with batch_format="numpy" or "pandas".'
        ) from error
    for size in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _objects_to_arrow(values: list[Any]) -> Any:
    import pyarrow as pa

    plain = [it.tolist() if isinstance(it, np.ndarray) and it.dtype.kind in "OSU" else it for it in values]
    if {str, bytes} <= {type(leaf) for it in plain for leaf in (it if type(it) is list else [it])}:
        raise TypeError("text would become bytes")
    if all(it is None or type(it) is int for it in plain) and any((it or 0) >= 2**63 for it in plain):
        return pa.array(plain, pa.uint64())
    return pa.array(plain, from_pandas=any(type(it) not in (float, type(None)) for it in plain))
