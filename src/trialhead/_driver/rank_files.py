"""Makes one checkpoint of the files that several ranks store."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._checkpoints import merge_manifests, ranks
from trialhead._checkpoints.claims import Settlement, settle
from trialhead._core.state import StoredCheckpoint
from trialhead._driver.gang import Gang
from trialhead._model import messages as m
from trialhead._model.layout import METADATA_FILE
from trialhead._model.specs import Reason, StoredFile
from trialhead._model.units import count_of

MAX_NAMED = 4


def settle_claims(claims: dict[int, tuple[int, m.Claim]]) -> Iterator[tuple[tuple[int, int], Settlement]]:
    """Each rank's call, with its answer."""
    for folder in {claim.folder for _, claim in claims.values()}:
        files = {rank: claim.files for rank, (_, claim) in claims.items() if claim.folder == folder}
        for rank, settlement in settle(files).items():
            yield (rank, claims[rank][0]), settlement


def manifest_of(stored: dict[int, m.Stored], by_user: bool) -> tuple[tuple[StoredFile, ...], str | None]:
    """The checkpoint's files, and its folder if the user's own upload chose one."""
    by_rank = [stored[rank] for rank in sorted(stored)]
    # Where users' own uploads went to different folders, the lowest rank's is the checkpoint.
    path = next(filter(None, (message.path for message in by_rank)), None)
    files = merge_manifests(message.files for message in by_rank if message.path == path)
    if by_user:  # A rank that finished early may have listed another's temporary files.
        *_, last = (message for message in stored.values() if message.path == path)
        names = {file.path for file in last.files}
        files = tuple(file for file in files if file.path in names or file.digest)
    return files, path


def how_ranks_differ(checkpoint: StoredCheckpoint, stored: dict[int, m.Stored], gang: Gang) -> m.Note | None:
    if len(stored) < 2:
        return None
    paths = (stored[rank].path for rank in sorted(stored))
    if other := next((path for path in paths if path and path != checkpoint.path), None):
        message = (
            f"Ranks stored one report's checkpoint in different folders. Only {checkpoint.path} counts, "
            f"and get_checkpoint() gives no rank what is in {other}. Have them all name one folder."
        )
        return m.Note("warning", Reason("rank-folders-differ", message))
    if apart := {ranks.name_of(file.path) for file in checkpoint.files if ranks.is_apart(file.path)}:
        names = sorted(apart - {""}) or [METADATA_FILE]
        more = f" and {count_of(len(names) - MAX_NAMED, 'more name')}" * (len(names) > MAX_NAMED)
        message = (
            f"Ranks saved different files as {', '.join(names[:MAX_NAMED])}{more}, and all are kept.\n"
            f"The lowest rank's has the name, and the others are in the checkpoint's {ranks.RANKS}/. "
            f"In a gang of {len(gang.reservation.slots)}, each rank gets its own back from "
            "get_checkpoint(). A gang of another size gets the lowest rank's."
        )
        return m.Note("info", Reason("rank-files-differ", message, {"files": names[:MAX_NAMED]}))
    return None
