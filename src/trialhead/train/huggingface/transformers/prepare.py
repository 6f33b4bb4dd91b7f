"""Lets a Transformers `Trainer` read batches from `train.get_dataset_shard`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from trialhead.train._run.program import active_session
from trialhead.train.data import Batches, DatasetShard
from trialhead.train.huggingface.transformers._evaluation import as_one_process, loader_of_all_rows

_T = TypeVar("_T")


def prepare_trainer(trainer: _T) -> _T:
    """Returns the same trainer, which now takes `iter_torch_batches(...)` and evaluates each row once.

    Args:
        trainer: A Transformers `Trainer` that was made inside the training loop.
    """
    theirs: Any = trainer
    workers = active_session("huggingface.transformers.prepare_trainer").launch.ranks.world_size
    if theirs.args.world_size != workers:
        raise RuntimeError(
            f"The run has {workers} workers, but the trainer counts {theirs.args.world_size}, so each would "
            "train a model of its own. Create TrainingArguments inside the loop of a TorchTrainer."
        )
    if not isinstance(trainer, _ReadsShards):
        theirs.__class__ = type(type(trainer).__name__, (_ReadsShards, type(trainer)), {})
    return trainer


class _ReadsShards:
    args: Any
    train_dataset: Any
    eval_dataset: Any

    def get_train_dataloader(self) -> Any:
        if _is_batches(self.train_dataset):
            return _Loader(self.train_dataset)
        return super().get_train_dataloader()  # type: ignore[misc]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if _is_batches(data):
            return loader_of_all_rows(data, self.args)
        return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_batches(test_dataset):
            return loader_of_all_rows(test_dataset, self.args)
        return super().get_test_dataloader(test_dataset)  # type: ignore[misc]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with as_one_process(self, dataloader):
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]


class _Stream(IterableDataset[Any]):
    """The batches as a data set without a length, which the trainer would take for a number of examples."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class _Loader(DataLoader[Any]):
    """Passes the batches on as they are. Accelerate must not see it, or it would split them again."""

    def __init__(self, batches: Batches) -> None:
        super().__init__(_Stream(batches), batch_size=None, collate_fn=lambda batch: batch)
        self._length = len(batches)

    def __len__(self) -> int:
        return self._length


def _is_batches(data: Any) -> bool:
    if isinstance(data, DatasetShard):
        raise TypeError("The trainer was given a shard. Give it shard.iter_torch_batches(batch_size=...).")
    if not isinstance(data, Batches):
        return False
    if not len(data):
        raise ValueError(
            "The shard has fewer rows than one batch, and drop_last drops them. Lower batch_size."
        )
    return True
