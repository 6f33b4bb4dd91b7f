"""One driver at a time, and what was acknowledged survives it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests.support.polling import wait_until
from trialhead._journal import JournalWriter, LeaseLostError, RunBusyError, is_run, lease_holder, read_journal
from trialhead._journal.segments import list_files
from trialhead._model import events as ev
from trialhead._storage import StorageError, open_storage

LEASE = "_trialhead/leases/00000001.json"
DRIVER = """
import sys, threading
from trialhead._journal import JournalWriter
from trialhead._model.events import SchedulerIdled
from trialhead._storage import open_storage

writer = JournalWriter(open_storage(sys.argv[1]))
list(writer.history())
for line in sys.stdin:
    try:
        if line.strip() != "sync":
            writer.append(SchedulerIdled(float(line)))
            done = threading.Event()
            writer.on_failure = done.set
            writer.when_durable(done.set)
            done.wait()
            writer.flush()
        else:
            writer.sync()
        print("ok", flush=True)
    except Exception as error:
        print(type(error).__name__, error, flush=True)
"""


@pytest.fixture(params=["disk", "s3"])
def storage(request, tmp_path):
    return open_storage(
        tmp_path / "run" if request.param == "disk" else request.getfixturevalue("bucket").uri
    )


@contextlib.contextmanager
def driver(storage, timeout_s=300):
    environment = {**os.environ, "TRIALHEAD_LEASE_TIMEOUT_S": str(timeout_s)}
    command = [sys.executable, "-c", DRIVER, storage.uri]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def tell(process, line):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def times(events):
    return [event.t for event in events]


def edit_lease(storage, **changes):
    storage.write(LEASE, json.dumps({**json.loads(storage.read(LEASE)), **changes}).encode())


def test_a_second_driver_is_refused_until_the_first_is_dead(storage):
    with driver(storage) as first:
        assert tell(first, 1) == tell(first, 2) == "ok"
        assert lease_holder(storage) == (socket.gethostname(), first.pid)
        with pytest.raises(RunBusyError, match=f"process {first.pid} on {socket.gethostname()}"):
            JournalWriter(storage)
        first.kill()
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # A zombie holds nothing.
        assert lease_holder(storage) is None
        with contextlib.closing(JournalWriter(storage)) as second:
            assert times(second.history()) == [1, 2]
    assert lease_holder(storage) is None


@pytest.mark.parametrize("first_act", ["3", "sync"])
def test_a_driver_paused_past_its_lease_can_neither_write_nor_delete(storage, first_act):
    with driver(storage, timeout_s=0.5) as stale:
        assert tell(stale, 1) == "ok"
        stale.send_signal(signal.SIGSTOP)
        while True:
            with contextlib.suppress(RunBusyError):
                successor = JournalWriter(storage)
                break
            time.sleep(0.1)
        assert times(successor.history()) == [1]
        stale.send_signal(signal.SIGCONT)
        for act in (first_act, "4", "sync"):
            answer = tell(stale, act)
            assert answer.startswith("LeaseLostError") and f"process {os.getpid()}" in answer
        successor.append(ev.SchedulerIdled(2.0))
        successor.close()
    assert times(read_journal(storage)) == [1, 2]


def test_a_process_that_got_the_dead_holders_id_is_not_taken_for_it(tmp_path):
    storage = open_storage(tmp_path)
    with driver(storage) as first:
        tell(first, 1)
    edit_lease(storage, pid=os.getpid())
    assert lease_holder(storage) is None
    JournalWriter(storage).close()


def test_a_holder_on_another_host_is_judged_by_its_heartbeat(tmp_path):
    storage = open_storage(tmp_path)
    JournalWriter(storage).close()
    edit_lease(storage, space="elsewhere", host="far", pid=7, released=False, timeout_s=60, beat=time.time())
    assert lease_holder(storage) == ("far", 7)
    refused = threading.Event()

    def beat_on_a_slow_clock():
        while not refused.wait(0.05):
            edit_lease(storage, beat=time.time() - 3600)

    heart = threading.Thread(target=beat_on_a_slow_clock)
    edit_lease(storage, beat=time.time() - 3600)
    heart.start()
    try:
        with pytest.raises(RunBusyError, match="process 7 on far"):
            JournalWriter(storage)
    finally:
        refused.set()
        heart.join()
    edit_lease(storage, timeout_s=0.5)
    JournalWriter(storage).close()


def test_one_of_several_drivers_that_start_at_once_gets_the_run(storage):
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(driver(storage)) for _ in range(3)]
        answers = []
        for rival in rivals:
            with contextlib.suppress(BrokenPipeError):
                os.write(rival.stdin.fileno(), b"1\n")
            answers.append(rival.stdout.readline())
    assert sorted(answers) == ["", "", "ok\n"] and times(read_journal(storage)) == [1]


def test_a_copy_of_a_live_run_is_free(tmp_path):
    with driver(open_storage(tmp_path / "run")) as first:
        tell(first, 1)
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        with contextlib.closing(JournalWriter(open_storage(tmp_path / "copy"))) as writer:
            assert times(writer.history()) == [1]


def test_a_driver_whose_folder_was_moved_stops_and_does_not_make_it_again(tmp_path):
    writer = JournalWriter(open_storage(tmp_path / "run"))
    (tmp_path / "run").rename(tmp_path / "moved")
    for act in (writer.sync, writer.close):
        with pytest.raises(LeaseLostError, match="moved or removed"):
            act()
    assert not (tmp_path / "run").exists()


def test_a_driver_that_wrote_nothing_leaves_no_run(storage):
    writer = JournalWriter(storage)
    assert list(writer.history()) == []
    writer.close()
    assert not is_run(storage)


def test_many_segments_read_back_in_order_also_while_they_come(bucket):
    storage = open_storage(bucket.uri)
    with driver(storage) as first:
        assert {tell(first, t) for t in range(70)} == {"ok"}
        journal = read_journal(storage)
        assert times(journal) == list(range(70))
        assert tell(first, 70) == tell(first, 71) == "ok"
        assert (times(journal), times(journal)) == ([70, 71], [])


def test_a_live_driver_merges_its_segments_while_a_reader_follows(bucket):
    storage, followed = open_storage(bucket.uri), []
    with driver(storage) as first:
        tell(first, 0)
        follower = read_journal(storage)
        for t in range(1, 50):
            assert tell(first, t) == "ok"
            followed += times(follower) if t % 9 == 0 else []
        merged = [(1, 1), (1, 16), (17, 32), (33, 48), (49, 49), (50, 50)]
        wait_until(lambda: sorted(list_files(storage)) == merged)
    assert followed + times(follower) == times(read_journal(storage)) == list(range(50))


def test_an_outage_holds_back_acknowledgements_but_not_the_loop(bucket, relay):
    storage, retried, durable = open_storage(bucket.uri), threading.Event(), threading.Event()
    storage.on_retry = lambda text: "journal" in text and retried.set()
    with contextlib.closing(JournalWriter(storage)) as writer:
        list(writer.history())
        relay.cut()
        writer.append(ev.SchedulerIdled(1.0))
        writer.when_durable(durable.set)
        assert retried.wait(60)
        writer.append(ev.SchedulerIdled(2.0))
        writer.flush()
        assert not durable.is_set()
        relay.mend()
        assert durable.wait(60)
    assert times(read_journal(storage)) == [1, 2]


def test_an_outage_that_lasts_fails_the_writer(bucket, relay, monkeypatch):
    monkeypatch.setenv("TRIALHEAD_STORAGE_RETRY_S", "0.2")
    writer, failed = JournalWriter(open_storage(bucket.uri)), threading.Event()
    list(writer.history())
    writer.on_failure = failed.set
    relay.cut()
    writer.append(ev.SchedulerIdled(1.0))
    writer.when_durable(lambda: pytest.fail("Nothing was stored."))
    assert failed.wait(60)
    for act in (writer.flush, writer.sync, writer.close):
        with pytest.raises(StorageError, match="unavailable"):
            act()
    relay.mend()
    assert lease_holder(open_storage(bucket.uri)) is None  # Though its process lives on.
    JournalWriter(open_storage(bucket.uri)).close()


def test_a_bad_lease_timeout_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALHEAD_LEASE_TIMEOUT_S", "30s")
    with pytest.raises(ValueError, match="TRIALHEAD_LEASE_TIMEOUT_S is '30s'"):
        JournalWriter(open_storage(tmp_path))
