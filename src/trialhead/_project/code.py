"""The user's code as a run knows it: its payload, its name and its version."""

from __future__ import annotations

import hashlib
import inspect
import os
import sys
import types
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from trialhead._core.state import Driver
from trialhead._engines.launchers.fork.template import recipe_for
from trialhead._model.capture import short_repr
from trialhead._model.provenance import Provenance
from trialhead._project.provenance import GitCall, git_state, own_command, package_versions, start_git_status
from trialhead._project.script_parts import bytecode_of, parts_used, script_file
from trialhead._project.snapshot import Imports, Snapshot
from trialhead._setup import init
from trialhead._worker import frozen, payload, session
from trialhead._worker.payload import Payload


def pack(program: Any, what: str, parts: dict[str, Any]) -> Payload:
    """`parts` are the user's own objects inside `program`, by the names that the user knows them by."""
    try:
        return payload.dump(program)
    except Exception as error:
        raise unpicklable(what, parts, error) from error


def unpicklable(what: str, parts: dict[str, Any], error: Exception) -> TypeError:
    from trialhead._project.unpicklable import find_unpicklable

    trail, value = find_unpicklable(iter(parts.items()), set()) or ([], None)
    cause = f"{' -> '.join(trail)} is {short_repr(value)}" if trail else "something in it can't be pickled"
    return TypeError(
        f"{what} can't be sent to a worker: {cause} ({error}). Create that object inside the function, "
        "and pass in only what is needed to create it."
    )


def name_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    name = getattr(code, "__name__", type(code).__name__)
    return "lambda" if name == "<lambda>" else str(name)


class Code:
    """The project's code for one `fit()`, frozen when this is made. A run inside a trial has the trial's."""

    def __init__(self) -> None:
        self._git_status: GitCall | None = None
        if session.current() and frozen.VARIABLE in os.environ:
            self._snapshot = Snapshot.loads(frozen.read(os.environ[frozen.VARIABLE]))
        else:
            likely = [*map(os.path.dirname, _users_script()), os.getcwd()]
            self._git_status = start_git_status(filter(frozen.is_project, likely))
            self._snapshot = Snapshot.take(recipe_for(init.current_settings()).path)
        self.version, self.provenance = "", Provenance()
        self.warning: str | None = None
        self._projects: list[str] = []
        self._imports = Imports(self._snapshot)
        self._command_files: dict[str, bytes] = {}

    def take_command(
        self, files: Sequence[str], modules: Sequence[str], code: str, others: dict[str, bytes]
    ) -> tuple[list[bytes], list[bytes], set[str]]:
        """For a command, which starts Python with these scripts, modules or code. `others` join its version.

        Returns the texts that it starts from, those that they import, and the libraries that they import.
        """
        homes = [*map(os.path.dirname, files), *([os.getcwd()] if modules or not files else [])]
        if not session.current():
            self._snapshot = Snapshot.take([*homes, *self._snapshot.roots])
        snapshot = self._snapshot
        imports = self._imports = Imports(snapshot)
        for module in modules:
            imports.add_module(f"{module}.__main__")
        tails = tuple(f"/{it.replace('.', '/')}{end}" for it in modules for end in (".py", "/__main__.py"))
        entries = {file: snapshot.text_of(file) or b"" for file in files}
        for text in (*entries.values(), os.fsencode(code)):
            imports.add_text(text, "")
        imported = {file: snapshot.text_of(file) or b"" for file in sorted(imports.files - entries.keys())}
        entries |= {file: imported.pop(file) for file in list(imported) if file.endswith(tails)}
        self._command_files = entries | others
        return [*entries.values(), os.fsencode(code)], list(imported.values()), imports.libraries

    def take_configs(self, texts: dict[str, bytes]) -> None:
        """A command's config files, by path. They join its version."""
        self._command_files |= texts

    def attach(self, packed: Payload, function: Any, other: Any = None) -> None:
        """Gives `packed` the snapshot, and finds what it uses. `other` reaches workers by another way."""
        snapshot, also = self._snapshot, payload.uses_of(other)
        imports = self._imports
        for module in packed.uses.by_name | also.by_name:
            imports.add_module(module)
        files = {file: hashlib.sha256(text).hexdigest()[:8] for file, text in self._command_files.items()}
        for file, parts in parts_used(packed.uses.by_value, packed.uses.in_script | also.in_script).items():
            text = "\n".join(parts)
            imports.add_text(text.encode(errors="replace"), _package_of(file) if "from ." in text else "")
            files[file] = _digest(text)
        script = _users_script()
        used = {*imports.files, *files, *script}
        if imports.by_path:
            self._projects = snapshot.add_projects(map(os.path.dirname, sorted(used - {"__main__"})))
        unsure = set(snapshot.files()) - used if imports.by_computed_name else set()
        for file in imports.files | unsure:
            files[file] = hashlib.sha256(snapshot.text_of(file) or b"").hexdigest()[:8]
        if snapshot.origin is None:
            places = [*map(os.path.dirname, (*script, *sorted(used - {"__main__"}))), os.getcwd()]
            state = git_state(filter(frozen.is_project, places), used, self._git_status)
            snapshot.origin, self._git_status = (own_command(), *state), None
        self._function = function
        self.version = _digest(name_of(function), *sorted(files.values())) if files else version_of(function)
        named = {self._name(file): digest for file, digest in sorted(files.items())}
        command, commit, is_dirty = snapshot.origin
        versions = package_versions(imports.libraries | {it.partition(".")[0] for it in packed.modules})
        self.provenance = Provenance(command, commit, is_dirty, versions, named)
        packed.sources = snapshot.dumps()
        if snapshot.limit and imports.by_computed_name:
            self.warning = (
                f"The search for the project's code in {', '.join(snapshot.roots)} ended at its limit of "
                f"{snapshot.limit}. Modules that an import statement names are frozen all the same, but this "
                "code also imports by a computed name, and may see edits to such a module. Name it in an "
                "import statement, or keep the project in a folder of its own."
            )

    def provenance_after(self, drivers: Sequence[Driver]) -> Provenance:
        """A driver that recorded none knew only its function's version, so this one must record that too."""
        if all(driver.started.provenance for driver in drivers):
            return self.provenance
        return replace(self.provenance, function=version_of(self._function))

    def _name(self, file: str) -> str:
        """The same wherever the project is checked out."""
        homes = [*self._snapshot.roots, *self._projects, *map(os.path.dirname, self._snapshot.tops.values())]
        inside = [home for home in homes if file.startswith(home + os.sep)]
        name = os.path.relpath(file, max(inside, key=len)) if inside else file
        return name.encode(errors="replace").decode()


def _users_script() -> list[str]:
    main = script_file()
    is_theirs = main and os.path.dirname(main) != os.path.dirname(sys.executable)  # And not pytest, say.
    return [os.path.realpath(main)] if main and is_theirs else []


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:8]


def _package_of(file: str) -> str:
    for module in list(sys.modules.values()):
        members = getattr(module, "__dict__", {})
        path = str(members.get("__file__"))
        if path.endswith(os.path.basename(file)) and os.path.realpath(path) == file:
            return members.get("__package__") or ""
    return ""


def version_of(code: Any) -> str:
    """A hash of its source, so that it is the same under another Python. Of its bytecode if that is lost."""
    while isinstance(code, partial):
        code = code.func
    if isinstance(code, (types.FunctionType, types.MethodType)):
        functions = [code]
    else:
        kinds = code.__mro__ if isinstance(code, type) else type(code).__mro__
        theirs = (kind for kind in kinds if not kind.__module__.startswith("trialhead."))
        functions = [f for kind in theirs for f in vars(kind).values() if isinstance(f, types.FunctionType)]
    digest = hashlib.sha256()
    for function in functions:
        try:
            digest.update("".join(line.strip() for line in inspect.getsourcelines(function)[0]).encode())
        except Exception:
            digest.update(bytecode_of(function.__code__).encode())
    return digest.hexdigest()[:8]
