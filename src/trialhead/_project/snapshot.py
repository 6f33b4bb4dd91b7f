"""The project's Python files as they are when `fit()` begins, in memory. `_worker/frozen.py` imports them."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import marshal
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trialhead._model import layout
from trialhead._worker.frozen import is_project, read

# These bound the search for files that no import statement names. Those that one names are always read.
MAX_FOLDERS, MAX_FILES, MAX_BYTES, MAX_SECONDS = 1000, 3000, 32 << 20, 2.0
_MAX_ENTRIES = 10_000  # Of one folder.
_DATA_ENTRIES = 200  # A folder that begins with so many entries and no Python file holds data.
_SKIPPED = frozenset(("__pycache__", "node_modules", "site-packages", "dist-packages"))
_NOT_SOURCE = frozenset(("pyvenv.cfg", "conda-meta", layout.INTERNAL))  # In an environment, or in a run.
_STANDARD = sys.stdlib_module_names | {"__main__"}
_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+([\w.\x80-\xff]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|[^\n#;]+)",
    re.MULTILINE,
)
_NAME = re.compile(rb"#[^\n]*|\bas\s+\w+|([\w.\x80-\xff]+|\*)")
_BY_FIXED_NAME = re.compile(rb"""(?:import_module|__import__)\(\s*["'](\w[\w.]*)["']\s*\)""")
_BY_COMPUTED_NAME = re.compile(
    rb"\b(?:import_module|__import__|spec_from_file_location|run_module|run_path|resolve_name|instantiate)\("
    rb"|\bpydoc\b|^[ \t]+sys\.path\.",
    re.MULTILINE,
)
_BY_PATH = re.compile(
    rb"\bsys\.path(?:\.(?:insert|append|extend)|\s*\+?=|\[)|\b(?:spec_from_file_location|run_path)\("
)
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")


class Snapshot:
    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = list(roots)
        self.folders: dict[str, dict[str, bytes]] = {}
        self.tops: dict[str, str] = {}
        self.limit: str | None = None  # The one that ended the search.
        self.origin: Any = None  # What a run inside a trial can't find out for itself.
        self._is_sealed = False

    @classmethod
    def take(cls, path: Iterable[str]) -> Snapshot:
        real = dict.fromkeys(os.path.realpath(entry) for entry in path if is_project(entry))
        snapshot = cls([root for root in real if is_project(root) and os.path.isdir(root)])
        mapped = [it for it in _editable_folders() if is_project(it)]
        snapshot._search([*snapshot.roots, *mapped])
        places = [*snapshot.folders, *(file for root in snapshot.roots for file in snapshot.files(root))]
        for root in snapshot.roots:
            for place in places:
                folder, name = os.path.split(place)
                if folder == root and (name.endswith(".py") or "__init__.py" in snapshot.folders[place]):
                    snapshot.tops.setdefault(name.removesuffix(".py"), place)
        return snapshot

    @classmethod
    def loads(cls, data: bytes) -> Snapshot:
        snapshot = cls(())
        snapshot.folders, snapshot.tops, snapshot.roots, snapshot.origin = marshal.loads(data)
        snapshot._is_sealed = True
        return snapshot

    def add_projects(self, folders: Iterable[str]) -> list[str]:
        """For code that imports from beside `sys.path`: searches the whole projects that hold the folders."""
        tops = [top for top in dict.fromkeys(map(_project_of, folders)) if top and top not in self.roots]
        if not self._is_sealed:
            self._search(tops)
        return tops

    def dumps(self) -> bytes:
        return marshal.dumps((self.folders, self.tops, self.roots, self.origin))

    def files(self, folder: str | None = None) -> Iterator[str]:
        for each in self.folders if folder is None else [folder]:
            yield from (os.path.join(each, name) for name in self.folders.get(each, ()))

    def text_of(self, file: str) -> bytes | None:
        """Adds the file, if the search left it out."""
        folder, name = os.path.split(file)
        if name not in self.folders.get(folder, ()) and not self._is_sealed and os.path.isfile(file):
            with contextlib.suppress(OSError):
                self._add(file)
        return self.folders.get(folder, {}).get(name)

    def _add(self, file: str) -> None:
        folder, name = os.path.split(file)
        text, above = read(file), folder
        while above not in self.folders:  # Those up to a root may be namespace packages.
            self.folders[above] = {}
            if any(above.startswith(root + os.sep) for root in self.roots):
                above = os.path.dirname(above)
        self.folders[folder][name] = text

    def _search(self, roots: Sequence[str]) -> None:
        """Nearest first, so that a limit leaves out what is least likely to be imported."""
        queue, seen = deque(roots), set(roots)
        files = size = 0
        deadline = time.monotonic() + MAX_SECONDS
        while queue:
            folder = queue.popleft()
            for entry in self._entries(folder, is_root=folder in roots):
                if time.monotonic() > deadline:
                    self.limit = f"{MAX_SECONDS:g} s"
                    return
                with contextlib.suppress(OSError):
                    if entry.name.endswith(".py"):
                        files, size = files + 1, size + entry.stat().st_size
                        if files > MAX_FILES or size > MAX_BYTES:
                            self.limit = f"{MAX_FILES:,} files or {MAX_BYTES >> 20} MiB"
                            return
                        if entry.is_file() and entry.name not in self.folders.get(folder, ()):
                            self._add(entry.path)
                    elif entry.is_dir() and entry.name not in _SKIPPED:
                        if len(seen) >= MAX_FOLDERS:
                            self.limit = f"{MAX_FOLDERS:,} folders"
                            continue
                        real = os.path.realpath(entry) if entry.is_symlink() else entry.path
                        if real not in seen and is_project(real):
                            seen.add(real)
                            queue.append(real)

    def _entries(self, folder: str, is_root: bool) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, _DATA_ENTRIES))
                is_data = len(entries) == _DATA_ENTRIES and not any(it.name.endswith(".py") for it in entries)
                if is_data and not is_root and not os.path.exists(os.path.join(folder, "__init__.py")):
                    return []
                entries += itertools.islice(listing, _MAX_ENTRIES - len(entries))
        except OSError:
            return []
        if not is_root and any(it.name in _NOT_SOURCE for it in entries):
            return []
        if len(entries) == _MAX_ENTRIES:
            self.limit = f"{_MAX_ENTRIES:,} entries of {folder}"
        return sorted((it for it in entries if it.name[0] != "."), key=lambda it: it.name)


class Imports:
    """The project's files that some code can reach by import statements, wherever in it they stand."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.files: set[str] = set()
        self.libraries: set[str] = set()
        self.by_computed_name = False  # Then any file may be used.
        self.by_path = False  # Then also one that is under no folder of `sys.path` yet.
        self._snapshot = snapshot
        self._places: dict[str, list[str]] = {}  # By module: its paths, without a suffix.
        self._unread: deque[tuple[bytes, str]] = deque()

    def add_module(self, name: str) -> None:
        self._find(name)
        self._follow()

    def add_text(self, text: bytes, package: str) -> None:
        self._unread.append((text, package))
        self._follow()

    def _follow(self) -> None:
        while self._unread:
            text, package = self._unread.popleft()
            text = _BY_FIXED_NAME.sub(rb";import \1;", text)
            self.by_computed_name = self.by_computed_name or _BY_COMPUTED_NAME.search(text) is not None
            self.by_path = self.by_path or _BY_PATH.search(text) is not None
            for origin, names in _IMPORT.findall(re.sub(rb"\\\r?\n", b" ", text)):
                prefix = ""
                if origin:
                    try:
                        prefix = importlib.util.resolve_name(origin.decode(errors="replace"), package) + "."
                    except ImportError:
                        continue
                for name in filter(None, _NAME.findall(names)):
                    self._find(prefix + name.decode(errors="replace"))

    def _find(self, name: str) -> list[str]:
        if name not in self._places:
            self._places[name] = []
            parent, _, tail = name.rpartition(".")
            if tail == "*":  # `__all__` may name any of a package's modules.
                for file in [it for place in self._find(parent) for it in self._snapshot.files(place)]:
                    self._find(f"{parent}.{os.path.basename(file)[:-3]}")
            elif tail:
                folders = self._find(parent) if parent else self._snapshot.roots
                self._take(name, [os.path.join(folder, tail) for folder in folders])
            if not parent and tail.isidentifier() and name not in _STANDARD:
                self._ask_python(name)
        return self._places[name]

    def _take(self, name: str, stems: Iterable[str]) -> bool:
        """As Python does: the first package or module, or else every folder, as a namespace package."""
        for stem in stems:
            is_folder = stem in self._snapshot.folders or os.path.isdir(stem)
            folder = os.path.realpath(stem) if is_folder else stem
            for file, package in ((f"{folder}/__init__.py", name), (f"{stem}.py", name.rpartition(".")[0])):
                if is_project(file) and (text := self._snapshot.text_of(file)) is not None:
                    self._places[name] = [folder] if package == name else []
                    if "." not in name:
                        self._snapshot.tops.setdefault(name, folder if package == name else file)
                    if file not in self.files:
                        self.files.add(file)
                        self._unread.append((text, package))
                    return True
            if is_folder and is_project(folder):
                self._places[name].append(folder)
        return False

    def _ask_python(self, name: str) -> None:
        """For what no folder of the path has: an editable install's own finder may know it."""
        if name in self._snapshot.tops:
            self._take(name, [self._snapshot.tops[name].removesuffix(".py")])
            return
        with contextlib.suppress(Exception):  # Any library may have added a finder.
            spec = importlib.util.find_spec(name)
            assert spec
            places = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
            # Some installers fill site-packages with links, so a path counts before and after them.
            if ours := list(filter(is_project, map(os.path.realpath, filter(is_project, places)))):
                self._take(name, ours)
            if not ours or name in self._snapshot.tops:
                self.libraries.add(name)


def _project_of(folder: str) -> str | None:
    while is_project(folder) and folder != os.path.dirname(folder):
        if any(os.path.exists(os.path.join(folder, mark)) for mark in _PROJECT_MARKS):
            return folder
        folder = os.path.dirname(folder)
    return None


def _editable_folders() -> Iterator[str]:
    """setuptools puts these on no path, but maps names to them."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):
            yield from map(os.path.realpath, getattr(module, "MAPPING", {}).values())
