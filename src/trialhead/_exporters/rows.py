"""result.json and progress.csv: one line for each report."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from trialhead._exporters.files import append_to, replace, write_to
from trialhead._model.values import Array, Values, flatten

_PIECE_BYTES = 1 << 20
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def _json_stand_in(value: Any) -> Any:
    return value.items if isinstance(value, Array) else repr(value)


_encode_line = json.JSONEncoder(default=_json_stand_in, check_circular=False).encode
_encode_quickly = msgspec.json.Encoder().encode
_WRITTEN_ALIKE = frozenset((str, int, bool, type(None)))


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

    def reset(self, results: Sequence[Values]) -> None:
        self._write(write_to, results)

    def append(self, results: Sequence[Values]) -> None:
        self._write(append_to, results)

    def resume(self, iteration: float) -> None:
        """Takes over an existing file, keeping its whole lines from before that `training_iteration`."""

        def is_kept(line: str) -> bool:
            try:
                return line[-1] == "\n" and _is_before(json.loads(line).get("training_iteration"), iteration)
            except ValueError:
                return False

        replace(self._path, (line.encode() for line in _lines_of(self._path) if is_kept(line)))

    def _write(self, write: Callable[[str, bytes], None], results: Sequence[Values]) -> None:
        """In pieces, because every line repeats the config, which may be large."""
        lines, size = [], 0
        for line in map(self._line, results):
            lines.append(line)
            size += len(line)
            if size > _PIECE_BYTES:
                write(self._path, b"".join(lines))
                write, lines, size = append_to, [], 0
        write(self._path, b"".join(lines))

    def _line(self, result: Values) -> bytes:
        """msgspec is several times faster than `json`, and gets the values that both write alike."""
        try:
            line = _encode_quickly(
                {
                    key: value
                    if type(value) in _WRITTEN_ALIKE or (type(value) is float and value - value == 0)
                    else self._encoded(value)
                    for key, value in result.items()
                }
            )
            if line.isascii():
                return line + b"\n"
        except (TypeError, ValueError):  # A key that is not text, or text that is not Unicode.
            pass
        return to_json(result).encode() + b"\n"

    def _encoded(self, value: Any) -> msgspec.Raw:
        """The last one is remembered, because every row ends with the same config."""
        if self._last_encoded[0] is not value:
            self._last_encoded = (value, msgspec.Raw(to_json(value)))
        return self._last_encoded[1]


class CsvTable:
    """progress.csv. A key that first appears late gets a column, which is empty in the rows before."""

    def __init__(self, folder: str, delimiter: str) -> None:
        self._path, self._delimiter = f"{folder}/progress.csv", delimiter
        self._columns: dict[str, None] = {}  # As they stand in the header.
        self._blank_rows = 0  # Reports that came before there was any column.

    def reset(self, results: Sequence[Values]) -> None:
        self._columns, self._blank_rows = {}, 0
        self.append(results)

    def append(self, results: Sequence[Values]) -> None:
        width = len(self._columns)
        rows = [self._cells(result) for result in results]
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
            self._columns = dict.fromkeys(header)
            rows = (row for row in rows if len(row) == len(header))
            if "training_iteration" in header:
                column = header.index("training_iteration")
                rows = (row for row in rows if _is_before(row[column], iteration))
            replace(self._path, self._whole(rows))

    def _cells(self, result: Values) -> list[str]:
        cells = {}
        for key, value in result.items():
            kind = type(value)
            if kind is float or kind is int or kind is bool:
                cells[key] = repr(value)
            elif kind is str and len(value) < 100:
                cells[key] = _repeated_cell(value)
            elif kind is not dict:
                cells[key] = "" if value is None else _cell(value)
            elif key != "config":
                flat = flatten({key: value}, self._delimiter)
                cells.update((name, "" if leaf is None else _cell(leaf)) for name, leaf in flat.items())
        if list(cells) == list(self._columns):
            return list(cells.values())
        cells = {_repeated_cell(str(key)): cell for key, cell in cells.items()}
        self._columns.update(dict.fromkeys(cells))
        return [cells.get(column, "") for column in self._columns]

    def _stored(self) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        return (list(map(_quoted, row)) for row in csv.reader(_lines_of(self._path)))

    def _whole(self, rows: Iterable[list[str]]) -> Iterator[bytes]:
        yield _encode_row(list(self._columns))
        for row in rows:
            yield _encode_row(row + [""] * (len(self._columns) - len(row)))


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = str(value)
    if text.isidentifier() or isinstance(value, float):
        return text
    return _quoted("'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text)


_repeated_cell = functools.lru_cache(maxsize=256)(_cell)  # Most text is an id, a host or a date.


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _encode_row(row: list[str]) -> bytes:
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
