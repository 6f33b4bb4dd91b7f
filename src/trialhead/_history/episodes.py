"""The episodes that an RL run has saved: a Parquet file for each step, and for each evaluation."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from trialhead._storage import Storage, map_in_threads

if TYPE_CHECKING:
    import pyarrow

    from trialhead._history.history import History

Split = Literal["train", "eval"]

FOLDER = "episodes"
_NAME = re.compile(rf"{FOLDER}/(train|eval)-(\d+)\.parquet")
# Any other column is a metric.
_COLUMNS = {
    "step": "int64",
    "split": "string",
    "group": "int64",
    "sample": "int64",
    "row": "string",
    "prompt": "string",
    "completion": "string",
    "reward": "double",
    "turns": "int64",
    "tokens": "int64",
    "truncated": "bool",
    "failure": "string",
    "extra": "string",
}


class EpisodeFile(NamedTuple):
    split: str
    step: int
    path: str
    size: int


def path_of(split: Split, step: int) -> str:
    return f"{FOLDER}/{split}-{step:06}.parquet"


def stored_files(storage: Storage) -> list[EpisodeFile]:
    """In the order of their making: a step, and then its evaluation."""
    matches = ((_NAME.fullmatch(entry.path), entry) for entry in storage.list(FOLDER))
    files = (
        EpisodeFile(match[1], int(match[2]), entry.path, entry.size) for match, entry in matches if match
    )
    return sorted(files, key=lambda file: (file.step, file.split == "eval"))


def stored_steps(run: History) -> list[tuple[str, int]]:
    return [(file.split, file.step) for file in stored_files(run.storage)]


def read_episodes(
    run: History, steps: Collection[int] | None = None, split: str | None = None
) -> pyarrow.Table:
    import pyarrow
    import pyarrow.parquet

    def read(file: EpisodeFile) -> pyarrow.Table:
        with contextlib.suppress(FileNotFoundError):  # A live run may have made room since the listing.
            return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(run.storage.read(file.path))).read()
        return _schema().empty_table()

    files = [
        file
        for file in stored_files(run.storage)
        if split in (None, file.split) and (steps is None or file.step in steps)
    ]
    tables = map_in_threads(read, files, run.storage.transfers)
    return pyarrow.concat_tables([_schema().empty_table(), *tables], promote_options="default")


def to_parquet(records: Sequence[Mapping[str, Any]]) -> bytes:
    """By way of JSON, since Arrow imports pandas to convert Python's values. NaN becomes null."""
    import pyarrow.json
    import pyarrow.parquet

    lines = msgspec.json.Encoder().encode_lines(records)
    schema = _schema(sorted({name for record in records for name in record}))
    options = pyarrow.json.ReadOptions(False, len(lines)), pyarrow.json.ParseOptions(schema)
    table, sink = pyarrow.json.read_json(pyarrow.BufferReader(lines), *options), pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def _schema(names: Sequence[str] = ()) -> pyarrow.Schema:
    import pyarrow

    columns = _COLUMNS | {name: "double" for name in names if name not in _COLUMNS}
    return pyarrow.schema([(name, pyarrow.type_for_alias(kind)) for name, kind in columns.items()])
