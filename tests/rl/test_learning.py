"""Models learn from rewards, and from nothing else."""

import collections
import itertools
import random

import torch

from tests.rl import tiny
from tests.rl.tiny import column
from trialhead import rl
from trialhead._cli.app import run

QUICK = {
    "eval_dataset": tiny.copy_rows()[1],
    "evaluation": rl.Evaluation(every=10, stop_at=0.95),
    "checkpoint_every": 1000,
    "measure_kl": False,
}
STEPS = 250


def test_the_quick_task_is_learnt(fit, tmp_path):
    from transformers import AutoTokenizer

    result = fit(**QUICK, algorithm=tiny.algorithm(steps=STEPS, kl_coef=0))
    assert column(result, "eval_reward")[0] < 0.2
    assert result.metrics["eval_reward"] > 0.9
    assert result.metrics["step"] < STEPS
    assert {finding.severity for finding in tiny.findings(tmp_path).values()} <= {"info"}

    folder, rows = f"{result.checkpoint.path}/model", QUICK["eval_dataset"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = torch.tensor(tokenizer([row["prompt"] for row in rows])["input_ids"])
    replies = tokenizer.batch_decode(tiny.load(folder).generate(prompts, max_new_tokens=2)[:, -2:])
    assert sum(map(tiny.copy_reward(), replies, rows)) / len(rows) == result.metrics["eval_reward"]


def test_with_shuffled_rewards_it_is_not(fit):
    recent, draw = collections.deque(maxlen=128), random.Random(0)

    class Shuffled(rl.GRPO):
        """Each episode is given the reward of one drawn from the last batch's worth."""

        def advantages(self, rewards):
            recent.extend(rewards)
            return super().advantages(draw.sample(recent, len(rewards)))

    steps = 100  # With its own rewards, the task is learnt in about 70.
    result = fit(**QUICK, algorithm=tiny.algorithm(Shuffled, steps=steps, kl_coef=0))
    assert result.metrics["step"] == steps
    assert max(column(result, "eval_reward")) < 0.25
    assert column(result, "grad_norm")[0] > 0


def test_a_task_of_two_turns_is_learnt(fit):
    class Relay:
        """Repeat the prompt's digit, and then one that only the observation shows."""

        def __init__(self, env_config, extras):
            self.wanted = list(extras["digits"])

        def step(self, action):
            reward = (action == self.wanted.pop(0)) / 2
            observations = [{"role": "user", "content": digit} for digit in self.wanted]
            return {"reward": reward, "done": not self.wanted, "observations": observations}

    pairs = list(itertools.product("01234", repeat=2))
    rows = [{"prompt": [{"role": "user", "content": pair[0]}], "digits": pair} for pair in pairs]
    result = fit(
        **QUICK | {"eval_dataset": rows[1::6]},
        dataset=[row for row in rows if row not in rows[1::6]],
        env=Relay,
        max_turns=2,
        sandbox=rl.Sandbox(processes=16),
        algorithm=tiny.algorithm(steps=STEPS, prompts_per_step=8, max_new_tokens=1, kl_coef=0),
    )
    assert column(result, "eval_reward")[0] < 0.5
    assert (result.metrics["eval_reward"], result.metrics["turns"]) == (1, 2)


def test_dapo_samples_until_it_has_enough_groups_with_a_signal(fit):
    rows = [{"prompt": f"{number}=", "counts": number % 4 == 0} for number in range(16)]
    metrics = fit(
        dataset=rows,
        reward=lambda completion, row: float(row["counts"] and completion == "1"),
        algorithm=tiny.algorithm(rl.DAPO, steps=1, prompts_per_step=4, samples_per_prompt=2),
        generator=tiny.saying("1", "2"),
    ).metrics
    assert metrics["trained_tokens"] == 4 * 2
    assert metrics["prompts_seen"] in (8, 12, 16)
    assert metrics["equal_reward_groups"] == 1 - 4 / metrics["prompts_seen"]


def test_each_row_is_drawn_once_in_an_epoch(fit, tmp_path):
    def reward(completion, row):
        with open(tmp_path / "seen", "a") as file:
            print(row["prompt"], file=file)
        return 0

    rows = [{"prompt": str(number)} for number in range(10)]
    fit(
        dataset=rows,
        reward=reward,
        algorithm=tiny.algorithm(steps=5, prompts_per_step=4, samples_per_prompt=2),
    )
    seen = (tmp_path / "seen").read_text().split()[::2]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list("0123456789")
    assert seen[:10] != seen[10:]


def test_progress_and_logs_show_the_metrics_and_sample_episodes(fit, tmp_path, capfd):
    result = fit(
        dataset=[{"prompt": "123=", "answer": "12"}],
        eval_dataset=[{"prompt": "345=", "answer": "34"}],
        algorithm=tiny.algorithm(steps=4, prompts_per_step=1, samples_per_prompt=3),
        evaluation=rl.Evaluation(every=3),
        generator=tiny.saying("99", "12", "19"),
    )
    assert result.metrics["samples"] == [
        {"prompt": "123=", "completion": text, "reward": reward}
        for text, reward in (("12", 1), ("19", 0.5), ("99", 0))
    ]
    assert column(result, "eval_step") == [0, 0, 3, 4]
    shown = "".join(capfd.readouterr())
    for name in ("reward=0.5", "kl=", "entropy=", "tokens_per_s=", "eval_reward=0"):
        assert name in shown
    assert run(["logs", str(tmp_path / "run")]) == 0
    assert "step 4, reward 0.5: '123=' -> '19'" in capfd.readouterr().out
