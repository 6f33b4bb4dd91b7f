"""Opens a run, live or finished, and says what came of it."""

from trialhead._history.errors import TrialError, error_of
from trialhead._history.history import History
from trialhead._history.reader import open_run

__all__ = ["History", "TrialError", "error_of", "open_run"]
