"""Merging changes no event, wherever its driver is killed and whoever reads or writes meanwhile."""

import contextlib
import io
import itertools
import random
import shutil
from pathlib import Path

import pytest

from trialhead._journal import (
    JournalDamagedError,
    JournalWriter,
    LeaseLostError,
    read_journal,
    rewriting,
    writer,
)
from trialhead._journal.lease import Lease
from trialhead._journal.segments import Framer, list_files, segment_path
from trialhead._model import events as ev
from trialhead._model import layout
from trialhead._model.specs import Reason
from trialhead._storage import Digest, Entry, Storage, StorageError, open_storage

FINISHED = ev.DriverStopped(0.0, "finished", Reason("finished", "nothing was left to do"))


class Killed(BaseException):
    pass


class Memory(Storage):
    """An object store that calls `before` ahead of each operation."""

    uri = path = "memory://run"
    filesystem = None
    has_put_if_absent = True

    def __init__(self, files, lacks=None, before=lambda: None):
        self.files, self.lacks, self.before = files, lacks, before
        self.has_put_if_absent = lacks != "put-if-absent"

    def _move_to(self, path):
        self.uri = self.path = path

    def open(self, path):
        self.before()
        if path not in self.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self.files[path])

    def create(self, path, data):
        if self.exists(path):
            raise FileExistsError(path)
        self.write(path, data)

    def put(self, source, path):
        self.before()
        digest = Digest()
        with source() as stream:
            data = digest.add(stream.read())
        if self.lacks == "whole writes" and path.endswith(".gz"):
            self.files[path] = data[: len(data) * 2 // 3]
            self.before()
        self.files[path] = data
        return digest

    def exists(self, path):
        self.before()
        return path in self.files

    def list(self, prefix=""):
        self.before()
        return iter(
            [Entry(path, len(data), 0) for path, data in self.files.items() if path.startswith(prefix)]
        )

    def remove(self, paths):
        for path in paths:
            self.before()
            if self.lacks == "deletes":
                raise StorageError("delete", self.uri, "denied", "no")
            self.files.pop(path, None)

    def folders(self, prefix=""):
        return []

    def probe(self):
        return []


@pytest.fixture
def by_hand(monkeypatch):
    """Small levels, and no threads: the test says when to store and merge. A new driver waits for none."""
    monkeypatch.setattr(rewriting, "FAN_IN", 3)
    monkeypatch.setattr(rewriting.Merger, "serve", lambda merger: None)
    monkeypatch.setattr(writer.JournalWriter, "_beat", lambda journal: None)
    monkeypatch.setattr(writer.JournalWriter, "_store_segments", lambda journal: None)
    monkeypatch.setattr(Lease, "_outwait", lambda *arguments: None)


def take(storage):
    journal = JournalWriter(storage)
    return journal, list(journal.history())


def store(journal, *times):
    """As one segment."""
    events = [ev.SchedulerIdled(float(t)) for t in times]
    for event in events:
        journal.append(event)
    journal.sync()
    return events


def drive(storage, segments, generator):
    journal, events = take(storage)
    for _ in range(segments):
        events += store(journal, *range(len(events), len(events) + generator.randint(1, 3)))
    return journal, events


def position_of(storage):
    reader = read_journal(storage)
    list(reader)
    return reader.position


@pytest.mark.parametrize("lacks", [None, "put-if-absent", "deletes", "whole writes"])
@pytest.mark.parametrize("seed", range(2))
def test_a_kill_at_any_operation_of_a_merge_loses_nothing(by_hand, lacks, seed):
    generator, start = random.Random(seed), {}
    first, _ = drive(Memory(start, lacks), generator.randint(4, 8), generator)
    first._merger.merge()
    first.close()
    second, early = drive(Memory(start, lacks), 2, generator)
    early_position = position_of(Memory(start))
    events = early + [event for t in range(generator.randint(6, 12)) for event in store(second, 100 + t)]
    second.close()

    for allowed in itertools.count():
        files = dict(start)
        storage, operations = Memory(files, lacks), itertools.count()
        journal, _ = take(storage)
        follower = read_journal(Memory(files))
        followed = list(itertools.islice(follower, generator.randrange(len(events))))

        def die_or_let_others_read(allowed=allowed, operations=operations, follower=follower, seen=followed):
            if next(operations) >= allowed:
                raise Killed
            seen += itertools.islice(follower, generator.randrange(2))

        storage.before = die_or_let_others_read
        try:
            survived = journal._merger.merge()
        except Killed:
            survived = False
        journal._lease.abandon()
        assert followed + list(follower) == list(read_journal(Memory(files))) == events

        successor, history = take(Memory(files, lacks))
        successor.append(FINISHED)
        successor.close()
        assert history == events and list(follower) == [FINISHED]
        assert follower.position == position_of(Memory(files))
        skipping = read_journal(Memory(files))
        assert skipping.skip_to(early_position) and list(skipping) == [*events[len(early) :], FINISHED]
        assert lacks == "deletes" or len(list_files(Memory(files))) <= 10
        if survived:
            assert allowed > 10
            return


def test_a_merge_at_any_operation_of_a_reader_changes_nothing(by_hand):
    start = {}
    first, events = drive(Memory(start), 20, random.Random(0))
    first.close()
    for turn in range(30):
        files, operations = dict(start), itertools.count()
        journal, _ = take(Memory(files))

        def merge(turn=turn, operations=operations, journal=journal):
            if next(operations) == turn:
                journal._merger.merge()

        assert list(read_journal(Memory(files, before=merge))) == events
        journal.close()


@pytest.mark.parametrize("lacks", [None, "put-if-absent"])
def test_a_stale_driver_can_neither_write_nor_merge_after_its_next_number_was_merged(by_hand, lacks):
    files = {}
    stale, _ = drive(Memory(files, lacks), 4, random.Random(0))
    for _ in range(2):
        successor, events = drive(Memory(files, lacks), 12, random.Random(0))
        successor._merger.merge()
        successor.close()
    before = dict(files)
    stale.append(ev.SchedulerIdled(-1.0))
    with pytest.raises(LeaseLostError):
        stale._store()  # Unlike `sync`, this would not ask for the lease.
    with contextlib.suppress(LeaseLostError):
        stale._merger.merge()
    assert files == before and list(read_journal(Memory(files))) == events
    stale._lease.abandon()


def test_a_driver_that_slept_between_reading_and_its_first_write_is_told(by_hand):
    files = {}
    first, events = drive(Memory(files), 4, random.Random(0))
    sleeper = JournalWriter(Memory(files))
    history = iter(sleeper.history())
    assert list(itertools.islice(history, len(events))) == events
    first.append(ev.SchedulerIdled(-1.0))
    first._store()
    successor, events = drive(Memory(files), 12, random.Random(0))
    successor._merger.merge()
    with pytest.raises(LeaseLostError):
        next(history)
    assert list(read_journal(Memory(files))) == events
    successor.close()
    first._lease.abandon(), sleeper._lease.abandon()


@pytest.fixture
def merged(by_hand):
    """Segments 1 to 9 and 10 to 12 are one file each."""
    files = {}
    journal, events = drive(Memory(files), 14, random.Random(0))
    journal._merger.merge()
    journal.close()
    return files, events, [path for path in files if path.endswith(".gz")]


def test_damage_to_a_merged_file_is_never_read_as_another_run(merged):
    files, events, paths = merged
    position = position_of(Memory(files))
    assert len(paths) == 2
    for path in paths:
        good = files[path]
        flips = (good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(10, len(good), 3))
        for bad in (*flips, *(good[:size] for size in range(0, len(good), 7)), None):
            storage = Memory({name: data for name, data in {**files, path: bad}.items() if data is not None})
            reader = read_journal(storage, tolerant=True)
            read = list(reader)
            assert read == events[: len(read)] and (reader.damage or read == events)
            assert read == events or not read_journal(storage).skip_to(position)


def test_damage_in_a_merged_file_can_be_accepted(merged, monkeypatch):
    files, events, (path, _) = merged
    damaged = files[path] = files[path][:-120]
    with pytest.raises(JournalDamagedError, match=path) as raised:
        list(read_journal(Memory(files)))
    monkeypatch.setenv("TRIALHEAD_ACCEPT_JOURNAL_DAMAGE", "1")
    journal, later = drive(Memory(files), 30, random.Random(0))
    monkeypatch.delenv("TRIALHEAD_ACCEPT_JOURNAL_DAMAGE")
    journal._merger.merge()
    journal.close()
    good = raised.value.good_records
    assert 0 < good < len(events) and later[:good] == events[:good]
    assert list(read_journal(Memory(files))) == later and len(list_files(Memory(files))) < 10
    assert [data for name, data in files.items() if "damaged-" in name].count(damaged) == 1


def test_a_format_1_run_is_merged_once_it_is_restored(by_hand, tmp_path):
    stored = next(Path(__file__).parents[1].glob(f"formats/v1/*/{layout.JOURNAL}")).parents[1]
    original = open_storage(shutil.copytree(stored, tmp_path / "run"))
    records = [
        line[9:]
        for span in sorted(list_files(original))
        for line in original.read(span.path).splitlines()[1:]
    ]
    files = {}
    for after, record in enumerate(records):
        header = b'{"format":1,"version":"0.1.0","segment":%d,"after":%d,"lease":1}' % (after + 1, after)
        files[segment_path(after + 1)] = Framer().frame([header, record, record])  # One is a stale driver's.
    files[segment_path(len(records))] = Framer().frame([header, record])
    journal, events = take(Memory(files))
    journal.append(FINISHED)
    journal.close()
    assert len(events) == len(records) > 20 and len(list_files(Memory(files))) <= 10
    assert repr(list(read_journal(Memory(files)))) == repr([*events, FINISHED])  # It holds NaN.
