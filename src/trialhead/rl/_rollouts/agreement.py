"""Checks that the generator samples from the model that the learner trains."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch

from trialhead.rl._learning.learner import Learner
from trialhead.rl._records import Group
from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import VLLM

_SEQUENCES = 8
# Mean nats a token, at a temperature of 1. Rounding to bfloat16 gives about 0.03, at times 0.1.
_EXACT_LIMIT, _ROUNDED_LIMIT = 0.02, 0.3


def check_agreement(spec: RunSpec, learner: Learner, groups: Sequence[Group]) -> None:
    """The groups were sampled with the learner's present weights. Every learner calls it.

    A user's own generator may differ on purpose. Importance weights correct for that, and `why` reports it.
    """
    is_vllm = isinstance(spec.generator, VLLM)
    sequences = [episode for group in groups for episode in group.episodes if episode.trained]
    if not sequences or not (is_vllm or spec.generator is None):
        return
    sequences = sequences[:: -(-len(sequences) // _SEQUENCES)]
    gap = statistics.fmean(
        abs(sampled - learned)
        for sequence, logprobs in zip(sequences, learner.logprobs(sequences), strict=True)
        for sampled, learned in zip(sequence.logprobs, logprobs, strict=True)
    )
    is_exact = not is_vllm and learner.model.dtype == torch.float32
    limit = (_EXACT_LIMIT if is_exact else _ROUNDED_LIMIT) / min(1.0, spec.algorithm.temperature)
    if gap > limit:
        sampler, advice = (
            ("vLLM", "Check engine_args, or drop generator to use the built-in sampler.")
            if is_vllm
            else ("The sampler", "Use a model of another type." if is_exact else "Try dtype='float32'.")
        )
        raise ValueError(
            f"{sampler} and the learner disagree about a model of type {learner.model.config.model_type!r}: "
            f"on the first batch their log-probabilities differ by {gap:.2f} nats a token, and rounding "
            f"explains at most {limit:.2f}. Nothing was trained. {advice}"
        )
