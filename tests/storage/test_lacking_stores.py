"""Stores and mounts that lack an operation either work without it, or are refused at the start."""

import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.s3 import drop_condition, point_at, proxy, refusal
from trialhead import tune
from trialhead._journal import JournalWriter, LeaseLostError, RunBusyError, read_journal
from trialhead._model import events as ev
from trialhead._storage import StorageError, open_storage

LEASE = "_trialhead/leases/00000001.json"


def refusing(is_meant, status=501, code="NotImplemented"):
    return lambda request: is_meant(request) and refusal(status, code)


def is_conditional(request):
    return "If-None-Match" in request.headers


@pytest.fixture
def store(moto_bucket, monkeypatch):
    """Gives a storage whose requests `interfere` sees first. Nothing is retried for long."""
    monkeypatch.setenv("TRIALHEAD_STORAGE_RETRY_S", "10")
    with contextlib.ExitStack() as stack:

        def behind(interfere):
            point_at(stack.enter_context(proxy(moto_bucket.server, interfere)), monkeypatch)
            return open_storage(moto_bucket.uri)

        yield behind


def probed(uri):
    storage = open_storage(uri)
    storage.probe()
    return storage


@pytest.mark.parametrize(
    "interfere",
    [
        refusing(is_conditional),
        refusing(is_conditional, 400, "InvalidArgument"),
        refusing(is_conditional, 405, "MethodNotAllowed"),
        refusing(is_conditional, 412, "PreconditionFailed"),
        drop_condition,
    ],
)
def test_without_put_if_absent_create_still_replaces_nothing(store, moto_bucket, interfere):
    storage = store(interfere)
    (warning,) = storage.probe()
    assert "put-if-absent" in warning and moto_bucket.keys() == []
    retries = []
    storage.on_retry = retries.append
    storage.child("c").create("a", b"first")
    with pytest.raises(FileExistsError):
        storage.create("c/a", b"second")
    assert (storage.read("c/a"), retries) == (b"first", [])


def test_a_sweep_runs_and_restores_on_a_store_that_answers_501(store):
    refused = []
    uri = store(refusing(lambda it: is_conditional(it) and not refused.append(it))).uri

    def trainable(config):
        return {"score": 3}

    tune.Tuner(trainable, run_config=tune.RunConfig(name="r", storage_path=uri, verbose=0)).fit()
    assert len(refused) == 1
    assert tune.Tuner.restore(f"{uri}/r", trainable).fit()[0].metrics["score"] == 3


def test_of_drivers_that_all_find_no_lease_one_gets_the_run(store):
    together, first_writes = threading.Barrier(3), iter(range(3))

    def interfere(request):
        if request.command == "PUT" and "/leases/" in request.path and next(first_writes, None) is not None:
            together.wait(60)
        return drop_condition(request)

    def take(storage):
        with contextlib.suppress(RunBusyError):
            return JournalWriter(storage)

    storage = probed(store(interfere).uri)
    with ThreadPoolExecutor(3) as pool:
        (winner,) = filter(None, pool.map(take, [storage] * 3))
    winner.close()
    assert [entry.path for entry in storage.list()] == [LEASE]


def test_the_bid_of_a_dead_driver_is_outwaited(store, monkeypatch):
    monkeypatch.setenv("TRIALHEAD_LEASE_TIMEOUT_S", "0.2")
    storage = probed(store(drop_condition).uri)
    storage.write(f"{LEASE}.bid-dead", b"1")
    JournalWriter(storage).close()
    assert storage.exists(LEASE)


def test_a_late_write_of_a_replaced_driver_is_neither_acknowledged_nor_read(store):
    held, taken_over = threading.Event(), threading.Event()

    def interfere(request):
        if request.command == "PUT" and b"222.0" in request.body:
            held.set()
            taken_over.wait(60)
        return drop_condition(request)

    def write(writer, t):
        writer.append(ev.SchedulerIdled(t))
        writer.sync()

    storage = probed(store(interfere).uri)
    stale = JournalWriter(storage)
    list(stale.history())
    write(stale, 1.0)
    acknowledged, failed = threading.Event(), threading.Event()
    stale.on_failure = failed.set
    stale.append(ev.SchedulerIdled(222.0))
    stale.when_durable(acknowledged.set)
    assert held.wait(60)
    stale._lease.abandon()
    with contextlib.closing(JournalWriter(storage)) as successor:
        list(successor.history())
        write(successor, 3.0)
        taken_over.set()
        assert failed.wait(60) and not acknowledged.is_set()
    with pytest.raises(LeaseLostError):
        stale.close()
    assert [event.t for event in read_journal(storage)] == [1, 3]


def test_copies_and_deletes_do_without_the_stores_own(store, moto_bucket):
    storage = store(refusing(lambda it: "x-amz-copy-source" in it.headers or "?delete" in it.path))
    assert storage.probe() == []
    storage.write("a", b"1")
    storage.copy("a", "b")
    assert storage.read("b") == b"1"
    storage.remove(["a", "b"])
    assert moto_bucket.keys() == []


def test_a_store_without_uploads_in_parts_says_so_at_the_start_and_is_not_retried(store):
    refused = []
    (warning,) = store(refusing(lambda it: "?uploads" in it.path and not refused.append(it))).probe()
    assert "no file over" in warning and len(refused) == 1


@pytest.mark.parametrize(
    ("operation", "is_meant"),
    [
        ("list", lambda it: "list-type" in it.path),
        ("read", lambda it: it.command == "GET" and "?" not in it.path),
        ("write", lambda it: it.command == "PUT" and not is_conditional(it)),
    ],
)
def test_the_probe_finds_a_missing_permission(store, moto_bucket, operation, is_meant):
    with pytest.raises(StorageError) as raised:
        store(refusing(is_meant, 403, "AccessDenied")).probe()
    assert (raised.value.kind, raised.value.operation, moto_bucket.keys()) == ("denied", operation, [])


def lack(monkeypatch, name, code, when=lambda *arguments: True):
    real = getattr(os, name)

    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, call)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (("replace", errno.ENOSYS), "rename"),
        (("replace", errno.EPERM), "rename"),
        (("open", errno.EPERM, lambda path, flags, *rest: flags & os.O_APPEND), "append"),
        (("write", errno.ENOTSUP), "append"),
        (("scandir", errno.EACCES), "list"),
    ],
)
def test_a_mount_that_lacks_an_operation_is_refused_with_the_fix(tmp_path, monkeypatch, refused, words):
    with monkeypatch.context() as patched, pytest.raises(StorageError) as raised:
        lack(patched, *refused)
        open_storage(tmp_path).probe()
    assert raised.value.kind == "unsupported" and words in raised.value.error and "s3://" in raised.value.fix
    assert list(tmp_path.iterdir()) == []


def test_a_mount_without_links_or_syncs_keeps_a_journal(tmp_path, monkeypatch):
    lack(monkeypatch, "link", errno.EPERM)
    lack(monkeypatch, "fsync", errno.ENOSYS)
    storage = probed(tmp_path)
    with contextlib.closing(JournalWriter(storage)) as writer:
        list(writer.history())
        writer.append(ev.SchedulerIdled(1.0))
    assert [event.t for event in read_journal(storage)] == [1]


def test_a_mount_without_deletes_gets_a_warning(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        lack(patched, "unlink", errno.EPERM)
        assert "old checkpoints will stay" in open_storage(tmp_path).probe()[0]
