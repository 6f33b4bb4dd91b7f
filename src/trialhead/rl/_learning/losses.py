"""The loss of each trained token, and the log-probabilities that it is made of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trialhead.rl._learning.batches import MicroBatch
from trialhead.rl._models import left_padded
from trialhead.rl.algorithms import GRPO

_MAX_LOG_RATIO = 20.0  # Keeps exp finite.
_MAX_KL = 10.0


def policy_loss(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, algorithm: GRPO
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, and where it was clipped."""
    ratio = (logprobs - sampled).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    capped = ratio.clamp(max=1 + algorithm.clip_high)
    floored = ratio.clamp(min=1 - algorithm.clip_low, max=algorithm.dual_clip)
    clipped = torch.where(advantages >= 0, capped, floored)
    return -advantages * clipped, (clipped != ratio) & (advantages != 0)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimator, which is never negative."""
    log_ratio = (reference - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=_MAX_KL)


class Tokens:
    """A micro-batch's inputs, and flat tensors with an entry for each trained token."""

    def __init__(self, batch: MicroBatch, device: torch.device) -> None:
        self._inputs = left_padded(list(batch) or [(0,)], device)
        self._kept = max((len(e.episode.tokens) for examples in batch.values() for e in examples), default=1)
        places, values = [], []
        for row, examples in enumerate(batch.values()):
            for episode, *weights in examples:
                offset = self._kept - len(episode.tokens)
                places += [(row, offset + place, episode.tokens[place]) for place in episode.trained]
                values += [(logprob, *weights) for logprob in episode.logprobs]
        self._rows, self._columns, self._ids = torch.tensor(places, device=device).long().view(-1, 3).T
        self.sampled, self.advantages, self.weights, self.kl_weights = (
            torch.tensor(values, device=device).view(-1, 4).T
        )

    def distributions(self, model: Any, temperature: float) -> Tensor:
        logits: Tensor = model(**self._inputs, use_cache=False, logits_to_keep=self._kept).logits
        logits = logits[:, -self._kept :].float()  # A few models ignore logits_to_keep.
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

    def logprobs(self, distributions: Tensor) -> Tensor:
        return distributions[self._rows, self._columns, self._ids]

    @torch.no_grad()
    def entropies(self, distributions: Tensor) -> Tensor:
        entropies: Tensor = torch.special.entr(distributions.exp()).sum(-1)
        return entropies[self._rows, self._columns]
