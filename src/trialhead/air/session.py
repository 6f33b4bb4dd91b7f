"""The oldest way to report, and to learn where the code runs. It works in a trial and in a training loop."""

from trialhead import train, tune
from trialhead.train import get_checkpoint, get_dataset_shard, report

__all__ = [
    "get_checkpoint", "get_dataset_shard", "get_experiment_name", "get_local_rank", "get_local_world_size",
    "get_node_rank", "get_trial_dir", "get_trial_id", "get_trial_name", "get_trial_resources",
    "get_world_rank", "get_world_size", "report",
]  # fmt: skip

_trial = tune.get_context()
get_experiment_name = _trial.get_experiment_name
get_trial_dir, get_trial_id, get_trial_name = _trial.get_trial_dir, _trial.get_trial_id, _trial.get_trial_name
get_trial_resources = _trial.get_trial_resources


def get_local_rank() -> int:
    """This worker's number among the workers on its node."""
    return train.get_context().get_local_rank()


def get_local_world_size() -> int:
    """The number of workers on this node."""
    return train.get_context().get_local_world_size()


def get_node_rank() -> int:
    """This node's number among the nodes that have workers."""
    return train.get_context().get_node_rank()


def get_world_rank() -> int:
    """This worker's number among all workers, from 0."""
    return train.get_context().get_world_rank()


def get_world_size() -> int:
    """The number of workers."""
    return train.get_context().get_world_size()
