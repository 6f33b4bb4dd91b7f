"""How ranks agree on who stores what, so that no file overwrites another and equal files are stored once.

Each rank claims its files by name and size. Only those that tie with another rank's are read: first a
sample, which tells most shards apart, and then all of the file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from trialhead._checkpoints.ranks import Names
from trialhead._storage import Entry, Storage, map_in_threads
from trialhead._storage.base import CHUNK_BYTES

SAMPLE_BYTES = 1 << 16


class Content(NamedTuple):
    """What is known so far of a file."""

    size: int
    digest: bytes = b""
    is_whole: bool = False  # The digest covers every byte.


class Settlement(Struct):
    """The answer to one rank's claim."""

    tied: list[str] = []  # Names to read further. Until no rank has any, every rank claims again.
    is_final: bool = False
    duplicates: set[str] = set()  # A lower rank stores the same bytes.
    apart: dict[str, int] = {}  # Its files that don't get their name, with the rank that stores each.
    differing: dict[str, set[int]] = {}  # All names that some rank doesn't get, with their files' sizes.
    is_empty: bool = False  # No rank has a file.


class Peers(NamedTuple):
    """The other ranks that have files for a checkpoint."""

    claim: Callable[[str, dict[str, Content]], Settlement]  # Takes a folder of the run. Waits for them all.
    are_higher: bool = False  # Then this rank's files get their names, whatever the others claim.


def settle(claims: Mapping[int, Mapping[str, Content]]) -> dict[int, Settlement]:
    """By rank. The outcome doesn't depend on the order in which the claims came."""
    savers: dict[tuple[str, Content], list[int]] = {}
    for rank in sorted(claims):
        for file in claims[rank].items():
            savers.setdefault(file, []).append(rank)
    if ties := {file for file, ranks in savers.items() if len(ranks) > 1 and not file[1].is_whole}:
        return {rank: Settlement([it[0] for it in claims[rank].items() if it in ties]) for rank in claims}
    differing: dict[str, set[int]] = {}
    answers = {rank: Settlement(is_final=True, is_empty=not savers) for rank in claims}
    names = Names()
    for (name, _), ranks in savers.items():
        for rank in ranks[1:]:
            answers[rank].duplicates.add(name)
        if names.fits(name):
            names.add(name)
            continue
        differing[name] = set()
        for rank in ranks:
            answers[rank].apart[name] = ranks[0]
    for name, content in savers:
        if name in differing:
            differing[name].add(content.size)
    for answer in answers.values():
        answer.differing = differing
    return answers


def agree(peers: Peers, folder: str, source: Storage, files: Mapping[str, Entry]) -> Settlement:
    """One rank's side of `settle`."""
    known = {name: Content(entry.size) for name, entry in files.items()}

    def read(name: str) -> None:
        try:
            known[name] = _read_further(source, files[name].path, known[name])
        except FileNotFoundError:  # Whoever copies it will say so.
            del known[name]

    while not (answer := peers.claim(folder, known)).is_final:
        map_in_threads(read, answer.tied, source.transfers)
    return answer


def _read_further(source: Storage, path: str, known: Content) -> Content:
    import hashlib

    digest = hashlib.sha256()  # Not the manifest's CRC, which is blind to data that carries its own CRC.
    is_whole = bool(known.digest) or known.size <= 3 * SAMPLE_BYTES
    with source.open(path) as stream:
        if is_whole:
            while chunk := stream.read(CHUNK_BYTES):
                digest.update(chunk)
        else:
            for start in (0, known.size // 2, known.size - SAMPLE_BYTES):
                stream.seek(start)
                digest.update(stream.read(SAMPLE_BYTES))
    return Content(known.size, digest.digest(), is_whole)
