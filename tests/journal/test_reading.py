"""Damage is named with its position, and never read as a shorter run."""

import itertools
import random
import shutil
import tracemalloc
import zlib
from pathlib import Path

import pytest

from trialhead._journal import (
    JournalDamagedError,
    JournalWriter,
    NewerFormatError,
    cursor,
    is_run,
    read_journal,
)
from trialhead._model import events as ev
from trialhead._model import layout
from trialhead._model.errors import NotARunError
from trialhead._storage import open_storage

EVENTS = [ev.Reported(1.0, "j", step, {"loss": (step,) if step % 2 else step}, 0.1, 0.1) for step in range(6)]


def write(storage, events):
    writer = JournalWriter(storage)
    history = list(writer.history())
    for event in events:
        writer.append(event)
        writer.flush()
    writer.close()
    return history, writer.history().notices


@pytest.fixture
def run(tmp_path):
    """Two drivers' segments of three records each."""
    storage = open_storage(tmp_path / "run")
    write(storage, EVENTS[:3])
    write(storage, EVENTS[3:])
    return storage


def files(storage):
    return sorted(Path(storage.path, layout.JOURNAL).iterdir())


def test_every_flipped_byte_is_noticed_at_its_line(run):
    for file in files(run):
        good = file.read_bytes()
        for offset in range(len(good) - 1):
            file.write_bytes(good[:offset] + bytes([good[offset] ^ 1 << offset % 8]) + good[offset + 1 :])
            journal = read_journal(run, tolerant=True)
            events = list(journal)
            assert (journal.damage.file, journal.damage.line) == (str(file), good.count(b"\n", 0, offset) + 1)
            assert events == EVENTS[: journal.damage.good_records]
        file.write_bytes(good)


def test_every_cut_is_damage_unless_it_is_within_the_last_record(run):
    for file in files(run):
        good = file.read_bytes()
        last_record = good.rindex(b"\n", 0, -1) + 1 if file == files(run)[-1] else len(good)
        for size in range(len(good)):
            file.write_bytes(good[:size])
            journal = read_journal(run)
            if size > last_record:
                assert list(journal) == EVENTS[:-1] and "incomplete last record" in journal.notices[0]
            else:
                with pytest.raises(JournalDamagedError, match=file.name):
                    list(journal)
        file.write_bytes(good)


@pytest.mark.parametrize("which", [0, 1])
def test_a_removed_segment_is_damage(run, which):
    files(run)[which].unlink()
    with pytest.raises(JournalDamagedError):
        list(read_journal(run))


def test_lines_that_were_moved_repeated_or_removed_are_damage(run):
    file = files(run)[1]
    lines = file.read_bytes().splitlines(keepends=True)
    for order in [*list(itertools.permutations(range(4)))[1:], (0, 1, 1, 2, 3), (0, 1, 3), (0, 1, 2, 3, 3)]:
        file.write_bytes(b"".join(lines[index] for index in order))
        with pytest.raises(JournalDamagedError):
            list(read_journal(run))


def test_random_damage_never_gives_a_wrong_event_or_another_error(run):
    generator = random.Random(0)
    targets = [*files(run), *sorted(Path(run.path, layout.INTERNAL, "leases").iterdir())]
    for _ in range(600):
        file = generator.choice(targets)
        good = file.read_bytes()
        start = generator.randrange(len(good))
        junk = generator.choice(
            [generator.randbytes(generator.randrange(40)), b"\n", b"\0" * 99, b"[" * 9999]
        )
        file.write_bytes(good[:start] + junk + good[start + generator.randrange(60) :])
        journal = read_journal(run, tolerant=True)
        events = list(journal)
        assert events == EVENTS[: len(events)]
        assert journal.damage or len(events) + len(journal.notices) >= len(EVENTS)
        file.write_bytes(good)


def test_an_endless_line_takes_bounded_memory(run, monkeypatch):
    monkeypatch.setattr(cursor, "MAX_LINE_BYTES", 1_000_000)
    with files(run)[1].open("ab") as file:
        file.truncate(10**10)  # Sparse.
    tracemalloc.start()
    try:
        with pytest.raises(JournalDamagedError, match="line 5"):
            list(read_journal(run))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("tail", [b'0badf00d {"e":"Rep', b'0badf00d {"e":"Rep\n', bytes(4096)], ids=len)
def test_a_torn_end_is_told_once_and_the_run_goes_on(run, tail):
    with files(run)[1].open("ab") as file:
        file.write(tail)
    history, notices = write(run, EVENTS[:1])
    assert history == EVENTS and len(notices) == 1
    assert write(run, []) == (EVENTS + EVENTS[:1], [])


def test_a_reader_follows_a_live_run_and_takes_no_offence_at_half_a_line(run):
    journal, writer = read_journal(run), JournalWriter(run)
    assert list(journal) == list(writer.history()) == EVENTS
    for event in EVENTS[:2]:
        writer.append(event)
        writer.flush()
    file = files(run)[-1]
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert (list(journal), journal.notices) == (EVENTS[:1], [])
    file.write_bytes(whole)
    assert (list(journal), list(journal)) == (EVENTS[1:2], [])
    writer.close()


@pytest.mark.parametrize(
    "records",
    [
        [b'{"format":99,"version":"9.0","novelty":1}'],
        [b'{"format":1,"version":"9.0","segment":3,"after":6}', b'{"e":"Novelty","t":1.0}'],
    ],
)
def test_a_newer_format_is_refused_even_by_a_tolerant_reader(run, records, monkeypatch):
    crcs = list(itertools.accumulate(records, lambda crc, record: zlib.crc32(record, crc), initial=0))[1:]
    run.write(
        f"{layout.JOURNAL}/00000003.log",
        b"".join(b"%08x %b\n" % it for it in zip(crcs, records, strict=True)),
    )
    with pytest.raises(NewerFormatError, match=r"trialhead 9\.0.*upgrade"):
        list(read_journal(run, tolerant=True))
    monkeypatch.setenv("TRIALHEAD_ACCEPT_JOURNAL_DAMAGE", "1")
    for _ in range(2):  # The first refusal must not leave the run looking busy.
        with pytest.raises(NewerFormatError):
            JournalWriter(run)


@pytest.mark.parametrize(("which", "offset", "kept"), [(0, -20, 2), (1, 3, 3), (1, -20, 5)])
def test_damage_can_be_accepted_and_what_is_cut_off_is_kept(run, monkeypatch, which, offset, kept):
    file = files(run)[which]
    damaged = bytearray(file.read_bytes())
    damaged[offset] ^= 1
    file.write_bytes(damaged)
    monkeypatch.setenv("TRIALHEAD_ACCEPT_JOURNAL_DAMAGE", "1")
    history, (notice,) = write(run, EVENTS[:1])
    assert history == EVENTS[:kept] and list(read_journal(run)) == history + EVENTS[:1]
    (copy,) = Path(run.path).glob(f"*/damaged-*/{file.name}")
    assert copy.read_bytes() == damaged and str(copy.parent) in notice


def test_a_driver_that_meets_damage_leaves_the_evidence_as_it_is(run):
    files(run)[1].unlink()
    for _ in range(2):
        writer = JournalWriter(run)
        with pytest.raises(JournalDamagedError, match="at least 6 records"):
            list(writer.history())
        writer.close()


def test_a_folder_that_is_no_run_names_the_runs_nearby(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "other")
    for path, first in ((tmp_path / "rnu", run.uri), (tmp_path / "run" / "trial", run.uri), (tmp_path, None)):
        assert not is_run(open_storage(path))
        with pytest.raises(NotARunError) as raised:
            read_journal(open_storage(path))
        assert run.uri in raised.value.nearby and first in (None, raised.value.nearby[0])


def test_a_journal_goes_from_a_disk_to_s3_and_back(run, bucket, tmp_path):
    def copy(source, target):
        for entry in source.list():
            target.write(entry.path, source.read(entry.path))
        return target

    remote = copy(run, open_storage(bucket.uri))
    assert write(remote, EVENTS) == (EVENTS, [])
    assert write(copy(remote, open_storage(tmp_path / "back")), []) == (EVENTS * 2, [])


def test_a_reader_begins_at_a_position_only_while_all_before_it_is_unchanged(run):
    with files(run)[1].open("ab") as file:
        file.write(b"0badf00d {")
    writer, positions = JournalWriter(run), []
    list(writer.history())
    for event in EVENTS:
        writer.tell_position(positions.append)
        writer.append(event)
    writer.close()
    for count, position in enumerate(positions):
        journal = read_journal(run)
        assert journal.skip_to(position) and list(journal) == EVENTS[count:]
    for file in files(run):
        good = file.read_bytes()
        for bad in (good.replace(b"0.1,", b"0.2,", 1), good[:100], b""):
            file.write_bytes(bad)
            journal = read_journal(run)
            assert not journal.skip_to(positions[-1])
            with pytest.raises(JournalDamagedError):
                list(journal)
        file.write_bytes(good)


def test_a_position_on_s3_lies_just_after_what_was_appended(bucket):
    storage, positions = open_storage(bucket.uri), []
    writer = JournalWriter(storage)
    list(writer.history())
    for event in EVENTS[:3]:
        writer.append(event)
        writer.tell_position(positions.append)
    writer.append(EVENTS[3])
    writer.close()
    journal = read_journal(storage)
    assert journal.skip_to(positions[1]) and list(journal) == EVENTS[2:4]
