"""Where a run keeps its own files, relative to its folder."""

INTERNAL = "_trialhead"
JOURNAL = f"{INTERNAL}/journal"
OBJECTS = f"{INTERNAL}/objects"  # The files of opaque values, by digest.
CACHE = f"{INTERNAL}/cache"  # Makes a long run quick to open. It may be deleted at any time.
INBOX = f"{INTERNAL}/inbox"
PARENTS = f"{INTERNAL}/parents"  # Copies of the checkpoints that continued trials began from.
LOGS = f"{INTERNAL}/logs"
METADATA_FILE = ".metadata.json"  # In a checkpoint; users may change it, so manifests leave it out.
MARKER = ".validate_storage_marker"  # A worker that can't see it doesn't share the driver's storage.


def object_path(digest: str) -> str:
    """A digest ends with its file's type, unless that is a pickle."""
    return f"{OBJECTS}/{digest}" if "." in digest else f"{OBJECTS}/{digest}.pkl"


def inbox_of(driver: int, started_at: float) -> str:
    """Each driver has its own, so that none finds what was meant for an earlier one."""
    return f"{INBOX}/{driver}-{int(started_at * 1000)}"


def request_paths(inbox: str, number: int) -> tuple[str, str]:
    """A request, and the file that says whether the driver took it or its sender withdrew it first."""
    return f"{inbox}/{number:06d}.json", f"{inbox}/{number:06d}.fate"


def sweep_address(run: str, number: int) -> str:
    """Names one of the sweeps in a run's folder, from 1. No such folder exists."""
    return f"{run}/sweep-{number}"
