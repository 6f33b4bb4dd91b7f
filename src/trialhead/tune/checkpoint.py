from trialhead import _checkpoints as checkpoints


class Checkpoint(checkpoints.Checkpoint):
    """A folder of files that a trial can resume from. Tune accepts Train's checkpoints too."""
