"""result.json and progress.csv: one line for each report."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._exporters.files import append_to, replace, write_to
from trialhead._model.lazy import lazy_pattern
from trialhead._model.values import SCALARS, Array, Values, flatten

_PIECE_BYTES = 1 << 20
_NUMBERS = (float, int, bool)
_NUMBER = lazy_pattern(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA = lazy_pattern(r"[\t\r]|\s*[=+\-@]")
_NEEDS_QUOTES = lazy_pattern(r'[",\r\n]')


def _json_stand_in(value: Any) -> Any:
    return value.items if isinstance(value, Array) else repr(value)


_encode_line = json.JSONEncoder(default=_json_stand_in, check_circular=False).encode
_encode_quickly = msgspec.json.Encoder().encode

Shape = tuple[tuple[Any, ...], tuple[type, ...]]
Cells = tuple[tuple[str, ...], list[str]]  # A row's columns, and the text in each.


def shape_of(result: Values) -> Shape:
    """Its keys and their types. Rows mostly share these, so how to write each key is worked out once."""
    return tuple(result), tuple(map(type, result.values()))


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key if type(key) is str else repr(key): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, (list, tuple)) else value


def to_json(values: Any) -> str:
    """As Python's `json` writes it, NaN included. An object appears as its repr."""
    try:
        return _encode_line(values)
    except TypeError:  # A tuple or an object as a key.
        return _encode_line(_with_text_keys(values))


def write_params_json(folder: str, config: Values) -> None:
    """One top-level key a line: `json` is several times slower when it indents."""
    lines = sorted(to_json({key: value})[1:-1] for key, value in config.items())
    text = "{\n  " + ",\n  ".join(lines) + "\n}\n" if lines else "{}\n"
    write_to(f"{folder}/params.json", text.encode())


class JsonLines:
    """result.json. Without `reset` or `resume`, results are added to whatever the file holds."""

    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/result.json"
        self._last_encoded: tuple[Any, msgspec.Raw] = (None, msgspec.Raw(b"null"))

    def reset(self, results: Sequence[Values | bytes]) -> None:
        self._write(write_to, results)

    def append(self, results: Sequence[Values | bytes]) -> None:
        """Takes results, or what `encode` made of them."""
        self._write(append_to, results)

    def resume(self, iteration: float) -> None:
        """Takes over an existing file, keeping its whole lines from before that `training_iteration`."""

        def is_kept(line: str) -> bool:
            try:
                return line[-1] == "\n" and _is_before(json.loads(line).get("training_iteration"), iteration)
            except ValueError:
                return False

        replace(self._path, (line.encode() for line in _lines_of(self._path) if is_kept(line)))

    def _write(self, write: Callable[[str, bytes], None], results: Sequence[Values | bytes]) -> None:
        """In pieces, because every line repeats the config, which may be large."""
        lines, size = [], 0
        for result in results:
            lines.append(line := result if isinstance(result, bytes) else self.encode(result))
            size += len(line)
            if size > _PIECE_BYTES:
                write(self._path, b"".join(lines))
                write, lines, size = append_to, [], 0
        write(self._path, b"".join(lines))

    def encode(self, result: Values) -> bytes:
        """msgspec is several times faster than `json`, and gets the values that both write alike."""
        is_float, others = _json_plan(tuple(map(type, result.values())))
        if not math.isfinite(sum(itertools.compress(result.values(), is_float))):
            return to_json(result).encode() + b"\n"
        row = dict(result)
        for key in itertools.compress(result, others):
            row[key] = self._encoded(row[key])
        try:
            if (line := _encode_quickly(row)).isascii():
                return line + b"\n"
        except (TypeError, ValueError):  # A key that is not text, or text that is not Unicode.
            pass
        return to_json(result).encode() + b"\n"

    def _encoded(self, value: Any) -> msgspec.Raw:
        """The last one is remembered, because every row ends with the same config."""
        if (last := self._last_encoded)[0] is not value:  # Read once: two threads encode.
            last = self._last_encoded = (value, msgspec.Raw(to_json(value)))
        return last[1]


@functools.lru_cache(maxsize=16)
def _json_plan(kinds: tuple[type, ...]) -> tuple[list[bool], list[bool]]:
    """Which values are floats, and which are no plain scalars."""
    return [kind is float for kind in kinds], [kind not in SCALARS for kind in kinds]


class CsvTable:
    """progress.csv. A key that first appears late gets a column, which is empty in the rows before."""

    def __init__(self, folder: str, delimiter: str) -> None:
        self._path, self._delimiter = f"{folder}/progress.csv", delimiter
        self._columns: tuple[str, ...] = ()  # As they stand in the header.
        self._blank_rows = 0  # Reports that came before there was any column.

    def reset(self, results: Sequence[Values | Cells]) -> None:
        self._columns, self._blank_rows = (), 0
        self.append(results)

    def append(self, results: Sequence[Values | Cells]) -> None:
        """Takes results, or what `encode` made of them."""
        width = len(self._columns)
        rows = list(map(self._cells, results))
        if len(self._columns) == width and width:
            append_to(self._path, b"".join(map(_encode_row, rows)))
            return
        if width:
            replace(self._path, self._whole(itertools.chain(itertools.islice(self._stored(), 1, None), rows)))
        elif self._columns:
            write_to(self._path, b"".join(self._whole([[]] * self._blank_rows + rows)))
        else:
            self._blank_rows += len(rows)
            if os.path.exists(self._path):  # No empty file is made, because pandas can't read one.
                write_to(self._path, b"")

    def resume(self, iteration: float) -> None:
        """Takes over an existing file, keeping its whole rows from before that `training_iteration`."""
        rows = self._stored()
        if header := next(rows, []):
            self._columns = tuple(dict.fromkeys(header))
            rows = (row for row in rows if len(row) == len(header))
            if "training_iteration" in header:
                column = header.index("training_iteration")
                rows = (row for row in rows if _is_before(row[column], iteration))
            replace(self._path, self._whole(rows))

    def encode(self, result: Values) -> Cells:
        plan = _csv_plan(shape_of(result))
        if plan.is_nested:
            shown = {key: it for key, it in result.items() if key != "config" or type(it) is not dict}
            result = flatten(shown, self._delimiter)
            plan = _csv_plan(shape_of(result))
        values = list(map(result.__getitem__, plan.keys))
        for place, write in plan.writers:
            values[place] = write(values[place])
        return plan.columns, list(map(str, values))

    def _cells(self, result: Values | Cells) -> list[str]:
        columns, cells = result if isinstance(result, tuple) else self.encode(result)
        self._columns = self._columns or columns
        if columns == self._columns:
            return cells
        self._columns = tuple(dict.fromkeys((*self._columns, *columns)))
        by_column = dict(zip(columns, cells, strict=True))
        return [by_column.get(column, "") for column in self._columns]

    def _stored(self) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        return (list(map(_quoted, row)) for row in csv.reader(_lines_of(self._path)))

    def _whole(self, rows: Iterable[list[str]]) -> Iterator[bytes]:
        yield _encode_row(self._columns)
        for row in rows:
            yield _encode_row(row + [""] * (len(self._columns) - len(row)))


class _CsvPlan(NamedTuple):
    columns: tuple[str, ...]
    keys: list[Any]  # Of each column.
    writers: list[tuple[int, Callable[[Any], str]]]  # For the columns that are no numbers.
    is_nested: bool


@functools.lru_cache(maxsize=16)
def _csv_plan(shape: Shape) -> _CsvPlan:
    kinds = {key: kind for key, kind in zip(*shape, strict=True) if key != "config" or kind is not dict}
    columns = {_cell(key): key for key in kinds}
    keys = list(columns.values())
    writers = [(at, _writer_of(key, kinds[key])) for at, key in enumerate(keys) if kinds[key] not in _NUMBERS]
    return _CsvPlan(tuple(columns), keys, writers, dict in kinds.values())


def _writer_of(key: Any, kind: type) -> Callable[[Any], str]:
    if kind is type(None):
        return lambda _: ""
    return _repeated_cell if kind is str and key in FILLED_IN_KEYS else _cell


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = str(value)
    if text.isidentifier() or isinstance(value, float):
        return text
    return _quoted("'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text)


_repeated_cell = functools.lru_cache(maxsize=256)(_cell)  # For an id, a host or a date.


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _encode_row(row: Sequence[str]) -> bytes:
    return (",".join(row) or '""').encode(errors="backslashreplace") + b"\n"


def _is_before(stored: Any, iteration: float) -> bool:
    try:
        return float(stored) < iteration
    except (TypeError, ValueError):
        return True


def _lines_of(path: str) -> Iterator[str]:
    if os.path.exists(path):
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            yield from file
