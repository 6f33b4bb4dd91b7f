"""Small names that Ray exports and that nothing here needs for itself."""

from __future__ import annotations

# Templates for the errors of users' own searchers, with the fields that Ray's have.
UNDEFINED_METRIC_MODE = "{cls} has metric={metric} and mode={mode}. Give both, to it or in TuneConfig."
UNDEFINED_SEARCH_SPACE = "{cls} has no search space. Give it `{space}`, or give Tuner a param_space."
UNRESOLVED_SEARCH_SPACE = "{cls} got Tune's domains in `{par}`. Give those to Tuner as param_space instead."


def _in_ray_train_worker() -> bool:
    """Ray Data asks this to choose a device for its batches."""
    from trialhead._worker import session

    active = session.current()
    return active is not None and not getattr(active.program, "is_trial", False)
