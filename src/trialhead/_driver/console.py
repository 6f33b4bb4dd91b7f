"""Where workers' output goes, and a debugger's way to the user."""

from __future__ import annotations

import contextlib

from trialhead._core.state import Job
from trialhead._driver.run import Run
from trialhead._engines.protocol import Stream
from trialhead._exporters import Exporter
from trialhead._model import events as ev
from trialhead._model.messages import Prompt
from trialhead._present.progress import Progress


class Console:
    def __init__(self, run: Run, views: Exporter, progress: Progress, echo: bool) -> None:
        self._run, self._views, self._progress, self._echo = run, views, progress, echo
        self._suspended = contextlib.ExitStack()
        self._debugged: str | None = None
        self._held: dict[tuple[str, int, Stream], bytes] = {}  # Output that may be the start of a secret.
        run.readers.append(self._observe)

    def output(self, job: Job, rank: int, stream: Stream, data: bytes) -> None:
        if secrets := self._run.objects.secrets:
            key = (job.id, rank, stream)
            data, self._held[key] = secrets.split_off_partial(self._held.get(key, b"") + data)
        if data:
            self._pass_on(job, rank, stream, data)

    def _observe(self, event: ev.Event) -> None:
        if self._held and isinstance(event, ev.AttemptEnded):
            for key in [key for key in self._held if key[0] == event.job]:
                if data := self._held.pop(key):
                    self._pass_on(self._run.state.jobs[event.job], key[1], key[2], data)

    def _pass_on(self, job: Job, rank: int, stream: Stream, data: bytes) -> None:
        self._views.output(job, rank, stream, data)
        if self._echo:
            self._progress.output(job, rank, stream, data)

    def converse(self, job: Job, message: Prompt) -> str | None:
        """Holds up the whole run while the user thinks, so that nothing prints over the prompt."""
        if self._debugged != job.id:
            self.release()
            self._suspended.enter_context(self._progress.suspended())
            self._debugged = job.id
            print(f"[{job.name}]")
        if message.text:
            print(message.text.rstrip("\n"))
        if message.prompt is None:
            self.release()
            return None
        with self._run.reactor.clock_stopped():
            try:
                return input(message.prompt)
            except (EOFError, OSError, RuntimeError):
                print("\nThere is no terminal to debug from, so the trial goes on.")
                return None

    def release(self) -> None:
        self._debugged = None
        self._suspended.close()
