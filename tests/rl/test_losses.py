"""Each formula, against numbers worked out on paper, and whole updates against a plain loop."""

import json
import math
import random
import statistics

import pytest
import torch

from tests.rl import tiny
from trialhead import rl
from trialhead.rl._learning.losses import kl_divergence, policy_loss


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (rl.GRPO(), [1.5, -0.5, -0.5, -0.5]),  # The mean is 1, and the std 2.
        (rl.DAPO(), [1.5, -0.5, -0.5, -0.5]),
        (rl.RLOO(), [4, -4 / 3, -4 / 3, -4 / 3]),
        (rl.DrGRPO(), [3, -1, -1, -1]),
    ],
)
def test_advantages(algorithm, expected):
    assert algorithm.advantages([4, 0, 0, 0]) == pytest.approx(expected, rel=1e-5)
    assert algorithm.advantages([0.1] * 3) == [0, 0, 0]


@pytest.mark.parametrize(
    ("algorithm", "ratio", "advantage", "loss", "gradient"),
    [
        (rl.GRPO(), 1.1, 2, -2.2, -2.2),
        (rl.GRPO(), 1.25, 2, -2.4, 0),
        (rl.GRPO(), 0.5, 2, -1, -1),
        (rl.GRPO(), 0.5, -2, 1.6, 0),
        (rl.GRPO(), 20, -2, 40, 40),
        (rl.DAPO(), 1.25, 2, -2.5, -2.5),
        (rl.DAPO(), 1.5, 2, -2.56, 0),
        (rl.DAPO(), 5, -2, 10, 10),
        (rl.DAPO(), 20, -2, 20, 0),
    ],
)
def test_a_tokens_loss_and_gradient(algorithm, ratio, advantage, loss, gradient):
    logprob = torch.tensor(-4 + math.log(ratio), requires_grad=True)
    value, clipped = policy_loss(logprob, torch.tensor(-4.0), torch.tensor(advantage), algorithm)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient), rel=1e-5)
    assert bool(clipped) == (gradient == 0)


@pytest.mark.parametrize(
    ("now", "reference", "kl", "gradient"),
    [(0.3, 0.3, 0, 0), (0.25, 0.5, 0.30685, -1), (0.5, 0.25, 0.19315, 0.5), (1e-30, 0.5, 10, 0)],
)
def test_a_tokens_kl_and_gradient(now, reference, kl, gradient):
    logprob = torch.tensor(math.log(now), requires_grad=True)
    value = kl_divergence(logprob, torch.tensor(math.log(reference)))
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((kl, gradient), abs=1e-5)


PROMPTS, GROUP, MOST, STEPS, RATE = 4, 4, 4, 3, 1e-3


def scripted(log):
    """Replies of any length, with probabilities so far from the model's that every clip acts."""

    class Scripted:
        def __init__(self, model, tokenizer):
            pass

        def generate(self, requests, version):
            replies = []
            for request in requests:
                draw = random.Random(request.seed)
                tokens = [draw.randrange(10) for _ in range(draw.randint(1, MOST))]
                replies.append((tokens, [draw.uniform(-5.5, -2) for _ in tokens], len(tokens) == MOST))
            with open(log, "a") as file:
                print(json.dumps([[q.tokens, *r] for q, r in zip(requests, replies, strict=True)]), file=file)
            return [rl.Completion(*reply) for reply in replies]

    return Scripted


def digit_sums():
    class DigitSums:
        def __init__(self, env_config, extras):
            pass

        def step(self, action):
            seen = [{"role": "user", "content": "7" * len(action)}]
            return {"reward": sum(map(int, action)) / 10, "done": False, "observations": seen}

    return DigitSums


def standardised(rewards, own):
    return (rewards[own] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)


def left_out(rewards, own):
    return rewards[own] - statistics.mean(rewards[:own] + rewards[own + 1 :])


def centred(rewards, own):
    return rewards[own] - statistics.mean(rewards)


def plain_loss(model, reference, groups, recipe):
    """One token at a time: no padding, no mask and no batch. An episode is a list of turns."""
    temperature, policy, kls = recipe.get("temperature", 1), [], []
    for group in groups:
        rewards = [sum(sum(turn[1]) for turn in episode) / 10 for episode in group]
        penalties = [recipe.get("penalty", {}).get(len(episode[0][1]), 0) for episode in group]
        rewards = [reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)]
        for own, episode in enumerate(group):
            if recipe.get("mask") and any(turn[3] for turn in episode):
                continue
            advantage, losses, kl = recipe["advantage"](rewards, own), [], []
            for context, tokens, sampled, _ in episode:
                now, before = (
                    (each(torch.tensor([context + tokens])).logits[0] / temperature).log_softmax(-1)
                    for each in (model, reference)
                )
                for place, (token, old) in enumerate(zip(tokens, sampled, strict=True), len(context) - 1):
                    ratio = (now[place, token] - old).exp()
                    loss = -min(ratio * advantage, ratio.clamp(0.8, recipe.get("high", 1.2)) * advantage)
                    if advantage < 0 and "dual" in recipe:
                        loss = loss.clamp(max=-recipe["dual"] * advantage)
                    gap = before[place, token] - now[place, token]
                    losses.append(loss)
                    kl.append(gap.exp() - gap - 1)
            policy.append(torch.stack(losses))
            kls.append(torch.stack(kl).mean())
    return recipe["reduce"](policy) + recipe.get("kl", 0) * torch.stack(kls).mean()


def token_mean(losses):
    return torch.cat(losses).mean()


RECIPES = {
    "GRPO": (rl.GRPO, {"kl_coef": 0.5}, {"advantage": standardised, "reduce": token_mean, "kl": 0.5}),
    "RLOO with minibatches": (
        rl.RLOO,
        {"prompts_per_minibatch": 2, "epochs": 2, "temperature": 0.7, "reduction": "sequence_mean"},
        {
            "advantage": left_out,
            "reduce": lambda losses: sum(each.mean() for each in losses) / len(losses),
            "kl": 0.001,
            "temperature": 0.7,
            "minibatches": [slice(0, 2), slice(2, 4)] * 2,
        },
    ),
    "Dr.GRPO": (
        rl.DrGRPO,
        {"warmup_steps": 2},
        {
            "advantage": centred,
            "reduce": lambda losses: torch.cat(losses).sum() / (PROMPTS * GROUP * MOST),
            "rates": [RATE / 2, RATE, RATE],
        },
    ),
    "DAPO": (
        rl.DAPO,
        {"mask_truncated": True, "overlong_tokens": 2},
        {"advantage": standardised, "reduce": token_mean, "high": 1.28, "dual": 10, "mask": True}
        | {"penalty": {3: 0.5, 4: 1}},
    ),
    "three turns": (rl.GRPO, {}, {"advantage": standardised, "reduce": token_mean, "kl": 0.001, "turns": 3}),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_takes_the_steps_that_a_plain_loop_does(name, fit, model_folder, tmp_path):
    kind, settings, recipe = RECIPES[name]
    log, turns = tmp_path / "replies", recipe.get("turns", 1)
    sizes = {"prompts_per_step": PROMPTS, "samples_per_prompt": GROUP, "max_new_tokens": MOST}
    result = fit(
        dataset=[{"prompt": "1" * length + "="} for length in range(1, 6)],
        env=digit_sums(),
        max_turns=turns,
        algorithm=kind(learning_rate=RATE, steps=STEPS, **sizes, **settings),
        generator=scripted(log),
        micro_batch_tokens=40,
    )

    model, reference = tiny.load(model_folder), tiny.load(model_folder).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    calls = iter(map(json.loads, log.read_text().splitlines()))
    for step, rate in enumerate(recipe.get("rates", [RATE] * STEPS)):
        optimizer.param_groups[0]["lr"] = rate
        episodes = list(zip(*(next(calls) for _ in range(turns)), strict=True))
        groups = [episodes[start : start + GROUP] for start in range(0, len(episodes), GROUP)]
        losses, norms = [], []
        for minibatch in recipe.get("minibatches", [slice(None)]):
            optimizer.zero_grad()
            loss = plain_loss(model, reference, groups[minibatch], recipe)
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
            optimizer.step()
        row = result.metrics_dataframe.iloc[step]
        assert row["loss"] == pytest.approx(statistics.mean(losses), rel=1e-3)
        assert row["grad_norm"] == pytest.approx(statistics.mean(norms), rel=1e-3)
        assert 0 < row["clipped"] < 1
    moved = tiny.distance(model.state_dict(), reference.state_dict())
    assert tiny.distance(tiny.weights(result), model.state_dict()) < 0.01 * moved
