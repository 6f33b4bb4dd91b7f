"""Builds what one rank needs for its role, and runs it."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist

from trialhead import train
from trialhead.rl import _models
from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._episodes.chat import load_chat
from trialhead.rl._generators.create import create_generator
from trialhead.rl._learning import saving
from trialhead.rl._learning.learner import Learner
from trialhead.rl._notes import note
from trialhead.rl._planning.devices import settle_in_gang
from trialhead.rl._planning.sizes import prompt_limit
from trialhead.rl._ranks import Ranks
from trialhead.rl._rollouts.placement import ColocatedRollouts, RemoteRollouts, Rollouts, RolloutWorker
from trialhead.rl._rollouts.runner import EpisodeRunner
from trialhead.rl._spec import RunSpec
from trialhead.rl._worker.loop import Loop, scratch_folder
from trialhead.rl.generation import VLLM
from trialhead.train._run.program import active_session


def work(spec: RunSpec, pool: SandboxPool) -> None:
    with contextlib.ExitStack() as cleanup:
        rank = _Rank(settle_in_gang(spec), pool, cleanup)
        if dist.get_rank() < spec.learners:
            rank.learn()
        else:
            rank.sample()
    dist.barrier()  # No rank may close its sockets while another still reads from them.


class _Rank:
    def __init__(self, spec: RunSpec, pool: SandboxPool, cleanup: contextlib.ExitStack) -> None:
        self._spec, self._pool, self._ranks, self._cleanup = spec, pool, Ranks(spec), cleanup
        self._context = _models.context_length(spec)
        self._chat = load_chat(spec)
        torch.manual_seed(spec.seed)

    def learn(self) -> None:
        spec, ranks = self._spec, self._ranks
        rows = ranks.from_first_learner(self._usable_rows() if ranks.rank == 0 else ([], []))
        checkpoint = train.get_checkpoint()
        with checkpoint.as_directory() if checkpoint else contextlib.nullcontext() as folder:
            learner, progress = saving.open_learner(spec, ranks, folder)
            has_model = folder is not None and os.path.isdir(os.path.join(folder, "model"))
        learner.check_scoring(self._chat.tokenizer)
        Loop(spec, learner, self._rollouts(learner), self._chat, progress, rows).run(has_model)

    def sample(self) -> None:
        RolloutWorker(self._ranks, self._runner(), self._spec.max_staleness > 0).serve()

    def _rollouts(self, learner: Learner) -> Rollouts:
        if self._spec.rollout_workers:
            return RemoteRollouts(self._ranks, learner)
        # Replies end at different times, so a sharded model, whose passes are collectives, can't sample.
        shares_model = not self._spec.sharded and not isinstance(self._spec.generator, VLLM)
        runner = self._runner(learner.model if shares_model else None)
        return ColocatedRollouts(self._ranks, learner, runner, shares_model)

    def _runner(self, learners_model: Any = None) -> EpisodeRunner:
        spec, scratch = self._spec, self._cleanup.enter_context(scratch_folder("rl-generator-"))
        generator = create_generator(
            spec, self._chat, self._ranks.device, scratch, self._tell, learners_model
        )
        self._cleanup.callback(generator.close)
        return EpisodeRunner(spec, self._chat, generator, self._pool, self._context)

    def _tell(self, message: str) -> None:
        if self._ranks.rank == min(self._ranks.rollout_ranks, default=0):
            active_session("report").note("info", "rl-slow-sampler", message)

    def _usable_rows(self) -> tuple[list[int], list[int]]:
        """Checked before any weights are loaded, so that a bad row costs seconds."""
        spec = self._spec
        limit, why = prompt_limit(spec, self._context)
        kept, kept_eval = (
            self._chat.rows_that_fit(rows, limit, why, spec.drop_long_prompts)
            for rows in (spec.rows, spec.eval_rows)
        )
        dropped, dropped_eval = len(spec.rows) - len(kept), len(spec.eval_rows) - len(kept_eval)
        if dropped or dropped_eval:
            message = (
                f"Left out {dropped} of dataset's rows and {dropped_eval} of eval_dataset's: their prompts "
                f"have over {limit} tokens ({why})."
            )
            note("warning", "rl-prompts-dropped", message)
        if self._chat.is_plain and not all(isinstance(row.prompt, str) for row in spec.rows):
            message = "The model has no chat template, so messages are written as 'User: ...' lines."
            note("info", "rl-plain-chat", f"{message} To change that, pass chat_template.")
        return kept, kept_eval
