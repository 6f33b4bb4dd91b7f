"""What a worker can ask about itself and its run."""

from __future__ import annotations

from typing import Any, NoReturn

from trialhead._model.messages import Ask, PreemptionQuery
from trialhead._worker.session import Session
from trialhead._worker.workspace import StorageContext
from trialhead.train._run.program import active_session
from trialhead.train.errors import PreemptionInfo


class TrainContext:
    """A worker's place in its run. `train.get_context()` returns it."""

    def __init__(self, session: Session) -> None:
        self._session, self._ranks = session, session.launch.ranks

    def get_experiment_name(self) -> str:
        """The run's name."""
        return self._session.launch.run_name

    def get_world_size(self) -> int:
        """The number of workers in this attempt."""
        return self._ranks.world_size

    def get_world_rank(self) -> int:
        """This worker's number among all workers, from 0."""
        return self._ranks.world_rank

    def get_local_rank(self) -> int:
        """This worker's number among the workers on its node."""
        return self._ranks.local_rank

    def get_local_world_size(self) -> int:
        """The number of workers on this node."""
        return self._ranks.local_world_size

    def get_node_rank(self) -> int:
        """This node's number among the nodes that have workers."""
        return self._ranks.node_rank

    def get_storage(self) -> StorageContext:
        """Where the run is stored."""
        return StorageContext(self._session)

    def get_metadata(self) -> NoReturn:
        """Refused. Pass values in `train_loop_config`."""
        raise DeprecationWarning("get_metadata is not part of Train V2. Pass values in train_loop_config.")

    def get_trial_name(self) -> NoReturn:
        """Refused. Ask `tune.get_context()` in the trial."""
        _refuse_trial_getter("get_trial_name")

    def get_trial_id(self) -> NoReturn:
        """Refused. Ask `tune.get_context()` in the trial."""
        _refuse_trial_getter("get_trial_id")

    def get_trial_resources(self) -> NoReturn:
        """Refused. Ask `tune.get_context()` in the trial."""
        _refuse_trial_getter("get_trial_resources")

    def get_trial_dir(self) -> NoReturn:
        """Refused. Ask `tune.get_context()` in the trial."""
        _refuse_trial_getter("get_trial_dir")


def get_context() -> TrainContext:
    """Returns this worker's ranks and the run's name. It works only inside a training loop."""
    session = active_session("get_context")
    if session.program.is_trial:
        raise DeprecationWarning("This is a Tune trial, not a Train worker. Call tune.get_context() here.")
    return TrainContext(session)


def get_preemption_info() -> PreemptionInfo | None:
    """Whether a rank has had a preemption notice. If so, save now: the gang restarts at its next checkpoint.

    Every rank's nth call gets the same answer, so ranks that call it equally often act on it together.
    """
    notice = active_session("get_preemption_info").link.call(Ask(PreemptionQuery()))
    return None if notice is None else PreemptionInfo(notice["deadline_ms"], notice["nodes"])


def get_dataset_shard(dataset_name: str | None = None) -> Any:
    """Returns this rank's part of one of the trainer's `datasets`, as a `DatasetShard`.

    Args:
        dataset_name: Its key in `datasets`. It may be left out if there is only one.
    """
    session = active_session("get_dataset_shard")
    datasets = getattr(session.program, "datasets", None)
    if datasets is None:
        raise KeyError(f"There is no data set {dataset_name!r}. Give the trainer datasets={{name: data}}.")
    return datasets.shard(session, dataset_name)


def _refuse_trial_getter(name: str) -> NoReturn:
    raise DeprecationWarning(
        f"{name} belongs to Tune. Call tune.get_context().{name}() in the trial, and pass the value on in "
        "train_loop_config."
    )
