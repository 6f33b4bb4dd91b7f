"""`DataConfig`, and the split of a trainer's data sets among its ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from trialhead.train.config import check_ours
from trialhead.train.data._sources import table_of
from trialhead.train.data._tables import Table
from trialhead.train.data.shard import DatasetShard

if TYPE_CHECKING:
    from trialhead._worker.session import Session


@dataclass
class DataConfig:
    """Which of the trainer's `datasets` are split among the workers. Each worker gets the others whole.

    Args:
        datasets_to_split: Their names, or "all".
        execution_options: Refused. Set them on the Ray Data set itself.
        enable_shard_locality: Has no effect: a worker always reads its rows from its own node.
    """

    datasets_to_split: Literal["all"] | list[str] = "all"
    execution_options: Any = None
    enable_shard_locality: bool = True

    def __post_init__(self) -> None:
        names = self.datasets_to_split
        listed = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
        if not listed and names != "all":
            raise TypeError(f"datasets_to_split is {names!r}. Give 'all' or a list of names.")
        if self.execution_options is not None:
            raise ValueError(
                "execution_options is not supported: trialhead runs no data pipeline. For a Ray Data set, "
                "set dataset.context.execution_options instead."
            )

    def __init_subclass__(cls) -> None:
        if "configure" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.configure would never be called. To split in your own way, give "
                "DataConfig(datasets_to_split=[]) and pick rows in the loop by get_world_rank()."
            )


@dataclass
class PreparedDatasets:
    """The data sets as every worker is sent them: unsplit, since each attempt may have other workers."""

    tables: dict[str, Table]
    split: frozenset[str]

    def shard(self, session: Session, name: str | None) -> DatasetShard:
        if name is None and len(self.tables) == 1:
            (name,) = self.tables
        if name is None or name not in self.tables:
            raise KeyError(f"There is no data set {name!r}. Ask for one of {list(self.tables)}.")
        table, ranks = self.tables[name], session.launch.ranks
        if name not in self.split:
            return DatasetShard(table, range(len(table)))
        if len(table) < ranks.world_size:
            raise ValueError(
                f"Data set {name!r} has {len(table)} rows, too few to split among {ranks.world_size} "
                "workers. Use fewer workers, or leave it out of DataConfig(datasets_to_split=[...])."
            )
        return DatasetShard(table, range(ranks.world_rank, len(table), ranks.world_size))


def prepare_datasets(datasets: Mapping[str, Any], config: DataConfig | None) -> PreparedDatasets:
    config = DataConfig() if config is None else config
    check_ours("dataset_config", config, DataConfig)
    split = frozenset(datasets if config.datasets_to_split == "all" else config.datasets_to_split)
    if unknown := sorted(split.difference(datasets)):
        raise ValueError(f"datasets_to_split names {unknown}, but the data sets are {list(datasets)}.")
    return PreparedDatasets({name: table_of(name, data) for name, data in datasets.items()}, split)
