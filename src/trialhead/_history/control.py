"""Sends a request to a live run's inbox, and reads the driver's answer from the journal."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from trialhead._core.state import Job
from trialhead._history.history import History
from trialhead._history.reader import RunReader, locate_sweep
from trialhead._journal.lease import latest_claim
from trialhead._model import events as ev
from trialhead._model import layout
from trialhead._model.checks import check_seconds, check_type
from trialhead._model.errors import TrialheadError
from trialhead._model.secrets import Secrets
from trialhead._model.steering import Action, Request
from trialhead._model.values import MAX_DEPTH, Values, opaque_leaves
from trialhead._storage import open_storage

TIMEOUT_S = 60.0
_LOOK_EVERY_S = {True: 0.05, False: 0.5}  # By whether the run is on a disk.


class Answer(NamedTuple):
    """What a run's driver did about a request.

    Args:
        message: What happened, in words.
        trial: The id of the trial that it was about, or that was added.
        changed: False if things were already as asked.
    """

    message: str
    trial: str | None
    changed: bool

    def __str__(self) -> str:
        return self.message


class Control:
    """Steers a live run. Each method returns once the driver has recorded what it did.

    A request that makes no sense for the run raises `ValueError`. With no driver to take it, the error is a
    `TrialheadError`, and nothing is left for a later one.

    Args:
        path: The run's folder or URI.
        storage_filesystem: The pyarrow or fsspec filesystem that `path` is on.
        timeout_s: A request that the driver has not taken after so long is withdrawn.
    """

    def __init__(
        self, path: str | os.PathLike[str], storage_filesystem: Any = None, timeout_s: float = TIMEOUT_S
    ) -> None:
        self._storage, self._sweep = locate_sweep(open_storage(path, storage_filesystem))
        self._timeout_s = check_seconds("timeout_s", timeout_s)

    def stop(self, trial: str | int | None = None) -> Answer:
        """Ends a trial, or the whole run, at once. It keeps its results, and has not failed.

        Args:
            trial: Its id, name or number. None is the whole run.
        """
        return self._send("stop", trial)

    def pause(self, trial: str | int | None = None) -> Answer:
        """Pauses a trial, or the whole run, as soon as that loses no work.

        Args:
            trial: Its id, name or number. None is the whole run.
        """
        return self._send("pause", trial)

    def resume(self, trial: str | int | None = None) -> Answer:
        """Ends a pause that `pause` began.

        Args:
            trial: Its id, name or number. None ends every such pause.
        """
        return self._send("resume", trial)

    def add(self, config: Mapping[str, Any] | None = None, /, **values: Any) -> Answer:
        """Runs a config next, as one more trial. Keys that it leaves out are drawn from the space.

        Args:
            config: Numbers, text, lists and dicts, by key. A nested key may be written as "a/b".
            **values: More keys.
        """
        check_type("config", {} if config is None else config, Mapping, "a dict")
        return self._send("add", values={**(config or {}), **values})

    def set(self, **limits: Any) -> Answer:
        """Changes a sweep's limits: all of those given, or none.

        Args:
            **limits: `num_samples`, `max_concurrent_trials` or `time_budget_s`, as in `TuneConfig`.
        """
        if isinstance(budget := limits.get("time_budget_s"), timedelta):
            limits["time_budget_s"] = budget.total_seconds()
        return self._send("set", values=limits)

    def _send(self, action: Action, trial: str | int | None = None, values: Values | None = None) -> Answer:
        values = {} if values is None else _checked(action, values)
        if trial is not None and (type(trial) not in (str, int) or not str(trial).strip(" /")):
            raise ValueError(f"trial is {trial!r}. Give its id, name or number, or none for the whole run.")
        reader = self._live_reader()
        job = None if trial is None else find_job(reader.run, str(trial)).id
        request = Request(os.urandom(8).hex(), action, job, values)
        Request.decode(request.encode())
        # Where a store lacks put-if-absent, another sender's request may take this one's place.
        while (event := self._exchange(reader, request)).request != request.id:
            if not event.request:
                break  # The driver could not read it.
        if event.action == "refused":
            raise ValueError(event.message)
        return Answer(event.message, event.target, event.action != "nothing")

    def _live_reader(self) -> RunReader:
        reader = RunReader(self._storage, self._sweep)
        run, give_up_at = reader.read_on(), time.monotonic() + self._timeout_s
        while run.driver_alive and not self._has_started(run):
            if time.monotonic() > give_up_at:
                raise TrialheadError(f"The driver of {run.address} is still starting or ending. Try again.")
            self._sleep()
            reader.read_on()
        if not run.driver_alive:
            raise TrialheadError(
                f"{run.address} has no live driver (its state is: {run.standing}), so nothing was changed. "
                "Only a run that is going on can be steered."
            )
        run.state.only_sweep = run.state.only_sweep or len(run.state.sweeps)  # Whatever starts meanwhile.
        return reader

    def _has_started(self, run: History) -> bool:
        """Whether the journal's latest driver is the one that holds the lease."""
        _, claim = latest_claim(self._storage)
        latest = run.drivers[-1] if run.drivers else None
        return bool(claim and latest and not latest.stopped and claim.since <= latest.started.t)

    def _exchange(self, reader: RunReader, request: Request) -> ev.Steered:
        run, driver = reader.run, len(reader.run.drivers)
        inbox = layout.inbox_of(driver, run.drivers[-1].started.t)
        known = len(run.state.steering.log) if run.state.steering else 0
        number = self._post(inbox, request.encode())
        give_up_at, is_taken = time.monotonic() + self._timeout_s, False
        try:
            while True:
                self._sleep()
                reader.read_on()
                is_gone = run.outcome != "running" or len(run.drivers) != driver
                until = run.drivers[driver].started.t if run.drivers[driver:] else float("inf")
                for event in run.state.steering.log[known:] if run.state.steering else ():
                    if event.request == request.id or (event.number == number and event.t < until):
                        return event
                if is_gone or time.monotonic() > give_up_at:
                    if is_gone or is_taken or self._withdraw(inbox, number):
                        break
                    give_up_at, is_taken = time.monotonic() + self._timeout_s, True
        except BaseException:  # Such as Ctrl-C.
            with suppress(OSError):
                self._withdraw(inbox, number)
            raise
        _, claim = latest_claim(self._storage)
        has_ended = len(run.drivers) != driver or run.drivers[-1].stopped or not claim
        if is_gone and (has_ended or (claim and claim.is_over(self._storage))):
            with suppress(OSError):  # No driver will ever look there.
                self._storage.remove(layout.request_paths(inbox, number))
            raise TrialheadError(
                f"The driver of {run.address} ended before it answered, so nothing was changed."
            )
        if self._withdraw(inbox, number):
            raise TrialheadError(
                f"The driver of {run.address} did not take the request in time. The request is withdrawn, so "
                "nothing was changed."
            )
        raise TrialheadError(
            f"The driver of {run.address} took the request, and has not recorded an answer. It may yet "
            "carry it out: `trialhead why` lists what it has done."
        )

    def _post(self, inbox: str, data: bytes) -> int:
        number = sum(entry.path.endswith(".json") for entry in self._storage.list(inbox))
        while True:
            number += 1
            with suppress(FileExistsError):
                self._storage.create(layout.request_paths(inbox, number)[0], data)
                return number

    def _withdraw(self, inbox: str, number: int) -> bool:
        """False if the driver has taken it."""
        request, fate = layout.request_paths(inbox, number)
        with suppress(FileExistsError):
            self._storage.create(fate, b"withdrawn")
        if is_withdrawn := self._storage.read(fate) == b"withdrawn":
            self._storage.write(request, b"{}")  # As the driver does with one that it takes.
        return is_withdrawn

    def _sleep(self) -> None:
        time.sleep(_LOOK_EVERY_S[self._storage.local_root is not None])


def ask_to_clean(path: str, rule: Values) -> Answer:
    """For `trialhead clean`. The driver applies the rule to the run as it is by then."""
    return Control(path)._send("clean", values=rule)


def _checked(action: Action, values: Values) -> Values:
    if not values:
        example = "lr=0.01" if action == "add" else "num_samples=80"
        raise ValueError(f"`{action}` needs at least one key and value, such as {example}.")
    plain: Values = _plain(values, "The config")
    for key, value in Secrets().hide(plain).items():
        if any(True for _ in opaque_leaves(value)):
            raise ValueError(
                f"{key} holds a secret, and a request is stored with the run. Leave it out, and the trial "
                "gets it from the search space."
            )
    return plain


def _plain(value: Any, key: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{key} is nested more than {MAX_DEPTH} levels deep, or contains itself.")
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(item, name, depth + 1) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, key, depth + 1) for item in value]
    if getattr(value, "shape", None) == ():  # A NumPy number, as from a table of results.
        value = value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise ValueError(
        f"{key} has a value of type {type(value).__name__}. Give a number, text, or a list or dict of these."
    )


def find_job(run: History, wanted: str) -> Job:
    """By id, name or folder; else by its number from 0; else by a part of its name that no other has."""
    jobs = run.all_jobs
    name = wanted.rstrip("/").rpartition("/")[2]
    found = (
        list(jobs.among("id", name))
        or [job for job in jobs if name in (job.name, job.folder)]
        or [job for job in jobs if name.isdecimal() and str(job.index) == (name.lstrip("0") or "0")]
        or [job for job in jobs if not name.isdecimal() and (name in job.id or name in job.name)]
    )
    if len(found) == 1:
        return found[0]
    ids = [job.id for job in found] or jobs.values("id")
    listed = ", ".join(ids[:5]) + (f" and {len(ids) - 5:,} more" if len(ids) > 5 else "")
    if found:
        raise ValueError(f"{wanted!r} matches several trials: {listed}. Give one of these ids.")
    raise ValueError(f"The run has no trial {wanted!r}. Its trials are: {listed or 'none yet'}.")
