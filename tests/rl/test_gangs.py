"""However the work is shared out, or cut short by a kill, the training is the same."""

import json
import os
import signal

import pytest
import torch

import trialhead
from tests.rl import tiny
from tests.rl.tiny import column, workers
from trialhead import rl, train, tune
from trialhead._history import open_run
from trialhead._model.errors import InfeasibleRequestError
from trialhead.tune.integration.ray_train import TuneReportCallback

STEPS = 5
LORA = rl.LoRA(rank=4)
RETRY_ONCE = {"failure_config": train.FailureConfig(max_failures=1)}


def algorithm(**changes):
    """Three prompts a minibatch split unevenly between two workers."""
    sizes = {"steps": STEPS, "prompts_per_step": 6, "prompts_per_minibatch": 3, "max_new_tokens": 3}
    return tiny.algorithm(**sizes | {"kl_coef": 0.1} | changes)


@pytest.fixture(scope="module")
def by_one_learner():
    return {}


@pytest.fixture
def check(fit, by_one_learner, model_folder):
    """Compares a result with that of one learner who samples too, and is never interrupted."""

    def check(result, lora=None):
        if lora not in by_one_learner:
            by_one_learner[lora] = fit("alone", algorithm=algorithm(), lora=lora)
        assert column(result, "step") == list(range(1, STEPS + 1))
        tiny.assert_same_training(result, by_one_learner[lora], model_folder)

    return check


LAYOUTS = {
    "two learners": {"learners": workers(2), "micro_batch_tokens": 24, "generation_batch_size": 5},
    "two and two, apart": {"learners": workers(2), "rollouts": workers(2)},
    "sharded": {"learners": workers(2), "strategy": "fsdp", "micro_batch_tokens": 24},
    "LoRA, apart": {"learners": workers(2), "rollouts": workers(1), "lora": LORA},
    "LoRA, sharded": {"learners": workers(2), "rollouts": workers(1), "lora": LORA, "strategy": "fsdp"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_trains_as_one_learner_does(layout, fit, check):
    check(fit(algorithm=algorithm(), **LAYOUTS[layout]), LAYOUTS[layout].get("lora"))


def test_a_learner_with_nothing_to_do_holds_nobody_up(fit):
    settings = {"algorithm": tiny.algorithm(prompts_per_step=1, max_new_tokens=1, samples_per_prompt=64)}
    alone, shared = fit("one", **settings), fit("two", **settings, learners=workers(2))
    assert column(shared, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-3)
    assert min(column(alone, "grad_norm")) > 0


def test_lora_trains_only_its_adapters_which_load_with_peft_or_merged(fit, model_folder):
    import peft

    result = fit(lora=rl.LoRA(rank=2, target_modules=["c_attn"]), algorithm=algorithm(learning_rate=1e-2))
    start, merged = tiny.load(model_folder), tiny.load(f"{result.checkpoint.path}/model")
    changed = {name for name, w in merged.state_dict().items() if not w.equal(start.state_dict()[name])}
    assert changed == {f"transformer.h.{layer}.attn.c_attn.weight" for layer in (0, 1)}
    adapted = peft.PeftModel.from_pretrained(start, f"{result.checkpoint.path}/adapter")
    tokens = torch.tensor([[1, 2, 3, 10]])
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=1e-4)
    assert result.metrics["kl"] > 0


def test_bfloat16_arithmetic_gives_nearly_the_same_gradient(fit):
    exact, rough = (
        fit(precision, precision=precision, generator=tiny.saying("12", "34", "56")).metrics["grad_norm"]
        for precision in ("float32", "bfloat16")
    )
    assert rough != exact
    assert rough == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("bound", [0, 2])
def test_episodes_come_from_the_version_that_they_name_within_the_bound(bound, fit, model_folder, tmp_path):
    log = tmp_path / "versions"

    def note_weights(model, version, requests):
        with log.open("a") as file:
            print(json.dumps([version, sum(w.double().sum().item() for w in model.parameters())]), file=file)

    result = fit(
        algorithm=algorithm(steps=8, epochs=3),
        rollouts=workers(1),
        max_staleness=bound,
        checkpoint_every=1,
        generator=tiny.watched(note_weights),
    )
    folders = [model_folder, *(f"{checkpoint.path}/model" for checkpoint, _ in result.best_checkpoints)]
    sums = [sum(w.double().sum().item() for w in tiny.load(folder).parameters()) for folder in folders]
    versions, seen = zip(*map(json.loads, log.read_text().splitlines()), strict=True)
    assert seen == pytest.approx([sums[version] for version in versions], abs=1e-6)
    staleness = [step - version for step, version in enumerate(versions)]
    assert staleness == column(result, "staleness")
    assert min(1, bound) <= max(staleness) <= bound


def test_no_learner_starts_unless_the_rollout_workers_fit_too(fit, tmp_path):
    with pytest.raises(InfeasibleRequestError, match=r"5 CPU"):
        fit(learners=workers(3), rollouts=workers(2))
    assert not (tmp_path / "run").exists()


def signalling(folder, rank, version, signum=signal.SIGKILL):
    """Signals that rank, once, as sampling with that version begins."""

    def watch(model, now, requests):
        if now == version and not (folder / "signalled").exists():
            (folder / "signalled").touch()
            os.kill(open_run(folder / "run").state.jobs["train"].live.workers[rank].pid, signum)

    return tiny.watched(watch)


@pytest.mark.parametrize("victim", ["first learner", "second learner", "rollout worker"])
def test_a_killed_worker_costs_only_the_steps_since_the_checkpoint(victim, fit, check, tmp_path):
    rank = ["first learner", "second learner", "rollout worker"].index(victim)
    result = fit(
        algorithm=algorithm(),
        learners=workers(2),
        rollouts=workers(1),
        checkpoint_every=2,
        generator=signalling(tmp_path, rank, version=3),
        run=RETRY_ONCE,
    )
    check(result)
    run = open_run(tmp_path / "run").state
    first, second = run.jobs["train"].attempts
    assert first.failure.rank == rank
    assert run.checkpoints[second.resume_from].row.report.metrics["step"] == 2


def test_a_preemption_notice_is_answered_with_a_checkpoint(fit, check, tmp_path):
    check(fit(algorithm=algorithm(), generator=signalling(tmp_path, 0, 1, signal.SIGTERM)))
    run = open_run(tmp_path / "run").state
    assert run.checkpoints[run.jobs["train"].attempts[1].resume_from].row.report.metrics["step"] in (2, 3)


def test_a_notice_that_reaches_the_reward_function_too_costs_no_episode(fit):
    def reward(completion, row):
        os.kill(os.getpid(), signal.SIGTERM)
        return len(completion)

    assert column(fit(algorithm=algorithm(steps=1), reward=reward), "failed_episodes") == [0]


@pytest.mark.parametrize("lora", [None, LORA], ids=["all weights", "LoRA"])
def test_a_run_resumes_with_other_numbers_of_learners(lora, fit, check):
    fit(algorithm=algorithm(steps=2), lora=lora)
    fit(algorithm=algorithm(steps=4), lora=lora, learners=workers(2), strategy="fsdp")
    check(fit(algorithm=algorithm(), lora=lora, rollouts=workers(1)), lora)


def test_a_finished_run_is_returned_again_and_refuses_other_adapters(fit, capfd):
    first = fit()
    assert fit().checkpoint.path == first.checkpoint.path
    assert "finished at step 3, so nothing was trained" in "".join(capfd.readouterr())
    with pytest.raises(train.TrainingFailedError, match=r"lora=None, so it can't go on with .*lora=LoRA"):
        fit(lora=LORA)


def test_a_resumed_run_is_judged_by_its_present_eval_dataset(fit):
    settings = {"reward": lambda completion, row: row.get("worth", 0), "evaluation": rl.Evaluation(stop_at=1)}
    easy, hard = (fit(**settings, eval_dataset=[{"prompt": "1", "worth": worth}]) for worth in (1, 0))
    assert (easy.metrics["step"], hard.metrics["step"], hard.metrics["eval_reward"]) == (1, 3, 0)


def test_a_sweep_finds_the_rate_that_learns(model_folder, tmp_path):
    def trial(config):
        rl.RLTrainer(
            model_folder,
            [{"prompt": "1="}],
            reward=lambda completion, row: float(completion == "7"),
            algorithm=rl.GRPO(learning_rate=config["rate"], steps=12, max_new_tokens=1),
            rollouts=train.ScalingConfig(),
            run_config=train.RunConfig(str(config["rate"]), tmp_path, callbacks=[TuneReportCallback()]),
        ).fit()

    trialhead.init(num_cpus=2)
    space = {"rate": tune.grid_search([0.0, 3e-3])}
    grid = tune.Tuner(trial, param_space=space, run_config=tune.RunConfig("sweep", tmp_path)).fit()
    assert not grid.errors
    assert grid[0].metrics["reward"] < 0.3 < 0.7 < grid[1].metrics["reward"]
    assert [len(result.metrics_dataframe) for result in grid] == [12, 12]


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("learners", "rollouts"), [(1, 0), (2, 0), (1, 1)])
def test_gpus_train_and_resume_as_a_cpu_does(strategy, learners, rollouts, fit, check):
    """Gradients go by NCCL, and so do the weights where a rollout worker has a GPU of its own."""
    if torch.cuda.device_count() < learners + rollouts:
        pytest.skip(f"needs {learners + rollouts} GPUs")
    layout = {"learners": workers(learners, use_gpu=True), "strategy": strategy, "precision": "float32"}
    layout["rollouts"] = workers(rollouts, use_gpu=True) if rollouts else None
    fit(algorithm=algorithm(steps=2), **layout)
    check(fit(algorithm=algorithm(), **layout))
