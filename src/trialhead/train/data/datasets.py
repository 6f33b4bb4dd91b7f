"""Checks the trainer's data sets in the driver, and picks each rank's rows in the worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trialhead.train.config import check_ours
from trialhead.train.data.config import DataConfig
from trialhead.train.data.shard import DatasetShard
from trialhead.train.data.sources import table_of
from trialhead.train.data.tables import Table

if TYPE_CHECKING:
    from trialhead._worker.session import Session


@dataclass
class PreparedDatasets:
    """Whole, since the number of workers may differ from one attempt to the next."""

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
