"""Finds out where a run comes from: its command line, its git commit and its packages' versions."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Collection, Iterable, Sequence

from trialhead._model.secrecy import secrecy_of
from trialhead._model.secrets import Secrets
from trialhead._model.version import VERSION

GIT_TIMEOUT_S = 2.0
# Recorded once the driver has them loaded, even if the project reaches them only through another library.
_FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow", "transformers", "xgboost", "lightgbm", "optuna", "ray")
_DISTRIBUTIONS = {"sklearn": "scikit_learn", "PIL": "pillow", "yaml": "pyyaml", "cv2": "opencv_python"}


def command_line(words: Sequence[str]) -> tuple[str, ...]:
    """A value is hidden as it would be in a config, with its flag as the key."""
    secrets, shown, flag = Secrets(), [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if flag and not word.startswith("--") and secrets.stand_in(word, "", secrecy_of(flag)):
            name, equals, value = "", "", word
        elif equals and " " not in name and "/" not in name:
            flag = name
        else:
            name, equals, value, flag = "", "", word, ""
        hidden = secrets.stand_in(value, "", secrecy_of(flag))
        shown.append(name + equals + (hidden.text if hidden else value))
        flag = word if word.startswith("-") and "=" not in word else ""
    return tuple(secrets.redact(word.encode(errors="replace").decode()) for word in shown)


def own_command() -> tuple[str, ...]:
    words = list(sys.orig_argv)
    flag = next((at for at, word in enumerate(words) if re.fullmatch("-[a-zA-Z]*c", word)), None)
    if flag and sys.argv[:1] == ["-c"]:
        words[flag + 1 : flag + 2] = ["..."]  # It is source, which a run doesn't store.
    return command_line(words)


class GitCall:
    """Runs from when it is made, while the driver does other things."""

    def __init__(self, top: str, *arguments: str) -> None:
        self.top = top
        self._process: subprocess.Popen[bytes] | None = None
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", top, *arguments]
        with contextlib.suppress(OSError):
            nowhere = subprocess.DEVNULL
            self._process = subprocess.Popen(command, stdin=nowhere, stdout=subprocess.PIPE, stderr=nowhere)
            weakref.finalize(self, _end, self._process)

    def output(self) -> str | None:
        """None if it failed, or took too long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process:
                output = self._process.communicate(timeout=GIT_TIMEOUT_S)[0]
                return None if self._process.returncode else os.fsdecode(output)
        return None


def _end(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


def start_git_status(folders: Iterable[str], started: GitCall | None = None) -> GitCall | None:
    """For the first folder that is in a repository. `started` is an earlier guess at that."""
    top = next(filter(None, map(_repository_of, folders)), None)
    if top is None:
        return None
    if started and started.top == top:
        return started
    return GitCall(top, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-z", "-unormal")


def git_state(
    folders: Iterable[str], used: Collection[str], started: GitCall | None = None
) -> tuple[str | None, bool | None]:
    """The commit of the first folder that is in a repository, and whether the tree differs from it."""
    if (call := start_git_status(folders, started)) is None:
        return None, None
    top, status = call.top, call.output()
    if status is None:
        return (GitCall(top, "rev-parse", "HEAD").output() or "").strip() or None, None
    lines = status.split("\0")
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), "(initial)")
    # Other untracked files are mostly data and results, such as this very run.
    untracked = tuple(os.path.join(top, line[2:]) for line in lines if line.startswith("? "))
    is_dirty = any(line[:2] in ("1 ", "2 ", "u ") for line in lines)
    is_dirty = is_dirty or any(file.startswith(untracked) for file in used)
    return (None, None) if commit == "(initial)" else (commit, is_dirty)


def _repository_of(folder: str) -> str | None:
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def package_versions(imported: Iterable[str]) -> dict[str, str]:
    """From the names of the metadata folders, since `importlib.metadata` would slow every start."""
    installed: dict[str, str] = {}
    for folder in (entry for entry in sys.path if entry.endswith("-packages")):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    installed.setdefault(name.lower(), version)
    versions = {"python": sys.version.split()[0], "trialhead": VERSION}
    names = {*imported, *(it for it in _FRAMEWORKS if it in sys.modules)}
    for name in sorted(names - sys.stdlib_module_names - {"cloudpickle"}):
        name_there = _DISTRIBUTIONS.get(name, name).lower()
        loaded = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        found = loaded if isinstance(loaded, str) and name != "ray" else installed.get(name_there)
        if found:
            versions.setdefault(name_there.replace("_", "-"), "".join(found))  # torch's is no plain str.
    return versions
