"""Reads a data set into checked rows, each of which knows where it came from."""

from __future__ import annotations

import codecs
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from trialhead._model.capture import short_repr
from trialhead._model.checks import near_match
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
        raise TypeError(f"{name} is {short_repr(source)}. Give a list of dicts, or a Parquet or JSONL path.")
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
        prompt = [{**message, "role": _role(message["role"])} for message in prompt]
    try:
        (prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt)).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise RowError(where, f"the prompt has half of a character, {half!r}. Mend or remove it.") from None
    return Row(where, {**row, "prompt": prompt})


def _role(typed: str) -> str:
    """Chat templates know "user", and may drop a message from "User" without a word."""
    plain = unicodedata.normalize("NFKC", typed).strip(" .:").lower()
    return plain if plain in ROLES else typed


def _in_file(path: str, name: str) -> Iterator[tuple[str, Any]]:
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"{name} is {path!r}, {'a folder' if os.path.isdir(path) else 'and there is no such file'}. "
            "Give a local Parquet or JSONL file, or the rows themselves: for a data set on a hub, pass what "
            "datasets.load_dataset(name, split=...) returns."
        )
    with open(path, "rb") as file:
        is_parquet = file.read(4) == b"PAR1"
        file.seek(0)
        return _in_parquet(path) if is_parquet else _in_json(_decoded(file.read(), path), path)


def _in_parquet(path: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file ({error}). Write or copy it again.") from None
    return ((f"{path}, row {index} (from 0)", row) for index, row in enumerate(rows))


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
