"""The algorithms. Each chooses groups, gives their tokens advantages, and makes a loss of those."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trialhead._model.checks import check_choice, check_count
from trialhead.rl._checks import check_number, check_texts

if TYPE_CHECKING:
    from torch import Tensor

    from trialhead.rl._records import Episode

_Reduction = Literal["token_mean", "sequence_mean", "fixed_length"]

_STD_FLOOR = 1e-6
_MAX_LOG_RATIO = 20.0  # Keeps exp finite.
_FREE_FORM_TOKENS = 32  # A reply that is held to fewer is meant to fill them, and is not running on.


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """What a loss is made of. Each tensor is flat, with an entry for each sampled token of some episodes.

    Log-probabilities and entropies are at the algorithm's temperature.

    Args:
        logprobs: Under the weights as they are now, with gradients.
        old_logprobs: Under the learner's weights as they were before this step's first update.
        sampled_logprobs: As the generator reported them.
        reference_logprobs: Under the starting model, or None with `measure_kl=False`.
        entropies: Of the distribution that each token came from, under the weights now, with gradients.
        advantages: From `Algorithm.token_advantages`.
        sequences: Numbers the token sequences from 0. An episode is one, unless its template rewrites turns.
    """

    logprobs: Tensor
    old_logprobs: Tensor
    sampled_logprobs: Tensor
    reference_logprobs: Tensor | None
    entropies: Tensor
    advantages: Tensor
    sequences: Tensor

    @property
    def ratios(self) -> Tensor:
        """Each token's probability now, over its old one."""
        return _exp(self.logprobs - self.old_logprobs)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of its sequence's values.

        Args:
            values: One for each token.
        """
        zeros = values.new_zeros(len(values))
        sums, counts = (zeros.index_add(0, self.sequences, each) for each in (values, zeros + 1))
        return sums[self.sequences] / counts[self.sequences]


@dataclass(frozen=True, kw_only=True)
class Algorithm(abc.ABC):
    """The settings that all algorithms share, and the methods that a new one overrides. It needs `loss`.

    Args:
        learning_rate: AdamW's learning rate, which is constant after the warm-up.
        steps: The number of steps. Each samples a batch of groups, and then updates on it.
        prompts_per_step: The number of groups in a batch.
        samples_per_prompt: The episodes in a group, which are compared with each other. At least 2.
        max_new_tokens: The longest reply in each turn.
        temperature: The temperature at which replies are sampled.
        top_p: Only the likeliest tokens, which together have at least this probability, are sampled.
        stop: Strings that end a turn, as the model's end tokens do.
        kl_coef: The weight of the KL divergence from the starting model.
        max_importance_weight: A token's loss is weighted by its old probability over the sampler's, up to
            this. None leaves the sampler's error and staleness uncorrected.
        reduction: Divides the summed token losses by the minibatch's tokens ("token_mean"), by each episode's
            own ("sequence_mean"), or by the most that its episodes could have ("fixed_length").
        prompts_per_minibatch: One optimiser step is taken for each. By default, the whole batch.
        epochs: Passes over each batch.
        mask_truncated: Leaves replies that were cut off out of the loss. They still count in their group.
        weight_decay: AdamW's weight decay.
        max_grad_norm: Gradients are clipped to this norm.
        warmup_steps: The learning rate rises linearly over so many steps.
    """

    learning_rate: float = 1e-6
    steps: int = 100
    prompts_per_step: int = 8
    samples_per_prompt: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    stop: Sequence[str] = ()
    kl_coef: float = 0.001
    max_importance_weight: float | None = 2.0
    reduction: _Reduction = "token_mean"
    prompts_per_minibatch: int | None = None
    epochs: int = 1
    mask_truncated: bool | None = False
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "prompts_per_step", "max_new_tokens", "epochs"):
            check_count(name, getattr(self, name))
        check_count("samples_per_prompt", self.samples_per_prompt, least=2)
        check_count("warmup_steps", self.warmup_steps, least=0)
        for name in ("learning_rate", "kl_coef", "weight_decay"):
            check_number(name, getattr(self, name))
        for name in ("temperature", "top_p", "max_grad_norm"):
            check_number(name, getattr(self, name), above=True)
        if self.top_p > 1:
            raise ValueError(f"top_p is {self.top_p!r}. Give a probability above 0 and at most 1.")
        if self.max_importance_weight is not None:
            check_number("max_importance_weight", self.max_importance_weight, least=1)
        check_texts("stop", self.stop)
        check_choice("reduction", self.reduction, ("token_mean", "sequence_mean", "fixed_length"))
        check_choice("mask_truncated", self.mask_truncated, (True, False, None))
        size = self.prompts_per_minibatch
        if size is not None and self.prompts_per_step % check_count("prompts_per_minibatch", size):
            raise ValueError(
                f"prompts_per_minibatch is {size}. It must divide prompts_per_step={self.prompts_per_step}."
            )

    def select(self, episodes: Sequence[Episode]) -> bool:
        """Returns whether to train on a group. By default, always.

        Args:
            episodes: The group's.
        """
        return True

    def sample_batches(self) -> int:
        """Returns how many batches a step may sample to find `prompts_per_step` groups that are selected."""
        return 1

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """Returns how much better each episode of a group did than the rest.

        Args:
            rewards: Each episode's summed reward. There are at least two.
        """
        centred = _centred(rewards)
        std = math.sqrt(math.fsum(value * value for value in centred) / (len(rewards) - 1))
        return [value / (std + _STD_FLOOR) for value in centred]

    def token_advantages(self, groups: Sequence[Sequence[Episode]]) -> list[list[Sequence[float] | None]]:
        """Returns, for each episode of each group, an advantage for each sampled token, or None to omit it.

        By default every token has its episode's value from `advantages`. Every learner calls this, and all
        must get the same answer.

        Args:
            groups: All of the step's, each with at least two episodes.
        """
        masks = self.mask_truncated
        if masks is None:
            masks = self.max_new_tokens >= _FREE_FORM_TOKENS
        return [
            [
                None if masks and episode.truncated else [advantage] * episode.sampled_tokens
                for episode, advantage in zip(group, self.advantages(self._rewards(group)), strict=True)
            ]
            for group in groups
        ]

    @abc.abstractmethod
    def loss(self, batch: TokenBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Returns each token's loss, and named metrics with a value for each token.

        The learner applies the importance weights and `reduction`, and adds the KL term.

        Args:
            batch: Some of a minibatch's sequences. Which ones depends on the number of learners.
        """

    def _has_built_in_loss(self) -> bool:
        """Those use no entropy, and give no gradient to a token whose advantage is 0."""
        return type(self).loss in (GRPO.loss, GSPO.loss, CISPO.loss)

    def _rewards(self, group: Sequence[Episode]) -> list[float]:
        return [episode.reward for episode in group]


@dataclass(frozen=True, kw_only=True)
class GRPO(Algorithm):
    """Group Relative Policy Optimization (Shao et al. 2024, arXiv:2402.03300).

    It also takes the arguments of `Algorithm`.

    Args:
        clip_low: The probability ratio is clipped to [1 - clip_low, 1 + clip_high].
        clip_high: The upper side of that clip.
        dual_clip: Caps the ratio at this, where the advantage is negative.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("clip_low", "clip_high"):
            check_number(name, getattr(self, name))
        if self.dual_clip is not None:
            check_number("dual_clip", self.dual_clip, least=1, above=True)

    def loss(self, batch: TokenBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
        return self._clipped(batch.ratios, batch.advantages)

    def _clipped(self, ratios: Tensor, advantages: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        """PPO's surrogate."""
        floored = ratios.clamp(min=1 - self.clip_low, max=self.dual_clip)
        clipped = ratios.clamp(max=1 + self.clip_high).where(advantages >= 0, floored)
        return -advantages * clipped, {"clipped": (clipped != ratios) & (advantages != 0)}


@dataclass(frozen=True, kw_only=True)
class RLOO(GRPO):
    """REINFORCE with the mean of the group's other episodes as baseline (Ahmadian et al. 2024).

    It takes the arguments of `GRPO`.
    """

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        return [value * len(rewards) / (len(rewards) - 1) for value in _centred(rewards)]


@dataclass(frozen=True, kw_only=True)
class DrGRPO(GRPO):
    """GRPO without its biases towards long wrong replies and groups of low variance (Liu et al. 2025).

    It takes the arguments of `GRPO`, with `kl_coef=0` and `reduction="fixed_length"` as defaults.
    """

    kl_coef: float = 0.0
    reduction: _Reduction = "fixed_length"

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        return _centred(rewards)


@dataclass(frozen=True, kw_only=True)
class DAPO(GRPO):
    """GRPO with a wider upper clip, resampling and a length penalty (Yu et al. 2025).

    It also takes the arguments of `GRPO`, with `kl_coef=0`, `clip_high=0.28` and `dual_clip=10` as defaults.

    Args:
        mask_truncated: As in `GRPO`. By default on, unless `max_new_tokens` is under 32.
        max_sample_batches: Groups with equal rewards are discarded. A step samples up to this many batches to
            replace them, and then trains on what it has.
        overlong_tokens: A penalty rises from 0 to 1 over the last so many allowed tokens. By default a
            quarter of them, or none if `max_new_tokens` is under 32.
    """

    kl_coef: float = 0.0
    clip_high: float = 0.28
    dual_clip: float | None = 10.0
    mask_truncated: bool | None = None
    max_sample_batches: int = 30
    overlong_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_sample_batches", self.max_sample_batches)
        span = self.overlong_tokens
        if span is not None and check_count("overlong_tokens", span, least=0) > self.max_new_tokens:
            raise ValueError(f"overlong_tokens is {span}. Give at most max_new_tokens={self.max_new_tokens}.")

    def select(self, episodes: Sequence[Episode]) -> bool:
        return len({episode.reward for episode in episodes}) > 1

    def sample_batches(self) -> int:
        return self.max_sample_batches

    def _rewards(self, group: Sequence[Episode]) -> list[float]:
        span = self.overlong_tokens
        if span is None:
            span = self.max_new_tokens // 4 if self.max_new_tokens >= _FREE_FORM_TOKENS else 0
        free = self.max_new_tokens - span
        rewards = [each.reward - (max(0, each.longest_turn - free) / span if span else 0) for each in group]
        # The penalty on the others' length must not lift a short failure above them.
        others = [reward for reward, each in zip(rewards, group, strict=True) if not each.failure]
        return [
            min([reward, *others]) if each.failure else reward
            for reward, each in zip(rewards, group, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class GSPO(GRPO):
    """GRPO with one ratio for a sequence, the geometric mean of its tokens' (Zheng et al. 2025).

    It takes the arguments of `GRPO`, with `kl_coef=0`, `clip_low=3e-4`, `clip_high=4e-4` and
    `reduction="sequence_mean"` as defaults.
    """

    kl_coef: float = 0.0
    clip_low: float = 3e-4
    clip_high: float = 4e-4
    reduction: _Reduction = "sequence_mean"

    def loss(self, batch: TokenBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
        # Each token carries its own gradient, so that its own advantage and importance weight apply to it.
        now = batch.logprobs.detach()
        log_ratios = batch.sequence_mean(now - batch.old_logprobs) + (batch.logprobs - now)
        return self._clipped(_exp(log_ratios), batch.advantages)


@dataclass(frozen=True, kw_only=True)
class CISPO(Algorithm):
    """REINFORCE weighted by a capped ratio, so that no token loses its gradient (MiniMax 2025).

    It also takes the arguments of `Algorithm`, with `kl_coef=0` as default.

    Args:
        max_ratio: The cap. It is TRL's `epsilon_high`.
    """

    kl_coef: float = 0.0
    max_ratio: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("max_ratio", self.max_ratio, least=1)

    def loss(self, batch: TokenBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
        ratios = batch.ratios.detach()
        losses = -ratios.clamp(max=self.max_ratio) * batch.advantages * batch.logprobs
        return losses, {"clipped": (ratios > self.max_ratio) & (batch.advantages != 0)}


def _exp(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def _centred(rewards: Sequence[float]) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)  # Their mean may round, and Adam would blow that error up.
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]
