"""How a worker runs its episodes and its loop."""

import os
import signal
import time

import pytest

from tests.rl import learners, tiny
from tests.rl.tiny import column
from trialhead import rl
from trialhead._history import open_run
from trialhead.rl._rollouts.agreement import check_agreement


def test_a_slow_environment_holds_up_nobody_even_where_the_sampler_has_only_a_slower_way(fit, tmp_path):
    """The slow ones' first step ends only once another episode has had its last turn."""
    released = tmp_path / "released"

    class Env:
        def __init__(self, env_config, extras):
            self.is_slow, self.turns = extras["is_slow"], 0

        def step(self, action):
            self.turns += 1
            while self.is_slow and not released.exists():
                time.sleep(0.01)
            if self.turns == 3:
                released.touch()
            return {
                "reward": len(set(action)),
                "done": False,
                "observations": [{"role": "user", "content": "="}],
            }

    result = fit(
        model=tiny.save(tmp_path / "model", "mamba", initializer_range=0.3),
        dataset=[{"prompt": "1", "is_slow": True}, {"prompt": "234", "is_slow": False}],
        env=Env,
        max_turns=3,
        algorithm=tiny.algorithm(
            steps=1, prompts_per_step=2, samples_per_prompt=3, max_new_tokens=4, top_p=0.9
        ),
    )
    assert (result.metrics["failed_episodes"], result.metrics["turns"]) == (0, 3)
    assert result.metrics["logprob_gap"] < 1e-4
    assert "type 'mamba'" in str(tiny.findings(tmp_path)["rl-slow-sampler"])


def test_after_a_notice_the_checkpoint_comes_first_and_the_next_attempt_evaluates_it(fit, tmp_path):
    def notice_in_the_last_step(model, version, requests):
        if version == 1 and requests[0].temperature:
            os.kill(os.getpid(), signal.SIGTERM)

    result = fit(
        algorithm=tiny.algorithm(steps=2, prompts_per_step=2),
        eval_dataset=tiny.copy_rows()[1][:4],
        evaluation=rl.Evaluation(every=1),
        generator=tiny.watched(notice_in_the_last_step),
    )
    run = open_run(tmp_path / "run").state
    saved = run.checkpoints[run.jobs["train"].attempts[1].resume_from].row.report.metrics
    assert (saved["step"], saved["eval_step"]) == (2, None)
    assert (result.metrics["step"], result.metrics["eval_step"]) == (2, 2)
    assert column(result, "reward")[-1] == saved["reward"]


def test_a_sampler_that_disagrees_with_the_learner_is_refused_unless_it_is_the_users_own(model_folder):
    learner, groups = learners.alone(model_folder), learners.groups(count=4)
    episodes = [episode for group in groups for episode in group.episodes]
    exact = learner.logprobs(episodes)

    def check(error, **settings):
        for episode, logprobs in zip(episodes, exact, strict=True):
            episode.logprobs = [logprob - error for logprob in logprobs]
        check_agreement(learners.spec_of(model_folder, **settings), learner, groups)

    check(0.001)
    check(0.1, generator=rl.VLLM())
    check(2, generator=tiny.saying("1"))
    with pytest.raises(ValueError, match=r"The sampler and .* type 'gpt2': .* by 0\.10 nats"):
        check(0.1)
    with pytest.raises(ValueError, match=r"vLLM and .* by 0\.50 nats .* Check engine_args"):
        check(0.5, generator=rl.VLLM())
