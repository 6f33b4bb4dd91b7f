"""Splits a trainer's `datasets` among its workers."""

from trialhead.train.data.config import DataConfig
from trialhead.train.data.shard import Batches, DatasetShard

__all__ = ["Batches", "DataConfig", "DatasetShard"]
