"""The model under training, its reference and its optimiser, on one learner of several."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from trialhead.rl import _models
from trialhead.rl._learning import sharding
from trialhead.rl._learning.batches import Example, plan_passes, weigh
from trialhead.rl._learning.losses import Tokens, kl_divergence, policy_loss
from trialhead.rl._notes import note
from trialhead.rl._ranks import Ranks
from trialhead.rl._records import Group
from trialhead.rl._spec import RunSpec


class Learner:
    def __init__(self, spec: RunSpec, ranks: Ranks, model: Any) -> None:
        self._spec, self._algorithm, self._ranks = spec, spec.algorithm, ranks
        self.model = self._parallel = self._placed(model)
        self._weights = _models.trainable(self.model)
        if spec.learners > 1 and not spec.sharded:
            self._parallel = DistributedDataParallel(
                self.model, process_group=ranks.gradients, gradient_as_bucket_view=True
            )
        self._reference = None
        if spec.measure_kl and not spec.lora:
            self._reference = self._placed(_models.load_model(spec.model).requires_grad_(False))
        self._optimizer = torch.optim.AdamW(
            self._weights.values(), weight_decay=spec.algorithm.weight_decay, fused=True
        )

    def update(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        """Takes an optimiser step for each minibatch. Every learner is given all the groups."""
        algorithm = self._algorithm
        rate = algorithm.learning_rate * min(1.0, step / max(1, algorithm.warmup_steps))
        self._optimizer.param_groups[0]["lr"] = rate
        size = algorithm.prompts_per_minibatch or algorithm.prompts_per_step
        minibatches = [
            weigh(groups[start : start + size], algorithm, self._spec.task.max_turns)
            for start in range(0, len(groups), size)
        ]
        sums, norms = torch.zeros(5, device=self._ranks.device), []
        for examples in filter(None, minibatches * algorithm.epochs):
            sums += self._accumulate_gradients(examples)
            norms.append(self._apply_gradients(step))
        loss, kl, entropy, clipped, tokens = map(
            sum, zip(*self._ranks.from_every_learner(sums.tolist()), strict=True)
        )
        per_token, per_update = (1 / count if count else math.nan for count in (tokens, len(norms)))
        return {
            **({"kl": kl * per_token} if self._spec.measure_kl else {}),
            "entropy": entropy * per_token,
            "loss": loss * per_update,
            "grad_norm": sum(norms) * per_update,
            "clipped": clipped * per_token,
            "trained_tokens": round(tokens / algorithm.epochs),
            "learning_rate": rate,
        }

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, one at a time. Under FSDP each is a collective of all learners."""
        return ((name, sharding.whole(weight.detach())) for name, weight in self._weights.items())

    def whole_optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self._weights.items():
            for key, value in self._optimizer.state.get(weight, {}).items():
                yield f"{name}/{key}", sharding.whole(value)

    def load_optimizer_state(self, stored: Mapping[str, Tensor]) -> None:
        for key, value in stored.items():
            name, _, part = key.rpartition("/")
            weight = self._weights[name]
            value = value.to(self._ranks.device, copy=True)
            self._optimizer.state[weight][part] = value if part == "step" else sharding.like(weight, value)

    def _placed(self, model: Any) -> Any:
        if self._spec.sharded:
            return sharding.shard(model, self._ranks.gradients, self._ranks.device)
        return model.to(self._ranks.device)

    def _accumulate_gradients(self, examples: Sequence[Example]) -> Tensor:
        passes = plan_passes(examples, self._spec.learners, self._spec.micro_batch_tokens)[self._ranks.rank]
        sums = torch.zeros(5, device=self._ranks.device)
        for number, batch in enumerate(passes, 1):
            defer = number < len(passes) and isinstance(self._parallel, DistributedDataParallel)
            with self._parallel.no_sync() if defer else contextlib.nullcontext():
                sums += self._backward(Tokens(batch, self._ranks.device))
        return sums

    def _backward(self, tokens: Tokens) -> Tensor:
        algorithm = self._algorithm
        reference = self._reference_logprobs(tokens) if self._spec.measure_kl else None
        with _models.autocast(self._spec.precision, self._ranks.device):
            distributions = tokens.distributions(self._parallel, algorithm.temperature)
        logprobs = tokens.logprobs(distributions)
        losses, clipped = policy_loss(logprobs, tokens.sampled, tokens.advantages, algorithm)
        kl = torch.zeros_like(logprobs) if reference is None else kl_divergence(logprobs, reference)
        loss = (losses * tokens.weights).sum() + algorithm.kl_coef * (kl * tokens.kl_weights).sum()
        # The learners' gradients are averaged, and we want their sum.
        torch.autograd.backward(loss * self._spec.learners)
        measured = (loss, kl, tokens.entropies(distributions), clipped, torch.ones_like(kl))
        return torch.stack([values.detach().sum().float() for values in measured])

    @torch.no_grad()
    def _reference_logprobs(self, tokens: Tokens) -> Tensor:
        without_adapters = self.model.disable_adapter() if self._spec.lora else contextlib.nullcontext()
        with without_adapters, _models.autocast(self._spec.precision, self._ranks.device):
            model = self.model if self._spec.lora else self._reference
            return tokens.logprobs(tokens.distributions(model, self._algorithm.temperature))

    def _apply_gradients(self, step: int) -> float:
        weights = list(self._weights.values())
        norm = float(sharding.whole(torch.nn.utils.clip_grad_norm_(weights, self._algorithm.max_grad_norm)))
        if math.isfinite(norm):
            self._optimizer.step()
        else:
            message = f"A gradient of step {step} was not finite, so that update was skipped."
            note("warning", "rl-update-skipped", message, step=step)
        self._optimizer.zero_grad()
        return norm
