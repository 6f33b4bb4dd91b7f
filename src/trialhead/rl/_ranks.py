"""The gang's ranks and process groups. Learners come first, and rank 0 speaks for them."""

from __future__ import annotations

from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from trialhead.rl._spec import COLLECTIVE_TIMEOUT_S, RunSpec
from trialhead.train._devices import get_device

_T = TypeVar("_T")


class Ranks:
    def __init__(self, spec: RunSpec) -> None:
        self.rank, self.device, self.learners = dist.get_rank(), get_device(), spec.learners
        learners = list(range(spec.learners))
        self.rollout_ranks = list(range(spec.learners, spec.learners + spec.rollout_workers))
        linked = [0, *self.rollout_ranks]
        timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_S)
        self.weights_device = self.device if spec.weights_backend == "nccl" else torch.device("cpu")
        # Every rank must make every group, member or not.
        self.gradients = dist.new_group(learners, backend=spec.learner_backend)
        self.among_learners = dist.new_group(learners, timeout, "gloo")
        self.requests = dist.new_group(linked, timeout, "gloo")
        self.results = dist.new_group(linked, timeout, "gloo")
        self.weights = dist.new_group(linked, backend=spec.weights_backend)

    def from_first_learner(self, value: _T) -> _T:
        box = [value]
        if self.learners > 1:
            dist.broadcast_object_list(box, 0, self.among_learners)
        return box[0]

    def from_every_learner(self, value: _T) -> list[_T]:
        values = [value] * self.learners
        if self.learners > 1:
            dist.all_gather_object(values, value, self.among_learners)
        return values
