"""One driver at a time.

Each driver creates the next numbered lease file, with put-if-absent, and rewrites it as its heartbeat. The
highest number holds the run. The file also says how long the journal is at least, which gives away a cut,
and how the driver ended if the journal could not take that.
"""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec

from trialhead._journal.errors import LeaseLostError, RunBusyError
from trialhead._model import layout
from trialhead._model.events import DriverStarted, DriverStopped
from trialhead._model.lazy import lazy_pattern
from trialhead._model.specs import Reason
from trialhead._model.values import Values
from trialhead._os.process_ids import Presence, birth_of, process_space
from trialhead._os.variables import finite_seconds_from_env
from trialhead._storage import Storage, StorageError, redact
from trialhead._storage.local import LocalStorage

LEASES = f"{layout.INTERNAL}/leases"
TIMEOUT_VARIABLE = "TRIALHEAD_LEASE_TIMEOUT_S"
DEFAULT_TIMEOUT_S = 30.0
BEATS_PER_TIMEOUT = 10
RESERVED_BYTES = 4096  # On a disk the file is padded to this, so that a full disk can't stop its rewriting.
_NAME = lazy_pattern(re.escape(LEASES) + r"/(\d{8})\.json")

logger = logging.getLogger("trialhead.journal")


class Holder(NamedTuple):
    host: str
    pid: int


class Claim(msgspec.Struct, frozen=True):
    """What a lease file holds."""

    host: str
    pid: int
    birth: str | None
    space: str
    folder: str  # Tells a copy of the run from the run.
    timeout_s: float
    beat: float
    records: int = 0
    released: bool = False
    since: float = 0.0
    thread: tuple[int, str | None] | None = None  # Id and birth. It ends with the driver; a notebook goes on.
    failure: dict[str, str] | None = None  # The storage error that ended the driver.

    def is_over(self, storage: Storage) -> bool:
        """Whether the holder is known to be gone, without waiting for its heartbeat."""
        if self.released:
            return True
        if self.space != process_space():
            return False
        tasks = filter(None, [(self.pid, self.birth), self.thread])
        return any(birth_of(id) not in (birth, "") for id, birth in tasks) or self._is_for_a_copy(storage)

    def _is_for_a_copy(self, storage: Storage) -> bool:
        theirs, ours = self.folder.partition(":"), _folder_identity(storage).partition(":")
        return theirs[0] == ours[0] and theirs != ours

    def silent_s(self) -> float:
        return time.time() - self.beat


def _path(number: int) -> str:
    return f"{LEASES}/{number:08d}.json"


def _folder_identity(storage: Storage) -> str:
    if storage.local_root is None:
        return f"path:{storage.location}"
    return f"inode:{os.stat(storage.local_root).st_ino}"


def _read(storage: Storage, number: int) -> Claim | None:
    try:
        return msgspec.json.decode(storage.read(_path(number)), type=Claim)
    except (FileNotFoundError, ValueError, msgspec.MsgspecError):
        return None


def _numbers(storage: Storage) -> list[int]:
    matches = (_NAME.fullmatch(entry.path) for entry in storage.list(LEASES))
    return sorted(int(match[1]) for match in matches if match)


def latest_claim(storage: Storage) -> tuple[int, Claim | None]:
    number = max(_numbers(storage), default=0)
    return number, _read(storage, number) if number else None


def is_live(claim: Claim | None, storage: Storage) -> bool:
    if claim is None or claim.is_over(storage):
        return False
    return claim.space == process_space() or claim.silent_s() < claim.timeout_s


def lease_holder(storage: Storage) -> Holder | None:
    """The run's driver, if it is alive."""
    _, claim = latest_claim(storage)
    return Holder(claim.host, claim.pid) if claim and is_live(claim, storage) else None


def is_suspended(storage: Storage) -> bool:
    """Whether the run's driver is on this machine, and stopped as by Ctrl-Z."""
    import psutil

    _, claim = latest_claim(storage)
    if claim and claim.space == process_space() and not claim.is_over(storage):
        with suppress(psutil.Error):
            return bool(psutil.Process(claim.pid).status() == psutil.STATUS_STOPPED)
    return False


def last_word(storage: Storage, started: DriverStarted) -> DriverStopped | None:
    """How that driver ended, if storage failed so that only its lease could take that."""
    for number in reversed(_numbers(storage)):
        claim = _read(storage, number)
        if claim and claim.since <= started.t:  # A later one may have had the same process id.
            if claim.pid != started.pid or claim.failure is None:
                return None
            facts: Values = {"type": "StorageError", **claim.failure}
            message = f"StorageError: {facts.pop('message')}"
            return DriverStopped(claim.beat, "failed", Reason("error", message, facts))
    return None


def _described(error: StorageError) -> dict[str, str]:
    """Short enough for the reserved bytes."""
    described = {}
    for name, size in {"message": 1400, "uri": 600, "error": 600, "kind": 20, "operation": 20}.items():
        text = redact(str(error) if name == "message" else getattr(error, name)).encode(errors="replace")
        described[name] = " ".join(text[:size].decode(errors="ignore").split())
    return described


class Lease:
    """Takes the run, or raises `RunBusyError`. It must be released."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        timeout_s = finite_seconds_from_env(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_S)
        self.heartbeat_s = timeout_s / BEATS_PER_TIMEOUT
        storage.make_folder(LEASES)
        self._presence = Presence()
        try:
            self._take(timeout_s)
        except BaseException:
            self._presence.end()
            raise
        self._successor = _path(self.number + 1)
        self._successor_file = storage.uri_of(self._successor) if storage.local_root else None

    def _take(self, timeout_s: float) -> None:
        storage, pid, thread = self._storage, os.getpid(), (self._presence.id, self._presence.birth)
        me = (os.uname().nodename, pid, birth_of(pid), process_space(), _folder_identity(storage), timeout_s)
        while True:
            number, before = latest_claim(storage)
            if number:
                self._outwait(number, before)
            self.number = number + 1
            now, records = time.time(), before.records if before else 0
            self._claim = Claim(*me, beat=now, records=records, since=now, thread=thread)
            # If another driver is quicker, the next turn names it.
            with suppress(FileExistsError), self._alone(timeout_s):
                return storage.create(_path(self.number), self._encoded())

    @contextmanager
    def _alone(self, timeout_s: float) -> Iterator[None]:
        """Stands in for put-if-absent. Of two that each write a bid and then list, one sees the other's."""
        storage = self._storage
        if storage.has_put_if_absent:
            yield
            return
        bids = f"{_path(self.number)}.bid-"
        own = bids + os.urandom(6).hex()
        first_seen: dict[tuple[str, float], float] = {}
        try:
            while True:
                storage.write(own, b"1")
                now, entries = time.monotonic(), list(storage.list(LEASES))
                rivals = (it for it in entries if it.path.startswith(bids) and it.size and it.path != own)
                ages = [now - first_seen.setdefault((it.path, it.modified), now) for it in rivals]
                # A bid that stays unchanged for so long is a dead driver's.
                if all(age > timeout_s for age in ages) or storage.is_file(_path(self.number)):
                    break
                storage.write(own, b"")  # Withdrawn, also where nothing may be deleted.
                time.sleep(os.urandom(1)[0] / 255 * (0.2 + 4 * (time.monotonic() - now)))
            yield
        finally:
            with suppress(StorageError):
                storage.remove([own])

    def _encoded(self) -> bytes:
        return msgspec.json.encode(self._claim).ljust(RESERVED_BYTES if self._storage.local_root else 0)

    @property
    def records(self) -> int:
        return self._claim.records

    def _outwait(self, number: int, claim: Claim | None) -> None:
        """Returns once the holder is gone or has been silent for too long."""
        if claim is None:  # Damaged, or on a disk without hard links not filled yet.
            wait_s = self.heartbeat_s * 1.5
        elif claim.is_over(self._storage):
            return
        elif claim.space == process_space():
            if claim.silent_s() < claim.timeout_s:
                raise RunBusyError(self._storage.uri, claim.host, claim.pid)
            return
        else:  # Its clock may differ from ours, so always watch for a heartbeat or two.
            shortest = 2 * claim.timeout_s / BEATS_PER_TIMEOUT
            wait_s = min(claim.timeout_s, max(claim.timeout_s - claim.silent_s(), shortest))
            logger.warning(
                "Process %d on %s last drove %s. Waiting up to %.0f s to see whether it is alive.",
                *(claim.pid, claim.host, self._storage.uri, wait_s),
            )
        deadline = time.monotonic() + wait_s
        while time.monotonic() < deadline:
            time.sleep(min(0.25, wait_s / 4))
            now = _read(self._storage, number)
            if now is not None and now != claim:
                if now.released:
                    return
                raise RunBusyError(self._storage.uri, now.host, now.pid)

    def check_successor(self) -> None:
        """Cheap enough for every write to a local journal."""
        file = self._successor_file
        if os.access(file, os.F_OK) if file else self._storage.is_file(self._successor):
            raise self.lost()

    def confirm(self) -> None:
        self.check_successor()
        if not self._storage.is_file(_path(self.number)):
            raise LeaseLostError(self._storage.uri, "its folder was moved or removed")
        stored = None if self._storage.has_put_if_absent else _read(self._storage, self.number)
        if stored and stored.since != self._claim.since:  # One that was paused between its bid and its write.
            raise LeaseLostError(self._storage.uri, f"process {stored.pid} on {stored.host} took it over")

    def lost(self) -> LeaseLostError:
        number, claim = latest_claim(self._storage)
        who = f"process {claim.pid} on {claim.host}" if claim and number != self.number else "another driver"
        return LeaseLostError(self._storage.uri, f"{who} took it over")

    def renew(self, records: int) -> None:
        self._claim = msgspec.structs.replace(self._claim, beat=time.time(), records=records)
        self.confirm()
        self._store()

    def release(self, records: int, failure: StorageError | None = None) -> None:
        """Frees the run whatever storage does. A disk that takes no writes is told once it does."""
        self._claim = msgspec.structs.replace(
            self._claim,
            beat=time.time(),
            records=records,
            released=True,
            failure=failure and _described(failure),
        )
        if not self._tell_of_release() and self._storage.local_root:
            threading.Thread(target=self._keep_telling, name="trialhead-lease", daemon=True).start()
        self.abandon()

    def abandon(self) -> None:
        """Frees the run without a write: at once for this host, and for others after the timeout."""
        self._presence.end()

    def _tell_of_release(self) -> bool:
        """Whether that is settled."""
        try:
            stored = _read(self._storage, self.number)
            if stored and stored.since == self._claim.since:  # Its folder may be gone, or hold a new run.
                self._store()
        except OSError:
            return False
        return True

    def _keep_telling(self) -> None:
        while not self._tell_of_release():
            time.sleep(self.heartbeat_s)

    def _store(self) -> None:
        try:
            self._storage.write(_path(self.number), self._encoded())
        except StorageError:
            if not isinstance(self._storage, LocalStorage):
                raise
            self._storage.overwrite(_path(self.number), self._encoded())
