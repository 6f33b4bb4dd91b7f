"""Reads Ray's files, and keeps a list of those that can't be read."""

from __future__ import annotations

import json
import os
from functools import cached_property
from typing import Any

from trialhead._journal.objects import digest_of
from trialhead._model import events as ev
from trialhead._model.specs import RunSpec
from trialhead._model.values import Opaque, Values
from trialhead._storage import Storage

PICKLED = "CLOUDPICKLE_FALLBACK"


class Folder:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.name = storage, storage.path.rstrip("/").rpartition("/")[2]
        self.unreadable: list[str] = []

    @cached_property
    def top_files(self) -> dict[str, float]:
        """Their names, and when each was last written."""
        try:
            if (root := self.storage.local_root) is not None:  # A full listing would walk every checkpoint.
                return {entry.name: entry.stat().st_mtime for entry in os.scandir(root) if entry.is_file()}
            return {entry.path: entry.modified for entry in self.storage.list() if "/" not in entry.path}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def complain(self, path: str, problem: object) -> None:
        self.unreadable.append(f"{path} could not be read: {problem}.")

    def text(self, path: str) -> str | None:
        """None if it is not there, or can't be read."""
        try:
            return self.storage.read(path).decode("utf-8-sig", errors="replace")
        except FileNotFoundError:
            return None
        except OSError as error:
            self.complain(path, error)
            return None

    def document(self, path: str) -> Values:
        text = self.text(path)
        try:
            return {} if text is None else parse(text)
        except ValueError as error:
            self.complain(path, error)
            return {}

    def lines(self, path: str) -> list[Values]:
        """A last line that a kill has cut short is no damage."""
        rows, bad, lines = [], [], (self.text(path) or "").split("\n")
        for number, line in enumerate(lines, 1):
            try:
                rows += [parse(line)] if line.strip() else []
            except ValueError:
                bad += [number] * (number < len(lines))
        if bad:
            self.complain(
                path, f"line {bad[0]} is not JSON" + f", nor are {len(bad) - 1:,} more" * (len(bad) > 1)
            )
        return rows

    def opening(
        self, t: float, kind: ev.RunKind, spec: RunSpec, resume: str, search: Values
    ) -> list[ev.Event]:
        started = ev.DriverStarted(
            t, "", 0, "", "", "ray", (), spec, "", "", "", resume, search=search, is_rays=True
        )
        return [ev.RunCreated(t, kind, self.name, "", 0), started]


def parse(text: str) -> Values:
    try:
        found = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found


def field(record: Values, key: str, kind: Any, default: Any) -> Any:
    """The value, if it has the type that Ray gives it."""
    found = record.get(key)
    is_finite = not isinstance(found, float) or found - found == 0
    return found if isinstance(found, kind) and is_finite else default


def without_pickles(tree: Any) -> Any:
    if isinstance(tree, dict):
        if tree.get("_type") == PICKLED:
            return Opaque("<pickled object>", digest=digest_of(ascii(tree.get("value")).encode()))
        return {key: without_pickles(item) for key, item in tree.items()}
    return list(map(without_pickles, tree)) if isinstance(tree, list) else tree
