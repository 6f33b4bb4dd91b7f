"""Each formula, against numbers worked out on paper, and whole updates against a plain loop."""

import copy
import dataclasses
import json
import math
import random
import re
import statistics
from pathlib import Path

import pytest
import torch

from tests.rl import learners, tiny
from trialhead import rl
from trialhead.rl._learning import scoring
from trialhead.rl._learning.learner import kl_divergence
from trialhead.rl._records import Episode, Group, TokenSequence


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
        (rl.GSPO(), 1.0002, 2, -2.0004, -2.0004),
        (rl.GSPO(), 1.1, 2, -2.0008, 0),
    ],
)
def test_a_tokens_loss_and_gradient(algorithm, ratio, advantage, loss, gradient):
    logprob = torch.tensor(-4 + math.log(ratio), requires_grad=True)
    unused = dict.fromkeys(("sampled_logprobs", "reference_logprobs", "entropies"))
    given = {"old_logprobs": [-4.0], "advantages": [advantage], "sequences": [0]}
    given = {name: torch.tensor(values) for name, values in given.items()}
    value, metrics = algorithm.loss(rl.TokenBatch(logprobs=logprob[None], **given, **unused))
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient), rel=1e-5)
    assert bool(metrics["clipped"]) == (gradient == 0)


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


def reply(draw):
    """Of any length, with probabilities so far from the model's that some importance weights are cut."""
    tokens = [draw.randrange(10) for _ in range(draw.randint(1, MOST))]
    return tokens, [draw.uniform(-4.5, -2) for _ in tokens], len(tokens) == MOST


def standardised(rewards, own):
    return (rewards[own] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)


def left_out(rewards, own):
    return rewards[own] - statistics.mean(rewards[:own] + rewards[own + 1 :])


def centred(rewards, own):
    return rewards[own] - statistics.mean(rewards)


def ppo(low=0.8, high=1.2, dual=math.inf):
    def losses(now, old, advantage, entropies):
        ratio = (now - old).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(low, high) * advantage)
        return loss.clamp(max=-dual * advantage) if advantage < 0 else loss

    return losses


def gspo(now, old, advantage, entropies):
    """Equations 5 and 7 of arXiv:2507.18071: one term for the whole sequence."""
    ratio = (now.sum() - old.sum()).exp() ** (1 / len(now))
    return -torch.min(ratio * advantage, ratio.clamp(0.98, 1.03) * advantage).expand(len(now))


def cispo(now, old, advantage, entropies):
    """Equations 4 and 5 of arXiv:2506.13585, with no lower bound."""
    return -(now - old).exp().clamp(max=1.05).detach() * advantage * now


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnLoss(rl.Algorithm):
    bonus: float = 0.3

    def token_advantages(self, groups):
        """Later tokens count for more."""
        plain = super().token_advantages(groups)
        return [[[value * place for place, value in enumerate(e, 1)] for e in group] for group in plain]

    def loss(self, batch):
        losses = -batch.advantages * batch.logprobs - self.bonus * batch.entropies
        return losses, {"twice": 2 * batch.entropies}


def own_loss(now, old, advantage, entropies):
    return -advantage * torch.arange(1, len(now) + 1) * now - 0.3 * entropies


def scores(model, episode, temperature):
    """A forward pass for each turn: no padding, no mask, no batch and no chunk."""
    logprobs, entropies = [], []
    for context, tokens, *_ in episode:
        logits = model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1]
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        logprobs.append(distribution.log_prob(torch.tensor(tokens)))
        entropies.append(distribution.entropy())
    return torch.cat(logprobs), torch.cat(entropies)


def reward_of(episode):
    return sum(sum(turn[1]) for turn in episode) / 10


def plain_loss(models, groups, recipe):
    """An episode is a list of turns. Also returns each token's gap to the sampler."""
    policy, kls, gaps = [], [], []
    for group in groups:
        rewards = [reward_of(each) - recipe.get("penalty", {}).get(len(each[0][1]), 0) for each in group]
        for own, episode in enumerate(group):
            if recipe.get("mask") and any(turn[3] for turn in episode):
                continue
            (now, entropies), (old, _), (start, _) = (
                scores(each, episode, recipe.get("temperature", 1)) for each in models
            )
            sampled = torch.tensor([logprob for turn in episode for logprob in turn[2]])
            advantage = recipe.get("advantage", standardised)(rewards, own)
            losses = recipe.get("loss", ppo())(now, old, advantage, entropies)
            policy.append(losses * (old - sampled).exp().clamp(*recipe.get("weights", (0, 2))))
            kls.append(((start - now).exp() - (start - now) - 1).mean())
            gaps += (old - sampled).abs().tolist()
    return recipe.get("reduce", token_mean)(policy) + recipe.get("kl", 0) * torch.stack(kls).mean(), gaps


def token_mean(losses):
    return torch.cat(losses).mean()


def sequence_mean(losses):
    return sum(each.mean() for each in losses) / len(losses)


def assert_replays(folder, batches, recipe, rows, weights):
    model, reference = tiny.load(folder), tiny.load(folder).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    for groups, rate, row in zip(batches, recipe.get("rates", [RATE] * STEPS), rows, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        old, losses, norms, gaps = copy.deepcopy(model).requires_grad_(False), [], [], []
        for minibatch in recipe.get("minibatches", [slice(None)]):
            optimizer.zero_grad()
            loss, its_gaps = plain_loss((model, old, reference), groups[minibatch], recipe)
            loss.backward()
            losses.append(loss.item())
            gaps += its_gaps
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
            optimizer.step()
        expected = [statistics.mean(losses), statistics.mean(norms), statistics.mean(gaps), max(gaps)]
        names = ("loss", "grad_norm", "logprob_gap", "logprob_gap_max")
        assert [row[name] for name in names] == pytest.approx(expected, rel=1e-3, abs=1e-6)
        assert (0 < row["clipped"] < 1) if "minibatches" in recipe else (row["clipped"] == 0)
    moved = tiny.distance(model.state_dict(), reference.state_dict())
    assert tiny.distance(weights, model.state_dict()) < 0.01 * moved


SIZES = {"prompts_per_step": PROMPTS, "samples_per_prompt": GROUP, "max_new_tokens": MOST}
SIZES |= {"learning_rate": RATE, "steps": STEPS}
HALVES = {"prompts_per_minibatch": 2, "epochs": 2}, {"minibatches": [slice(0, 2), slice(2, 4)] * 2}
RECIPES = {
    "GRPO": (rl.GRPO, {"kl_coef": 0.5, "max_importance_weight": 1.5}, {"kl": 0.5, "weights": (0, 1.5)}),
    "RLOO": (
        rl.RLOO,
        HALVES[0] | {"temperature": 0.7, "reduction": "sequence_mean"},
        HALVES[1] | {"advantage": left_out, "reduce": sequence_mean, "kl": 0.001, "temperature": 0.7},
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
        HALVES[0] | {"mask_truncated": True, "overlong_tokens": 2, "dual_clip": 1.1},
        HALVES[1] | {"loss": ppo(high=1.28, dual=1.1), "mask": True, "penalty": {3: 0.5, 4: 1}},
    ),
    "GSPO": (
        rl.GSPO,
        HALVES[0] | {"clip_low": 0.02, "clip_high": 0.03, "max_importance_weight": None},
        HALVES[1] | {"loss": gspo, "reduce": sequence_mean, "weights": (1, 1)},
    ),
    "CISPO": (rl.CISPO, HALVES[0] | {"max_ratio": 1.05}, HALVES[1] | {"loss": cispo}),
    "a user's own": (OwnLoss, {}, {"loss": own_loss, "kl": 0.001}),
    "rewritten turns": (rl.GRPO, {"reduction": "sequence_mean"}, {"reduce": sequence_mean, "kl": 0.001}),
}


def as_episode(turns):
    *earlier, last = [
        (tuple(context), said, list(range(len(said))), logs) for context, said, logs, _ in turns
    ]
    measured = {"reward": reward_of(turns), "longest_turn": len(last[1]), "truncated": turns[-1][3]}
    return Episode(*last, **measured, earlier=[TokenSequence(*each) for each in earlier])


@pytest.mark.parametrize("name", RECIPES)
def test_updates_are_those_of_a_plain_loop(name, model_folder, monkeypatch):
    kind, settings, recipe = RECIPES[name]
    draw, turns = random.Random(0), 2 if name == "rewritten turns" else 1
    batches = [
        [
            [[([turn] * length + [10], *reply(draw)) for turn in range(turns)] for _ in range(GROUP)]
            for length in range(PROMPTS)
        ]
        for _ in range(STEPS)
    ]
    batches[0][1] = [batches[0][1][0]] * GROUP  # Equal rewards, so that some tokens have no advantage.
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 9 * len(tiny.WORDS))
    learner = learners.alone(model_folder, algorithm=kind(**SIZES, **settings), micro_batch_tokens=40)
    rows = [
        learner.update([Group(0, 0, list(map(as_episode, group))) for group in groups], step)
        for step, groups in enumerate(batches, 1)
    ]
    assert_replays(model_folder, batches, recipe, rows, learner.model.state_dict())
    if kind is OwnLoss:
        assert rows[0]["loss_twice"] == pytest.approx(2 * rows[0]["entropy"])
    if name != "GSPO":
        assert 0 < rows[0]["importance_truncated"] < 1


def test_a_run_of_three_turns_takes_the_steps_that_a_plain_loop_does(fit, model_folder, tmp_path):
    log = tmp_path / "replies"

    class Scripted:
        def __init__(self, model, tokenizer):
            pass

        def generate(self, requests, version):
            replies = [reply(random.Random(request.seed)) for request in requests]
            with log.open("a") as file:
                for request, each in zip(requests, replies, strict=True):
                    print(json.dumps([version, request.tokens, *each]), file=file)
            return [rl.Completion(*each) for each in replies]

    class DigitSums:
        def __init__(self, env_config, extras):
            pass

        def step(self, action):
            seen = [{"role": "user", "content": "=" * len(action) + "?"}]
            return {"reward": sum(map(int, action)) / 10, "done": False, "observations": seen}

    result = fit(
        dataset=[{"prompt": "1" * length + "="} for length in range(1, PROMPTS + 1)],
        env=DigitSums,
        max_turns=3,
        algorithm=rl.GRPO(**SIZES),
        generator=Scripted,
        sandbox=rl.Sandbox(processes=4),
    )

    batches = [{} for _ in range(STEPS)]
    for version, context, *said in map(json.loads, log.read_text().splitlines()):
        group = batches[version].setdefault(context.index(10), [])
        for episode in group:
            before, tokens = episode[-1][:2]
            if context == before + tokens + [10] * len(tokens) + [tiny.WORDS.index("?")]:
                break
        else:
            group.append(episode := [])
        episode.append((context, *said))
    rows = result.metrics_dataframe.to_dict("records")
    groups = [list(batch.values()) for batch in batches]
    assert_replays(model_folder, groups, {"kl": 0.001}, rows, tiny.weights(result))


def test_the_documented_loss_adds_its_bonus(model_folder):
    page = (Path(__file__).parents[2] / "docs/rl-algorithms.md").read_text()
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names := {"__name__": __name__})
    plain, theirs = (
        learners.alone(model_folder, algorithm=kind(max_importance_weight=None)).update(learners.groups(), 1)
        for kind in (rl.GRPO, names["Exploring"])
    )
    assert theirs["loss_bonus"] == pytest.approx(0.01 * plain["entropy"])
    assert theirs["loss"] == pytest.approx(plain["loss"] - theirs["loss_bonus"], abs=1e-6)


def test_a_length_penalty_never_lifts_a_failure_above_its_group():
    short, long = ([1] * count for count in (1, 4))
    group = [
        Episode((1,), short, short, longest_turn=1, failure="raised"),
        Episode((1,), long, long, longest_turn=4),
        Episode((1,), short, short, longest_turn=1, reward=1),
    ]
    [[failed, wrong, right]] = rl.DAPO(max_new_tokens=4, overlong_tokens=2).token_advantages([group])
    assert failed[0] == wrong[0] < right[0]


@pytest.mark.parametrize(
    ("loss", "problem"),
    [
        (lambda batch: batch.logprobs, r"returned a Tensor. Return \(losses, metrics\)"),
        (lambda batch: (batch.logprobs.mean(), {}), r"gave shape \(\) for losses"),
        (lambda batch: (batch.logprobs, {"size": 3}), "gave 3 for size"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(loss, problem, model_folder):
    kind = type("Wrong", (rl.Algorithm,), {"loss": staticmethod(loss)})
    with pytest.raises((TypeError, ValueError), match=problem):
        learners.alone(model_folder, algorithm=kind()).update(learners.groups(), 1)
