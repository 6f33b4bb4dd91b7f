"""The rules that read an RL run's trends: each finds its fault, and takes no noise for it."""

import random

import pytest

from tests.diagnose.simulated import rl


def severities(**changes):
    return {found.code: found.severity for found in rl(**changes) if found.code.startswith("rl-")}


def evaluated(name, chance, seed, episodes=200):
    rng = random.Random(seed)

    def score(step):
        return sum(rng.random() < chance(step) for _ in range(episodes)) / episodes

    return {"eval_step": lambda step: step, "eval_episodes": episodes, "eval_std": 0.5, name: score}


def falling(step):
    return max(0.1, 0.7 - 0.025 * step)


@pytest.mark.parametrize(
    "name", ["eval_reward", "eval_pass_at_1", "eval_rewards/accuracy", "eval_env_is_correct"]
)
def test_a_held_out_score_that_falls_under_a_rising_reward_is_found(name):
    (found,) = (it for it in rl(**evaluated(name, falling, 0)) if it.code == "rl-held-out-falls")
    assert found.facts["metric"] == name
    assert not severities(reward=0, **evaluated(name, falling, 0))


def test_noise_and_metrics_of_unknown_direction_are_no_fall():
    assert not severities(**evaluated("eval_env_errors", falling, 0))
    for seed in range(30):
        assert not severities(**evaluated("eval_pass_at_1", lambda step: 0.5, seed, episodes=20))


@pytest.mark.parametrize(
    ("reward", "length", "severity"),
    [
        (0, lambda step: 20 + 5 * step, "warning"),
        (0, lambda step: 200 / step, "warning"),
        (0.02, lambda step: 20 + 5 * step, "info"),
        (0, lambda step: 200 + step, None),
        (0, lambda step: 1 + step / 5, None),
    ],
)
def test_drifting_length_is_a_warning_only_where_it_earns_nothing(reward, length, severity):
    assert severities(reward=reward, reply_tokens=length).get("rl-length-drift") == severity


def test_failures_count_in_training_and_in_evaluation():
    assert not severities(episodes=62, failed_episodes=2)
    found = rl(episodes=64, failed_episodes=0, eval_episodes=1, eval_failed_episodes=9)[0]
    assert found.summary.startswith("90% of the evaluation episodes fail")


def test_staleness_is_named_in_a_gap_only_where_there_was_some():
    assert not severities(logprob_gap=0.04)
    fixes = [rl(logprob_gap=0.3, staleness=staleness)[0].fix for staleness in (0, 2)]
    assert ["max_staleness" in fix for fix in fixes] == [False, True]
