"""Opens a run, turns its loop until the policy is done, and leaves nothing behind however it ends."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
import time
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from trialhead._driver.attempts import SIGNAL_LAG_S, Attempts
from trialhead._driver.console import Console
from trialhead._driver.interrupts import Interrupts, discard_unread_output
from trialhead._driver.jobs import Jobs
from trialhead._driver.policy import Policy
from trialhead._driver.run import Run
from trialhead._driver.services import Services
from trialhead._driver.workers import Workers
from trialhead._exporters import FileViews
from trialhead._history.reader import unwritten_events
from trialhead._journal import JournalWriter
from trialhead._journal.objects import Objects
from trialhead._model import events as ev
from trialhead._model import layout
from trialhead._model.errors import TrialheadError
from trialhead._model.messages import Linked, SavedElsewhere
from trialhead._model.provenance import Provenance
from trialhead._model.specs import Reason, RunSpec
from trialhead._model.values import Values
from trialhead._model.version import VERSION
from trialhead._os import open_files
from trialhead._os.reactor import Reactor
from trialhead._os.variables import check_variables, preemption_grace_s, warn_of_variables_without_effect
from trialhead._present.progress import make_progress
from trialhead._setup import init
from trialhead._storage import Storage
from trialhead._worker import session

TICK_S = 0.25
WIND_DOWN_S = 20.0


class Charter(Struct, frozen=True, kw_only=True):
    """What this driver is to record about itself, and what it is to show and write."""

    spec: RunSpec
    code_name: str
    code_version: str
    provenance: Provenance | None = None
    code_warning: str | None = None
    resume_call: str
    settings: Values = {}
    search: Values = {}
    verbose: int = 2
    table: bool = True
    formats: Collection[str] = ()
    log_to_file: tuple[str, str] | None = None


class Driver:
    """Use it as a context manager: `open`, then `create` for a new run, then `drive`."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._settings = init.current_settings()
        check_variables(os.environ)
        check_variables(self._settings.env)
        self._reactor = Reactor()
        self._parent = session.current()
        if self._parent is None:
            warn_of_variables_without_effect()
        self._probe_warnings: list[str] = []
        self._journal_notices: list[str] = []
        self.jobs = Jobs(lambda: self._services)
        self.interrupted_by: str | None = None

    def __enter__(self) -> Driver:
        with self._cleanup as cleanup:
            cleanup.callback(self._reactor.close)
            self.engine = init.create_engine()
            self._workers = Workers(self.engine)
            self.engine.open(self._reactor, self._workers)
            cleanup.callback(self.engine.close)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def open(self, storage: Storage, objects: Objects) -> Run:
        """Checks the storage and takes the lease."""
        self._probe_warnings = storage.probe()
        journal = JournalWriter(storage)
        self._cleanup.push(lambda failed, *_: _close(journal.close, quietly=failed is not None))
        journal.on_failure = lambda: self._reactor.call_soon(journal.flush)
        self.run = Run(storage, objects, journal, self._reactor)
        self._cleanup.callback(self.run.background.close)
        return self.run

    def replay(self, kind: ev.RunKind, observe: Callable[[ev.Event], None] | None = None) -> None:
        history, state = self.run.journal.history(), self.run.state
        for event in history:
            self.run.view.apply(event)
            if observe:
                observe(event)
            self.run.view.settle()
        self._journal_notices = list(history.notices)
        if state.created and state.kind != kind:
            raise ValueError(f"{self.run.storage.uri} holds a {state.kind} run. Give this one another name.")

    def create(self, kind: ev.RunKind, name: str, seed: int) -> None:
        parent = (self._parent.storage.uri, self._parent.launch.job) if self._parent else (None, None)
        self.run.record(ev.RunCreated(time.time(), kind, name, os.urandom(8).hex(), seed, *parent))

    def drive(self, policy: Policy, charter: Charter) -> None:
        run = self.run
        self._start(charter)
        views = FileViews(run.view, charter.formats, charter.log_to_file, run.journal.is_held)
        progress = make_progress(run.view, charter.verbose, charter.table)
        console = Console(run, views, progress, self._settings.log_to_driver)
        self._services = services = Services(run, self._workers, policy, console, self._settings)
        interrupts = Interrupts(self._reactor, enabled=self._parent is None)
        self._attempts = Attempts(services, interrupts)
        self._workers.memory_listener, self._workers.change_listener = services.memory.on_reading, run.wake
        run.write_files = views.flush
        run.observers += [views.observe, progress.observe, policy.observe]
        run.storage.on_retry = lambda error: self._reactor.call_soon(lambda: self._note_retry(error))

        def tick() -> None:
            self._reactor.call_later(TICK_S, tick)
            for gang in list(services.gangs.values()):
                gang.watchdog.tick()
            views.tick()
            progress.tick()
            run.wake()

        with interrupts, contextlib.ExitStack() as ending:
            progress.start()
            ending.callback(progress.close)
            ending.callback(console.release)
            ending.callback(views.close)
            self._reactor.call_later(TICK_S, tick)
            try:
                self._recover()
                if charter.code_warning:
                    run.note("warning", "code-not-frozen", charter.code_warning)
                policy.begin()
                while interrupts.received is None and self._turn():
                    self._reactor.run_once()
                if interrupts.shutting_down and interrupts.received:
                    self._let_jobs_save(interrupts.received.name)
            except BaseException as error:
                if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
                    error.strerror = f"Too many open files. {open_files.advice()}"
                with contextlib.suppress(Exception):  # A second error must not hide the first.
                    self._stop(*_outcome_of(error))
                raise
            if signum := interrupts.received:
                self.interrupted_by = signum.name
                self._stop(
                    "interrupted", Reason("signal", f"the driver got {signum.name}", {"signal": signum.name})
                )
            else:
                self._stop("finished", Reason("finished", "nothing was left to do"))
        interrupts.exit_if_shutting_down()

    def _start(self, charter: Charter) -> None:
        run = self.run
        run.storage.write(layout.MARKER, b"")
        for event in unwritten_events(run.state, run.storage):
            run.record(event)
        run.record(
            ev.DriverStarted(
                time.time(),
                socket.gethostname(),
                os.getpid(),
                sys.version.split()[0],
                VERSION,
                self.engine.name,
                self.engine.nodes(),
                charter.spec,
                charter.code_name,
                charter.code_version,
                self._parent.launch.launch_dir if self._parent else os.getcwd(),
                charter.resume_call,
                charter.settings,
                charter.search,
                provenance=charter.provenance,
            )
        )
        if self._parent:
            self._parent.link.tell(Linked(run.storage.uri))

    def _recover(self) -> None:
        run = self.run
        for warning in self._probe_warnings:
            run.note("warning", "storage-warning", warning)
        for notice in self._journal_notices:
            run.note("info", "journal", notice)
        if len(run.state.drivers) > 1:
            from trialhead._diagnose.rules.trainable_changed import latest_change

            if change := latest_change(run.view):
                run.note("warning", change.kind, change.message, **change.facts)
        for job in run.view.every_job.values():
            if job.awaits_save and job.status == "TERMINATED":
                reason = Reason("interrupted", "it was cut off before its last checkpoint was saved")
                run.record(ev.JobReopened(time.time(), job.id, reason))
        self._services.ledger.recover()

    def _note_retry(self, error: str) -> None:
        reason = Reason("storage-retry", f"Retrying storage after: {error}", {"error": error})
        self.run.record(ev.Noted(time.time(), "info", reason))

    def _turn(self) -> bool:
        """Whether the run goes on."""
        run, services = self.run, self._services
        run.flush()  # Workers that wait for a verdict come first.
        if not run.changed:
            return True
        while run.changed:
            run.changed = False
            services.nesting.advance()
            going = services.policy.advance()
            self._attempts.admit()
        run.flush()
        run.view.settle()
        return going or bool(services.gangs)

    def _let_jobs_save(self, signal_name: str) -> None:
        """Starts nothing more, and gives each running job the grace to store a checkpoint."""
        run, services, grace_s = self.run, self._services, preemption_grace_s()
        reason = Reason("interrupted", f"the driver got {signal_name}")
        message = f"The driver got {signal_name}."
        if services.gangs:
            message += f" What runs stops at its next checkpoint, or in {grace_s:g} s. Ctrl-C stops it now."
        # On record at once, since whoever sent it may not wait for the grace to end.
        facts: Values = {"signal": signal_name, "grace_s": grace_s}
        run.record(ev.Noted(time.time(), "warning", Reason("shutdown", message, facts)))
        for gang in list(services.gangs.values()):
            gang.watchdog.on_shutdown(reason)
        give_up_at, since = self._reactor.now() + grace_s, time.time() - SIGNAL_LAG_S
        while True:
            discard_unread_output()
            services.nesting.advance()
            self._attempts.withdraw()
            run.flush()
            if not services.gangs or self._reactor.now() > give_up_at:
                break
            self._reactor.run_once()
        if self._parent and any((it.committed_at or 0) > since for it in run.state.checkpoints.values()):
            self._parent.link.tell(SavedElsewhere())

    def _stop(self, outcome: ev.RunOutcome, reason: Reason) -> None:
        run, services = self.run, self._services
        for gang in list(services.gangs.values()):
            gang.stop(Reason("interrupted", reason.message))
        give_up_at = self._reactor.now() + WIND_DOWN_S
        while True:
            try:
                services.nesting.advance()
                self._attempts.withdraw()
                run.flush()
                if not (services.gangs or self._attempts.idle or run.background.outstanding):
                    break
                if outcome != "finished" and self._reactor.now() > give_up_at:
                    break
                self._reactor.run_once()
            except Exception:
                if outcome != "failed":
                    raise
                run.journal.flush()  # Only the first error is raised, unless nothing more can be recorded.
        try:
            services.policy.end()
        finally:
            run.record(ev.DriverStopped(time.time(), outcome, reason))
            run.flush()
            run.view.driver_stopped()


def _outcome_of(error: BaseException) -> tuple[ev.RunOutcome, Reason]:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", Reason("signal", "the driver got SIGINT", {"signal": "SIGINT"})
    if isinstance(error, session.Dismissed):
        return "interrupted", Reason("trial-ended", "the trial that drove this run was stopped")
    facts: Values = {"type": type(error).__name__}
    frame = error.__traceback__
    while frame is not None:  # The innermost one in a callback, scheduler or searcher of the user's.
        if not frame.tb_frame.f_globals.get("__name__", "").startswith("trialhead."):
            facts["raised_at"] = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}"
        frame = frame.tb_next
    if isinstance(error, TrialheadError):
        facts |= {name: value for name, value in vars(error).items() if isinstance(value, (str, int, float))}
    return "failed", Reason("error", f"{type(error).__name__}: {error}", facts)


def _close(close: Callable[[], None], quietly: bool) -> None:
    """While an error is on its way to the user, a second one must not hide it."""
    with contextlib.suppress(Exception) if quietly else contextlib.nullcontext():
        close()
