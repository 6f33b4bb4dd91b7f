"""A learner in the test's own process, and episodes to give it."""

import random
from types import SimpleNamespace

import torch

from tests.rl import tiny
from trialhead import rl
from trialhead.rl._learning import saving
from trialhead.rl._records import Episode, Group

ONE_RANK = SimpleNamespace(
    rank=0,
    learners=1,
    device=torch.device("cpu"),
    among_learners=None,
    from_first_learner=lambda value: value,
    from_every_learner=lambda value: [value],
)


def spec_of(model, **settings):
    settings = {"algorithm": tiny.algorithm(kl_coef=0.1), **settings}
    return rl.RLTrainer(model, [{"prompt": "1"}], reward=tiny.copy_reward(), **settings)._spec


def alone(model, checkpoint=None, **settings):
    return saving.open_learner(spec_of(model, **settings), ONE_RANK, checkpoint and str(checkpoint))[0]


def groups(seed=0, count=2, longest=6):
    draw = random.Random(seed)

    def digits():
        return [draw.randrange(10) for _ in range(draw.randint(1, longest))]

    def episode(prompt):
        trained = list(range(len(tokens := digits())))
        return Episode(prompt, tokens, trained, [-2.7] * len(tokens), reward=draw.random())

    prompts = [tuple(digits()) for _ in range(count)]
    return [Group(0, 0, [episode(prompt) for _ in range(3)]) for prompt in prompts]
