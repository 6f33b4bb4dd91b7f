"""The algorithms: each is a way to compare a group's rewards, and a set of defaults for one clipped loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trialhead._model.checks import check_choice, check_count
from trialhead.rl._checks import check_number, check_texts

_Reduction = Literal["token_mean", "sequence_mean", "fixed_length"]

_STD_FLOOR = 1e-6
_FREE_FORM_TOKENS = 32  # A reply that is held to fewer is meant to fill them, and is not running on.


@dataclass(frozen=True, kw_only=True)
class GRPO:
    """Group Relative Policy Optimization (Shao et al. 2024, arXiv:2402.03300).

    Args:
        learning_rate: AdamW's learning rate, which is constant after the warm-up.
        steps: The number of steps. Each samples a batch of groups, and then updates on it.
        prompts_per_step: The number of groups in a batch.
        samples_per_prompt: The episodes in a group, which are compared with each other. At least 2.
        max_new_tokens: The longest reply in each turn.
        temperature: The temperature at which replies are sampled.
        stop: Strings that end a turn, as the model's end tokens do.
        kl_coef: The weight of the KL divergence from the starting model.
        clip_low: The probability ratio is clipped to [1 - clip_low, 1 + clip_high].
        clip_high: The upper side of that clip.
        dual_clip: Caps the ratio at this, where the advantage is negative.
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
    stop: Sequence[str] = ()
    kl_coef: float = 0.001
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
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
        for name in ("learning_rate", "kl_coef", "clip_low", "clip_high", "weight_decay"):
            check_number(name, getattr(self, name))
        for name in ("temperature", "max_grad_norm"):
            check_number(name, getattr(self, name), above=True)
        if self.dual_clip is not None:
            check_number("dual_clip", self.dual_clip, least=1, above=True)
        check_texts("stop", self.stop)
        check_choice("reduction", self.reduction, ("token_mean", "sequence_mean", "fixed_length"))
        check_choice("mask_truncated", self.mask_truncated, (True, False, None))
        size = self.prompts_per_minibatch
        if size is not None and self.prompts_per_step % check_count("prompts_per_minibatch", size):
            raise ValueError(
                f"prompts_per_minibatch is {size}. It must divide prompts_per_step={self.prompts_per_step}."
            )

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """Returns how much better each episode of a group did than the rest.

        Args:
            rewards: Each episode's summed reward. There are at least two.
        """
        centred = _centred(rewards)
        std = math.sqrt(math.fsum(value * value for value in centred) / (len(rewards) - 1))
        return [value / (std + _STD_FLOOR) for value in centred]

    def _length_penalty(self, longest_turn: int) -> float:
        return 0.0

    def _masks_truncated(self) -> bool:
        if self.mask_truncated is None:
            return self.max_new_tokens >= _FREE_FORM_TOKENS
        return self.mask_truncated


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

    def _length_penalty(self, longest_turn: int) -> float:
        span = self.overlong_tokens
        if span is None:
            span = self.max_new_tokens // 4 if self.max_new_tokens >= _FREE_FORM_TOKENS else 0
        return max(0, longest_turn - (self.max_new_tokens - span)) / span if span else 0.0


def _centred(rewards: Sequence[float]) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)  # Their mean may round, and Adam would blow that error up.
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]
