from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead.train._run.program import active_session
from trialhead.train.collective import broadcast_from_rank_zero
from trialhead.train.context import get_context
from trialhead.train.lightning._base_callback import ScoreTracker, ends_epoch, scores_of_all_ranks
from trialhead.train.lightning._library import pl
from trialhead.train.reporting import CheckpointUploadMode, report
from trialhead.train.validation import ValidationTaskConfig


class RayTrainReportCallback(ScoreTracker):
    """Reports Lightning's checkpoint after each epoch, and after each validation within one.

    With it go `epoch`, `step` and the logged metrics, except those that were logged for earlier weights.

    Args:
        checkpoint_upload_mode: SYNC, the default, or ASYNC, as in `train.report`.
        validation: Whether the trainer's `ValidationConfig` runs on each checkpoint, as in `train.report`.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: bool | ValidationTaskConfig = False,
    ) -> None:
        super().__init__()
        self._mode = CheckpointUploadMode(checkpoint_upload_mode or CheckpointUploadMode.SYNC)
        if self._mode is CheckpointUploadMode.NO_UPLOAD:
            raise ValueError(
                "This callback saves to a temporary folder, so it must upload. Use SYNC or ASYNC."
            )
        self._validation = validation
        self._of_all_ranks: dict[str, float] = {}

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        super().on_train_batch_start(trainer, *args)
        self._of_all_ranks = {}

    def _validation_ended(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn != "fit":
            return
        if trainer.world_size > 1:
            session = active_session("lightning.RayTrainReportCallback")
            self._of_all_ranks = scores_of_all_ranks(trainer, session)
        if not ends_epoch(trainer):
            self._report(trainer)

    def _epoch_ended(self, trainer: pl.Trainer) -> None:
        self._report(trainer)

    def _report(self, trainer: pl.Trainer) -> None:
        metrics = self._current_scores(trainer) | self._of_all_ranks
        metrics |= {"epoch": trainer.current_epoch, "step": trainer.global_step}
        # FSDP makes every rank write to rank 0's path, so all use that one, each on its own node.
        name = f"trialhead-lightning-{os.urandom(8).hex()}"
        folder = broadcast_from_rank_zero(os.path.join(tempfile.gettempdir(), name))
        os.makedirs(folder, mode=0o700, exist_ok=True)
        path, context = os.path.join(folder, self.CHECKPOINT_NAME), get_context()
        handed_over = False
        try:
            trainer.save_checkpoint(path, weights_only=False)
            sharded = os.path.isdir(path)
            uploads = (context.get_local_rank() if sharded else context.get_world_rank()) == 0
            report(
                metrics,
                Checkpoint.from_directory(folder) if uploads else None,
                checkpoint_upload_mode=self._mode,
                validation=self._validation if uploads else False,
            )
            handed_over = self._mode is CheckpointUploadMode.ASYNC and os.path.exists(path)
        finally:
            if not handed_over and context.get_local_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
