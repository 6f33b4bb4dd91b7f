"""AdamW in float32, whatever the model computes in and however its weights are shared out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from trialhead.rl._learning.sharding import local
from trialhead.rl._ranks import Ranks
from trialhead.rl._spec import RunSpec


class Optimizer:
    """A weight in bfloat16 would round most updates away, so each such one has a float32 copy in `exact`."""

    def __init__(
        self, spec: RunSpec, ranks: Ranks, weights: Mapping[str, Tensor], exact: Mapping[str, Tensor]
    ) -> None:
        self._spec, self._ranks, self.weights, self._exact = spec, ranks, weights, exact
        self.states: dict[str, dict[str, Tensor]] = {}
        self._gradients: dict[str, Tensor] = {}
        for name in exact:
            weights[name].register_post_accumulate_grad_hook(partial(self._accumulate, name))  # type: ignore[no-untyped-call]

    def exact(self, name: str) -> Tensor:
        """The float32 value of a weight. Under FSDP it is sharded."""
        return self._exact.get(name, self.weights[name]).detach()

    def state(self, name: str) -> dict[str, Tensor]:
        """This learner's slice. A weight that is never used, such as a vision tower's, never has one."""
        if name not in self.states:
            weight = local(self.exact(name))
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.states[name] = {"step": weight.new_zeros(()), **moments}
        return self.states[name]

    def assign(self, name: str, part: Tensor) -> None:
        for tensor in (self.exact(name), self.weights[name]):
            local(tensor).copy_(part)

    @torch.no_grad()
    def step(self, rate: float) -> float:
        """Uses up the gradients, and returns their norm. If that is not finite, it changes nothing."""
        gradients, algorithm = self._take_gradients(), self._spec.algorithm
        squares = torch.nn.utils.get_total_norm(list(gradients.values())).square()
        if self._spec.sharded:
            dist.all_reduce(squares, group=self._ranks.gradients)
        norm = math.sqrt(float(squares))
        if not math.isfinite(norm):
            return norm
        if norm > algorithm.max_grad_norm:
            for gradient in gradients.values():
                gradient.mul_(algorithm.max_grad_norm / (norm + 1e-6))
        states = [self.state(name) for name in gradients]
        adamw(
            [local(self.exact(name)) for name in gradients],
            list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=rate,
            weight_decay=algorithm.weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        for name, exact in self._exact.items():
            self.weights[name].copy_(exact)
        return norm

    def _accumulate(self, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        if name in self._gradients:
            self._gradients[name].add_(weight.grad)
        else:
            self._gradients[name] = weight.grad.float()
        weight.grad = None

    def _take_gradients(self) -> dict[str, Tensor]:
        """Averaged over the learners."""
        gradients, self._gradients = self._gradients, {}
        for name, weight in self.weights.items():
            if weight.grad is not None:
                gradients[name], weight.grad = local(weight.grad), None
        if self._spec.sharded or self._spec.learners == 1:
            return gradients
        # Which weights a pass uses may depend on its tokens, as in a mixture of experts.
        for name in sorted(set().union(*self._ranks.from_every_learner(set(gradients))) - gradients.keys()):
            gradients[name] = torch.zeros_like(self.exact(name))
        gradients = dict(sorted(gradients.items()))
        group = self._ranks.gradients
        for work in [dist.all_reduce(each, group=group, async_op=True) for each in gradients.values()]:
            work.wait()
        return {name: gradient.div_(self._spec.learners) for name, gradient in gradients.items()}
