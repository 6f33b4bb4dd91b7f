"""Lets a checkpoint from the middle of an epoch go on with the rows that the epoch has not seen."""

from __future__ import annotations

from typing import Any

from trialhead.train.lightning._library import set_sampler_epoch


def skip_batches_done(trainer: Any) -> None:
    """Lightning would read the epoch's first batches again, and never its last."""
    loop = trainer.fit_loop
    progress, fetcher = loop.epoch_loop.batch_progress, loop._data_fetcher
    done = progress.current.processed
    if not loop.restarting or progress.is_last_batch or not 0 < done < trainer.num_training_batches:
        return
    loaders = loop._combined_loader.flattened
    keeps_its_place = any(hasattr(loader, "load_state_dict") for loader in loaders)
    if keeps_its_place or (trainer.datamodule and trainer.datamodule.state_dict()):
        return
    for loader in loaders:
        set_sampler_epoch(loader, loop.epoch_progress.current.processed)
    iter(fetcher)  # From the start, so that a second callback skips no further.
    for _ in range(done):
        next(fetcher, None)
    fetcher.fetched = max(fetcher.fetched - done, 0)  # Lightning adds them itself.
