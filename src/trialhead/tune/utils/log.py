"""Names for the levels of `RunConfig(verbose=)`."""

import enum


class Verbosity(enum.IntEnum):
    """The levels of `RunConfig(verbose=)`, from the quietest."""

    V0_MINIMAL = 0
    V1_EXPERIMENT = 1
    V2_TRIAL_NORM = 2
    V3_TRIAL_DETAILS = 3
