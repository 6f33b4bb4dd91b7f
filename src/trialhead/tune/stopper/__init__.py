"""Stoppers end a trial, or the whole run, by a rule of their own. Pass one as `RunConfig(stop=...)`."""

from trialhead.tune.stopper.limits import MaximumIterationStopper, TimeoutStopper
from trialhead.tune.stopper.plateau import ExperimentPlateauStopper, TrialPlateauStopper
from trialhead.tune.stopper.stopper import CombinedStopper, FunctionStopper, NoopStopper, Stopper

__all__ = [
    "CombinedStopper", "ExperimentPlateauStopper", "FunctionStopper", "MaximumIterationStopper",
    "NoopStopper", "Stopper", "TimeoutStopper", "TrialPlateauStopper",
]  # fmt: skip
