"""What a user sees while a run goes on: in a terminal, in a notebook or in a log."""

from trialhead._present.progress.progress import Progress, make_progress

__all__ = ["Progress", "make_progress"]
