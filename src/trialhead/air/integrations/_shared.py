"""What the trackers' integrations have in common."""

from __future__ import annotations

import importlib.util
import mmap
import os
from typing import TYPE_CHECKING, Any

from trialhead._model.errors import MissingExtraError
from trialhead._model.secrets import Secrets
from trialhead._worker import session

if TYPE_CHECKING:
    from trialhead._worker.messages import Launch
    from trialhead.tune.experiment.trial import Trial


def check_installed(package: str, feature: str) -> None:
    """Without importing it, which takes seconds."""
    if importlib.util.find_spec(package) is None:
        raise MissingExtraError(feature, package)


def current_launch() -> Launch | None:
    """The attempt that this process runs, if it is a trial or a training worker."""
    active = session.current()
    return active.launch if active else None


def is_restart(trial: Trial) -> bool:
    """Whether it had an attempt before the one that runs now, if one does."""
    return len(trial._job.attempts) > (trial._job.live is not None)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def go_on_without(tracker: str, error: Exception, secrets: Secrets) -> Inert:
    """A tracker that fails to start must not fail the training. Outside of one, its error is raised."""
    if (active := session.current()) is None or getattr(active.program, "runs_in_caller", False):
        raise error
    message = f"{tracker} failed to start a run, so training goes on without it: {describe(error)}"
    active.note("warning", "tracker-error", secrets.redact(message), tracker=tracker)
    return Inert()


def holds_secret(path: str, secrets: Secrets) -> bool:
    if not secrets.texts or not os.path.getsize(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(text.encode(errors="replace")) >= 0 for text in secrets.texts)


def copy_without_secrets(path: str, target: str, secrets: Secrets) -> bool:
    """False, and no copy, unless the file is text: any other would be spoilt by the change."""
    try:
        with open(path, encoding="utf-8", newline="") as file:
            text = file.read()
    except UnicodeDecodeError:
        return False
    if "\0" in text:
        return False
    with open(target, "w", encoding="utf-8", newline="") as file:
        file.write(secrets.redact(text))
    return True


class Inert:
    """Stands in for a tracker where nothing is logged. It takes any call, and does nothing."""

    def __getattr__(self, name: str) -> Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Inert:
        return self

    def __getitem__(self, key: Any) -> Inert:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *error: object) -> None:
        pass
