"""Shows that the driver and each node write to the same storage, and read back what they wrote."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from trialhead._doctor.check import Check, Status, format_time
from trialhead._doctor.probes import Probe, Prober
from trialhead._model.errors import StorageNotSharedError, TrialheadError
from trialhead._model.resources import Node
from trialhead._model.units import format_bytes
from trialhead._storage import Storage, StorageError

SAMPLE_BYTES = 1_000_000
_SAMPLE = "from-the-driver"


def check_storage(prober: Prober, nodes: Sequence[Node], storage: Storage, is_default: bool) -> list[Check]:
    """The driver's own check comes first. Leaves nothing behind."""
    # Without --storage, the user may never mean to use this place.
    failed: Status = "warning" if is_default else "failed"
    hint = " This is the default storage_path; check yours with --storage." * is_default
    scratch, sample = storage.child(f".trialhead-doctor-{os.urandom(6).hex()}"), os.urandom(SAMPLE_BYTES)

    def begin() -> None:
        prober.deadline.begin(
            "storage", f"waiting for {storage.uri}", "Check that its server or mount is up."
        )

    begin()
    with _without_new_folders(storage):
        try:
            warnings = storage.probe()
            scratch.write(_SAMPLE, sample)
        except (OSError, TrialheadError) as error:
            return [Check("storage", failed, f"{error}{hint}")]
        checks = [Check("storage", "warning", warning) for warning in warnings]
        checks = checks or [Check("storage", "ok", f"the driver can write at {storage.uri}")]
        try:
            probes = prober.run(nodes, f"waiting for {storage.uri}", _write_and_read, pickle.dumps(scratch))
            for probe in probes:
                begin()
                if problem := _problem(probe, storage, scratch, sample):
                    checks.append(Check("storage", failed, problem + hint, probe.node.host))
                else:
                    write, read = map(format_time, probe.value[1:])
                    detail = f"wrote {format_bytes(SAMPLE_BYTES)} in {write}, and read it back in {read}"
                    checks.append(Check("storage", "ok", detail, probe.node.host))
        finally:
            begin()
            with contextlib.suppress(StorageError):  # `storage.probe` has said so, if deletes fail.
                scratch.remove_folder("")
    return checks


def _write_and_read(link: object, pickled: bytes) -> tuple[str, float, float] | None:
    """The name of its copy of the driver's sample, with the times to write and read it."""
    scratch, name = pickle.loads(pickled), os.urandom(6).hex()
    try:
        sample = scratch.read(_SAMPLE)
    except FileNotFoundError:
        return None
    began = time.perf_counter()
    scratch.write(name, sample)
    written = time.perf_counter()
    if scratch.read(name) != sample:
        raise TrialheadError("It read back other bytes than it wrote. Check its disk, mount or proxy.")
    return name, written - began, time.perf_counter() - written


def _problem(probe: Probe, storage: Storage, scratch: Storage, sample: bytes) -> str | None:
    host = probe.node.host
    if probe.failure:
        advice = " To give variables to every node, use an env file." * ("credentials" in probe.failure)
        return f"Node {host} cannot use {storage.uri}. {probe.failure}{advice}"
    if probe.value is None:
        return str(StorageNotSharedError(storage.uri, host))
    try:
        if scratch.read(probe.value[0]) == sample:
            return None
    except FileNotFoundError:
        pass
    except StorageError as error:
        return f"The driver cannot read what {host} wrote. {error}"
    return (
        f"What {host} wrote at {storage.uri} does not reach the driver unchanged. Mount the same folder on "
        "both, for writing and with no overlay or write cache, or use an object store."
    )


@contextlib.contextmanager
def _without_new_folders(storage: Storage) -> Iterator[None]:
    root = Path(storage.local_root or "/")
    new = [folder for folder in (root, *root.parents) if not os.path.lexists(folder)]
    try:
        yield
    finally:
        for folder in new:
            with contextlib.suppress(OSError):  # Only an empty one goes.
                folder.rmdir()
