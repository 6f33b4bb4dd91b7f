"""A learner's loop: sample, update, publish, evaluate, report."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from trialhead import train
from trialhead.rl._episodes import metrics
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._episodes.log import EpisodeLog
from trialhead.rl._learning import saving
from trialhead.rl._learning.learner import Learner
from trialhead.rl._notes import note
from trialhead.rl._rollouts.agreement import check_agreement
from trialhead.rl._rollouts.placement import Rollouts
from trialhead.rl._rollouts.prompts import PromptBatches
from trialhead.rl._rollouts.runner import RolloutRequest
from trialhead.rl._spec import RunSpec

_FIRST_COLUMNS = ("reward", "kl", "entropy", "tokens_per_s", "eval_reward")
_PRINT_EVERY = 10


class Loop:
    def __init__(
        self,
        spec: RunSpec,
        learner: Learner,
        rollouts: Rollouts,
        chat: Chat,
        progress: saving.Progress,
        usable_rows: tuple[Sequence[int], Sequence[int]],
    ) -> None:
        self._spec, self._learner, self._rollouts, self._chat = spec, learner, rollouts, chat
        self._progress, self._eval_rows = progress, usable_rows[1]
        self._evaluation: dict[str, float] = {}
        self._prompts = PromptBatches(spec, rollouts, usable_rows[0], progress.position)
        self._log = EpisodeLog(spec, chat, progress.step)
        self._first_step = progress.step + 1
        self._is_first = train.get_context().get_world_rank() == 0

    def run(self, has_model: bool) -> None:
        """`has_model` says whether the checkpoint that it resumes from has what a final one must have."""
        spec, progress = self._spec, self._progress
        self._rollouts.publish(progress.step)
        if self._is_finished():
            self._finish(has_model, is_evaluated=False)
        else:
            self._evaluate()  # On resuming too, since eval_dataset or the reward may have changed.
            if self._is_finished():
                self._finish(has_model, is_evaluated=True)
        while not self._is_finished():
            measured = self._step()
            save = progress.step % spec.checkpoint_every == 0 or self._is_finished()
            # After a notice there may be no time for an evaluation. The next attempt starts with one.
            is_preempted = train.get_preemption_info() is not None
            if not is_preempted and (save or progress.step % spec.evaluation.every == 0):
                self._evaluate()
                is_preempted = train.get_preemption_info() is not None
            self._report(measured, save or is_preempted or self._is_finished())
        self._rollouts.close()

    def _finish(self, has_model: bool, is_evaluated: bool) -> None:
        """No step is left. If the last one's checkpoint was not made as a final one, it is made again."""
        step, row = self._progress.step, train.get_all_reported_checkpoints()[-1].metrics
        if has_model and row.get("eval_step", step) == step:
            message = (
                f"The run of this name had finished at step {step}, so nothing was trained. To go on, raise "
                "steps or stop_at. To start afresh, give a new RunConfig(name=...)."
            )
            note("info", "rl-already-finished", message)
            return
        if not is_evaluated:
            self._evaluate()
        self._report(row, save=True)

    def _is_finished(self) -> bool:
        step = self._progress.step
        return (step > 0 and self._log.reached_target) or step >= self._spec.algorithm.steps

    def _step(self) -> dict[str, Any]:
        step, began = self._progress.step + 1, time.perf_counter()
        groups, sampled = self._prompts.take(step)
        sampled_at = time.perf_counter()
        played = self._log.of_step(sampled, step)
        if step == self._first_step:
            check_agreement(self._spec, self._learner, sampled)
        self._rollouts.sleep()
        logged_at = time.perf_counter()
        learned = self._learner.update(groups, step)
        updated_at = time.perf_counter()
        self._rollouts.publish(step)
        self._progress.step, self._progress.position = step, self._prompts.position
        ended = time.perf_counter()
        tokens = sum(episode.sampled_tokens for episode in metrics.episodes_of(sampled))
        return {
            "step": step,
            **played,
            **learned,
            "tokens_per_s": tokens / (ended - began),
            "staleness": step - 1 - min(group.version for group in sampled),
            "prompts_seen": self._prompts.position,
            "rollout_wait_s" if self._spec.rollout_workers else "sample_s": sampled_at - began,
            "update_s": updated_at - logged_at,
            "sync_s": ended - updated_at,
        }

    def _evaluate(self) -> None:
        if not self._eval_rows:
            return
        settings, step = self._spec.evaluation, self._progress.step
        temperature = settings.temperature
        if temperature is None:
            temperature = self._spec.algorithm.temperature if settings.samples > 1 else 0.0
        request = RolloutRequest(
            tuple(enumerate(self._eval_rows)), settings.samples, temperature, evaluating=True
        )
        groups = self._rollouts.submit(request)()
        self._evaluation = {**self._log.of_evaluation(groups, step), "eval_step": step}

    def _report(self, measured: dict[str, Any], save: bool) -> None:
        """Each row repeats the latest evaluation, since a scheduler needs its metric in every one."""
        spec, progress, step = self._spec, self._progress, self._progress.step
        row = {**measured, **self._evaluation}
        if save and row.get("eval_step") != step:  # A checkpoint must not rank by other weights' score.
            row |= dict.fromkeys(self._evaluation)
        row = {**{name: row[name] for name in _FIRST_COLUMNS if name in row}, **row}
        if self._is_first and (step == 1 or step % _PRINT_EVERY == 0 or self._is_finished()):
            for sample in row["samples"]:
                print("step {}, reward {reward:g}: {prompt!r} -> {completion!r}".format(step, **sample))
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch_folder("rl-checkpoint-")) if save else None
            if folder:
                saving.save(folder, spec, self._learner, self._chat, progress, self._is_finished())
            train.report(
                row if self._is_first else {}, train.Checkpoint.from_directory(folder) if folder else None
            )


def scratch_folder(prefix: str) -> tempfile.TemporaryDirectory[str]:
    """In the engine's own, which is removed even if this worker is killed."""
    if parent := os.environ.get("TRIALHEAD_SCRATCH"):
        os.makedirs(parent, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent)
