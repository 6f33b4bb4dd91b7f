"""Reads a data set into checked rows, each of which knows where it came from."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from trialhead._model.capture import short_repr
from trialhead._model.checks import near_match
from trialhead._model.units import count_of
from trialhead.rl.errors import RowError

Messages = list[dict[str, Any]]
ROLES = ("system", "user", "assistant", "tool")

_MARKS = (  # UTF-32's starts with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BETWEEN_ROWS = re.compile("[ \t\r\n\ufeff]*")  # Files that were joined keep their byte order marks.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
}
_CSV_HEADER = re.compile(r'(?im)^(?:.*[,;\t|])? *"?prompt"? *(?:[,;\t|]|$)')
_CSV_HEADER_WITHIN = 4096
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")


class Row(NamedTuple):
    where: str
    columns: dict[str, Any]

    @property
    def prompt(self) -> str | Messages:
        prompt: str | Messages = self.columns["prompt"]
        return prompt


def read_rows(source: Any, name: str) -> list[Row]:
    if hasattr(source, "to_pylist"):
        source = source.to_pylist()
    elif hasattr(source, "iloc"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")  # As Parquet's gaps.
    if isinstance(source, (str, os.PathLike)):
        found = _in_file(os.path.expanduser(source), name)
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise TypeError(f"{name} is {short_repr(source)}. Give a list of dicts, or the path of a file.")
    else:
        found = ((f"{name}[{index}]", row) for index, row in enumerate(source))
    rows = [_checked(where, row) for where, row in found]
    if not rows:
        raise ValueError(f"{name} has no rows. Give at least one, with a 'prompt'.")
    return rows


def messages_problem(messages: Any) -> str | None:
    if not isinstance(messages, (list, tuple)):
        return f"is {short_repr(messages)}"
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            return f"has the message {short_repr(message)}"
    return None


def missing_column(column: Any, columns: Iterable[Any]) -> str:
    names = [str(name) for name in columns]
    lowered = {name.lower(): name for name in names}
    guess = near_match(str(column).lower(), lowered)
    advice = f"Did you mean {lowered[guess]!r}?" if guess else "Add it."
    return f"there is no column {column!r}, only {short_repr(names)}. {advice}"


def _checked(where: str, row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise RowError(where, f"the row is {short_repr(row)}. Give a dict with a 'prompt'.")
    if "prompt" not in row:
        raise RowError(where, missing_column("prompt", row))
    prompt = row["prompt"].tolist() if hasattr(row["prompt"], "tolist") else row["prompt"]
    problem = None if isinstance(prompt, str) else messages_problem(prompt)
    if problem or not prompt:
        raise RowError(
            where,
            f"the prompt {problem or 'is empty'}. Give text, or a list of messages such as "
            "{'role': 'user', 'content': 'Hello'}.",
        )
    if not isinstance(prompt, str):
        prompt = [_message(message) for message in prompt]
    try:
        (prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt)).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise RowError(where, f"the prompt has half of a character, {half!r}. Mend or remove it.") from None
    return Row(where, {**row, "prompt": prompt})


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every message the keys of all others, as None, and templates only ask if a key is there."""
    return {key: value for key, value in given.items() if value is not None} | {"role": _role(given["role"])}


def _role(typed: str) -> str:
    """Chat templates know "user", and may drop a message from "User" without a word."""
    plain = unicodedata.normalize("NFKC", typed).strip(" .:").lower()
    return plain if plain in ROLES else typed


def _in_file(path: str, name: str) -> Iterator[tuple[str, Any]]:
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"{name} is {path!r}, {'a folder' if os.path.isdir(path) else 'and there is no such file'}. "
            "Give a local Parquet, Arrow, JSONL or CSV file, or the rows themselves: for a data set on a hub "
            "or in a folder, pass what datasets.load_dataset(name, split=...) returns."
        )
    with open(path, "rb") as file:
        data = file.read()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Write or copy it again.") from None
    if kind := next((kind for start, kind in _OTHER_FORMATS.items() if data.startswith(start)), None):
        raise ValueError(f"{path} is {kind}.")
    if data.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return _in_table(data, path)
    is_csv = path.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    return (_in_csv if is_csv else _in_json)(_decoded(data, path), path)


def _in_table(data: bytes, path: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    kind, source = "Parquet" if data.startswith(b"PAR1") else "Arrow", pyarrow.BufferReader(data)
    # Feather writes Arrow's file format, and Hugging Face's `datasets` its stream format.
    open_arrow = pyarrow.ipc.open_file if data.startswith(b"ARROW1") else pyarrow.ipc.open_stream
    try:
        table = (
            pyarrow.parquet.ParquetFile(source).read() if kind == "Parquet" else open_arrow(source).read_all()
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged {kind} file ({error}). Write or copy it again.") from None
    return ((f"{path}, row {index} (from 0)", row) for index, row in enumerate(table.to_pylist()))


def _in_csv(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Every value stays text, since only its user knows whether "007" is 7."""
    header = _CSV_HEADER.search(text, 0, _CSV_HEADER_WITHIN)  # A title may stand above it.
    start = header.start() if header else 0
    names_line = text[start:].partition("\n")[0]
    delimiter = max(",;\t|", key=names_line.count)
    if not any(map(names_line.count, ",;\t|")) and ".tsv" in path.lower():
        delimiter = "\t"
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    is_spaced = f"{delimiter} " in names_line
    reader = csv.reader(
        io.StringIO(text[start:]), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    names: list[str] = []
    above = text.count("\n", 0, start)
    while True:
        where = f"{path}, line {above + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            problem = (
                f'the quotes are not valid CSV ({error}). Close each, and write one within a value as "".'
            )
            raise RowError(where, problem) from None
        bare = [cell.strip().lstrip("\ufeff") for cell in cells]
        if any(bare) and not names:
            names = bare
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise RowError(where, f"two columns are named {twice[0]!r}. Rename one.")
        elif any(bare) and bare != names:  # Files that were joined repeat their header.
            yield where, _csv_row(where, names, cells, delimiter)


def _csv_row(where: str, names: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    named = max(index + 1 for index, name in enumerate(names) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise RowError(
            where,
            f"the row has {count_of(len(cells), 'value')}, and the header names {named}. Give one for each "
            f"column, and put quotes around any that holds {delimiter!r}.",
        )
    row: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if _LOOKS_LIKE_MESSAGES.match(row.get("prompt", "")):
        try:
            row["prompt"] = json.loads(row["prompt"])
        except ValueError:
            problem = "the prompt looks like messages, but is not JSON. Save the data as JSONL or Parquet."
            raise RowError(where, problem) from None
    return row


def _decoded(data: bytes, path: str) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"the byte {error.object[error.start]:#x} is not valid here. Save the file as UTF-8."
        raise RowError(f"{path}, line {line}", problem) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")  # Within a JSON string, these are escaped.


def _in_json(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, each on one line or several; or one array of them."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (start := _skip_space(text, end)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        is_first = end == 0
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            shown = short_repr(text[start : start + 200].partition("\n")[0])
            problem = (
                f"{shown} is not JSON ({error.msg.removesuffix(' at')} at {at}). Write one object a line."
            )
            raise RowError(f"{path}, line {line}", problem) from None
        if is_first and isinstance(row, list) and _skip_space(text, end) == len(text):
            yield from ((f"{path}, row {index} (from 0)", each) for index, each in enumerate(row))
        else:
            yield f"{path}, line {line}", row


def _skip_space(text: str, position: int) -> int:
    space = _BETWEEN_ROWS.match(text, position)
    return space.end() if space else position
