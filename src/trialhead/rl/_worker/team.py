"""The gang's ranks and process groups. Learners come first, and rank 0 speaks for them."""

from __future__ import annotations

from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from trialhead.rl._job import PATIENCE_S, Job
from trialhead.train._devices import get_device

_T = TypeVar("_T")


class Team:
    def __init__(self, job: Job) -> None:
        self.rank, self.device, self.learners = dist.get_rank(), get_device(), job.learners
        learners = list(range(job.learners))
        self.rollout_ranks = list(range(job.learners, job.learners + job.rollout_workers))
        linked = [0, *self.rollout_ranks]
        timeout = timedelta(seconds=PATIENCE_S)
        self.weights_device = self.device if job.weights_backend == "nccl" else torch.device("cpu")
        # Every rank must make every group, member or not.
        self.gradients = dist.new_group(learners, backend=job.learner_backend)
        self._among_learners = dist.new_group(learners, timeout, "gloo")
        self.orders = dist.new_group(linked, timeout, "gloo")
        self.results = dist.new_group(linked, timeout, "gloo")
        self.weights = dist.new_group(linked, backend=job.weights_backend)

    def from_first_learner(self, value: _T) -> _T:
        box = [value]
        if self.learners > 1:
            dist.broadcast_object_list(box, 0, self._among_learners)
        return box[0]

    def from_every_learner(self, value: _T) -> list[_T]:
        values = [value] * self.learners
        if self.learners > 1:
            dist.all_gather_object(values, value, self._among_learners)
        return values
