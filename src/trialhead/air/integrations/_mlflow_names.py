"""Names that MLflow takes. It refuses a whole batch over one such as "acc@5" or "f1//m/09x0r"."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection

MAX_CHARS = 250


class Names:
    """Gives each key a name of its own, and the same one every time."""

    def __init__(self, are_files: bool, given: dict[str, str] | None = None) -> None:
        self._are_files = are_files  # Then "loss" and "loss/train" can't both exist.
        self.given = dict(given or {})
        self._taken = set(self.given.values())

    def of(self, keys: Collection[str]) -> list[str]:
        new = [key for key in keys if key not in self.given]
        for key in sorted(new, key=lambda key: (_valid(key) != key, key)):  # Valid ones keep their names.
            name = _valid(key)
            while self._clashes(name):
                digest = hashlib.sha256(ascii((key, name)).encode()).hexdigest()[:6]
                name = _valid(name.replace("/", "_") if self._are_files else name, MAX_CHARS - 7)
                name += f"_{digest}"
            self.given[key] = name
            self._taken.add(name)
        return [self.given[key] for key in keys]

    def _clashes(self, name: str) -> bool:
        nested = (it.startswith(f"{name}/") or name.startswith(f"{it}/") for it in self._taken)
        return name in self._taken or (self._are_files and any(nested))


def _valid(key: str, most: int = MAX_CHARS) -> str:
    """MLflow wants a relative path in normal form."""
    parts = filter(None, re.sub(r"[^/\w.\- ]", "_", key)[:most].split("/"))
    name = "/".join("_" * len(part) if part in (".", "..") else part for part in parts)
    return re.sub(r"^\.\.", "__", name) or "_"
