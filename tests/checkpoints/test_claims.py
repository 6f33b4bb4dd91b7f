"""Ranks that store into one folder, each on a thread."""

import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from trialhead._checkpoints import claims
from trialhead._storage import open_storage


def agreed_by(sources):
    """Every rank's settlement, and the number of rounds that it took."""
    made, answers, rounds = {}, {}, []

    def answer_all():
        rounds.append(answers.update(claims.settle(made)))

    barrier = threading.Barrier(len(sources), answer_all)

    def take_part(rank):
        def claim(folder, files):
            made[rank] = files
            barrier.wait(60)
            return answers[rank]

        source = open_storage(sources[rank])
        return claims.agree(claims.Peers(claim), "c", source, {entry.path: entry for entry in source.list()})

    with ThreadPoolExecutor(len(sources)) as pool:
        return list(pool.map(take_part, range(len(sources)))), len(rounds)


def folders_with(tmp_path, contents):
    for rank, files in enumerate(contents):
        (tmp_path / str(rank)).mkdir(parents=True)
        for name, data in files.items():
            (tmp_path / str(rank) / name).write_bytes(data)
    return [tmp_path / str(rank) for rank in range(len(contents))]


LARGE = bytes(10 * claims.SAMPLE_BYTES)


def with_crc(data):
    return data + zlib.crc32(data).to_bytes(4, "little")


@pytest.mark.parametrize(
    ("first", "second", "rounds"),
    [
        pytest.param(LARGE, LARGE + b"x", 1, id="sizes differ: nothing is read"),
        pytest.param(LARGE + b"x", LARGE + b"y", 2, id="samples differ"),
        pytest.param(
            LARGE + b"x" + 2 * LARGE, LARGE + b"y" + 2 * LARGE, 3, id="one byte outside the samples"
        ),
        pytest.param(with_crc(b"a"), with_crc(b"b"), 2, id="equal CRCs"),
    ],
)
def test_files_are_read_only_as_far_as_it_takes_to_tell_them_apart(tmp_path, first, second, rounds):
    answers, taken = agreed_by(folders_with(tmp_path, [{"f": first}, {"f": second}]))
    assert [(it.apart, it.duplicates) for it in answers] == [({}, set()), ({"f": 1}, set())]
    assert taken == rounds


def test_each_content_is_stored_once_and_the_lowest_ranks_has_the_name(tmp_path):
    for seed in range(30):
        rng = random.Random(seed)
        contents = [
            {name: rng.choice([b"", b"1", b"2", b"33"]) for name in "abc" if rng.random() < 0.7}
            for _ in range(rng.randint(2, 5))
        ]
        answers, _ = agreed_by(folders_with(tmp_path / str(seed), contents))
        for rank, files in enumerate(contents):
            for name, data in files.items():
                savers = [other for other, theirs in enumerate(contents) if name in theirs]
                holder = min(other for other in savers if contents[other][name] == data)
                assert answers[rank].apart.get(name) == (None if holder == savers[0] else holder)
                assert (name in answers[rank].duplicates) == (holder != rank)
