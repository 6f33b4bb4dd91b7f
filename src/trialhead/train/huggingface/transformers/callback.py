from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, TypeVar

from transformers.trainer_callback import TrainerCallback

from trialhead._checkpoints import Checkpoint
from trialhead._model.messages import Ranks
from trialhead.train._run.program import active_session
from trialhead.train.collective import barrier, broadcast_from_rank_zero
from trialhead.train.reporting import report

_T = TypeVar("_T")


class RayTrainReportCallback(TrainerCallback):
    """Reports each save, with the files under `checkpoint/` and what was logged at that very step.

    An evaluation at another step gets a row with no checkpoint, as does a training loss of an earlier step.
    """

    CHECKPOINT_NAME = "checkpoint"
    _read = 0  # How much of the log has been reported.
    _evaluated = _save_waits = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._read, self._evaluated, self._save_waits = len(state.log_history), False, False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # An epoch's evaluation comes after its last step's save, and would be too late for the report.
        ends_epoch = state.global_step >= state.max_steps or float(state.epoch).is_integer()
        if control.should_save and ends_epoch and args.eval_strategy == "epoch":
            control.should_save, self._save_waits = False, True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= self._save_waits
        self._save_waits = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._evaluated = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._evaluated:  # Only now is it certain that these weights won't be saved.
            self._report(state, None)

    on_train_end = on_step_begin

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}")
        files = _files_to_upload(saved)
        if not files:
            self._report(state, None)
            return
        with tempfile.TemporaryDirectory(prefix=".report-", dir=args.output_dir) as folder:
            for name in files:
                _link(saved / name, Path(folder, self.CHECKPOINT_NAME, name))
            self._report(state, Checkpoint.from_directory(folder))

    def _report(self, state: Any, checkpoint: Checkpoint | None) -> None:
        earlier: dict[str, Any] = {}
        now = {"epoch": state.epoch, "step": state.global_step}
        for entry in state.log_history[self._read :]:
            (now if entry.get("step") == state.global_step else earlier).update(entry)
        self._read, self._evaluated = len(state.log_history), False
        # Rank 0 decides, since the ranks must report equally often, and may log different things.
        if _from_rank_zero(not earlier.keys() <= now.keys()):
            report(earlier)
        report(now, checkpoint)


def _from_rank_zero(value: _T) -> _T:
    return broadcast_from_rank_zero(value) if _ranks().world_size > 1 else value


def _ranks() -> Ranks:
    return active_session("huggingface.transformers.RayTrainReportCallback").launch.ranks


def _files_to_upload(saved: Path) -> list[str]:
    """All of rank 0's files, or those of this rank that rank 0 doesn't see, such as its random state."""
    ranks = _ranks()
    if ranks.world_size > 1:
        barrier()
    files = [str(path.relative_to(saved)) for path in saved.rglob("*") if path.is_file()]
    if ranks.world_rank == 0 and not files:
        raise FileNotFoundError(f"The trainer should have saved a checkpoint in {saved}, which holds none.")
    taken = _from_rank_zero(set(files))
    return [name for name in files if ranks.world_rank == 0 or name not in taken]


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)  # Spares a copy of the whole model.
    except OSError:
        shutil.copyfile(source, target)
