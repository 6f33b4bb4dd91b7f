"""Each fault of RL training is found in a real run, and not in a healthy one that looks like it."""

import time

import pytest

from tests.rl import tiny
from tests.rl.tiny import workers
from trialhead import rl


@pytest.fixture
def findings(fit, tmp_path):
    def findings(**settings):
        fit(**settings, checkpoint_every=1000)
        return {code: found for code, found in tiny.findings(tmp_path).items() if code.startswith("rl-")}

    return findings


def warnings(found):
    return {code for code, finding in found.items() if finding.severity != "info"}


def test_a_reward_that_is_always_the_same_gives_no_signal(findings):
    found = findings(reward=lambda completion, row: 0, algorithm=tiny.algorithm(max_new_tokens=1))
    assert warnings(found) == {"rl-no-signal"}
    assert "In 100% of the groups" in found["rl-no-signal"].evidence[0]


def test_a_sparse_reward_is_still_a_signal(findings):
    algorithm = tiny.algorithm(steps=6, max_new_tokens=1, samples_per_prompt=4, learning_rate=1e-6)
    assert not findings(reward=lambda completion, row: completion == "7", algorithm=algorithm)


def test_equal_rewards_and_no_entropy_are_fine_once_the_task_is_solved(findings):
    algorithm = tiny.algorithm(steps=40, max_new_tokens=1, learning_rate=1e-2, prompts_per_step=4)
    found = findings(reward=lambda completion, row: completion == "7", algorithm=algorithm)
    assert {code: finding.severity for code, finding in found.items()} == {"rl-no-signal": "info"}


def test_too_high_a_rate_collapses_the_entropy(findings):
    found = findings(algorithm=tiny.algorithm(steps=20, max_new_tokens=1, learning_rate=0.05, kl_coef=0))
    assert "rl-entropy-collapse" in warnings(found)
    assert "from 0.05 to 0.01" in found["rl-entropy-collapse"].fix


@pytest.mark.parametrize(("stop", "expected"), [((), {"rl-truncated"}), (tuple("01234"), set())])
def test_replies_that_run_on_are_found_unless_most_of_them_end(stop, expected, findings):
    found = findings(algorithm=tiny.algorithm(max_new_tokens=4, learning_rate=1e-6, stop=stop))
    assert warnings(found) == set(found) == expected


def test_a_mask_that_leaves_nothing_to_train_on_is_named(findings):
    class Rambling(tiny.saying("12", "34")):
        def generate(self, requests, version):
            return [reply._replace(truncated=True) for reply in super().generate(requests, version)]

    found = findings(algorithm=tiny.algorithm(rl.DAPO, mask_truncated=True), generator=Rambling)
    assert "mask_truncated=False" in found["rl-truncated"].fix


def test_learners_that_wait_for_a_slow_reward_are_found(findings):
    def slow(completion, row):
        time.sleep(0.5)
        return completion == "1"

    algorithm = tiny.algorithm(prompts_per_step=1, samples_per_prompt=2)
    found = findings(reward=slow, rollouts=workers(1), algorithm=algorithm, generator=tiny.saying("1", "2"))
    assert warnings(found) == {"rl-waiting-for-rollouts", "rl-sampler-gap"}  # Its log-probs are made up.
    assert "max_staleness=1" in found["rl-waiting-for-rollouts"].fix


def test_learners_that_are_the_slower_side_are_not(findings):
    algorithm = tiny.algorithm(prompts_per_step=2, max_new_tokens=1, epochs=40, learning_rate=1e-6)
    assert "rl-waiting-for-rollouts" not in findings(rollouts=workers(1), algorithm=algorithm)
