"""However the work is shared out, or cut short by a kill, the training is the same."""

import json
import os
import signal

import pytest
import torch
import transformers

import trialhead
from tests.rl import learners, tiny
from tests.rl.tiny import column, workers
from trialhead import rl, train, tune
from trialhead._history import open_run
from trialhead._model.errors import InfeasibleRequestError
from trialhead.rl._planning.sizes import OVERHEAD
from trialhead.rl._records import Episode, Group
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
    "sharded": {
        "learners": workers(2),
        "strategy": "fsdp",
        "micro_batch_tokens": 24,
        "gradient_checkpointing": True,
    },
    "LoRA, sharded": {"learners": workers(2), "rollouts": workers(1), "lora": LORA, "strategy": "fsdp"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_trains_as_one_learner_does(layout, fit, check):
    check(fit(algorithm=algorithm(), **LAYOUTS[layout]), LAYOUTS[layout].get("lora"))


def test_unused_weights_and_a_learner_with_nothing_to_do_hold_nobody_up(fit, tmp_path):
    """One prompt with one-token replies is a single row, so the second learner gets none."""
    text = tiny.model("llama").config.to_diff_dict() | {"model_type": "gemma3_text", "rope_parameters": None}
    vision = {"hidden_size": 9, "intermediate_size": 7, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    for part in (transformers.Gemma3ForConditionalGeneration(config), tiny.tokenizer()):
        part.save_pretrained(folder := tmp_path / "model")

    def run(name, steps, **layout):
        sizes = {"prompts_per_step": 1, "max_new_tokens": 1, "samples_per_prompt": 64}
        return fit(name, model=folder, algorithm=tiny.algorithm(steps=steps, **sizes), **layout)

    run("two", 2, learners=workers(2))
    shared, alone = run("two", 4, learners=workers(2), strategy="fsdp"), run("one", 4)
    tiny.assert_same_training(shared, alone, folder)
    start, end = tiny.load(folder).state_dict(), tiny.weights(shared)
    assert all(end[name].equal(start[name]) for name in start if "vision_tower" in name)


@pytest.mark.parametrize("lora", [None, LORA], ids=["all weights", "LoRA"])
def test_shards_in_bfloat16_train_as_one_learner_in_bfloat16_does(lora, fit, model_folder):
    """The second group of each step has equal rewards, so its passes have no gradient."""
    replies = ["12", "345", "6", "78", "78", "78"]
    settings = {"lora": lora, "dtype": "bfloat16", "micro_batch_tokens": 1}
    settings["algorithm"] = tiny.algorithm(
        prompts_per_step=4, samples_per_prompt=3, max_new_tokens=3, kl_coef=0
    )
    result = fit(
        dataset=[{"prompt": "1="}],
        reward=lambda completion, row: len(completion),
        generator=tiny.saying(*replies),
        learners=workers(2),
        strategy="fsdp",
        **settings,
    )

    episodes = [
        Episode((1, 10), list(map(int, it)), list(range(len(it))), [-2.0] * len(it), len(it))
        for it in replies
    ]
    alone, groups = (
        learners.alone(model_folder, **settings),
        [Group(0, 0, episodes[:3]), Group(0, 0, episodes[3:])],
    )
    rows = [alone.update(groups * 2, step) for step in (1, 2, 3)]
    assert column(result, "kl")[0] == 0 < column(result, "kl")[2]
    for name in ("grad_norm", "entropy", "logprob_gap"):
        assert column(result, name) == pytest.approx([row[name] for row in rows], rel=5e-3)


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
    notice = signalling(tmp_path, 0, 1, signal.SIGTERM)
    check(result := fit(algorithm=algorithm(), eval_dataset=tiny.copy_rows()[1][:4], generator=notice))
    run = open_run(tmp_path / "run").state
    saved = run.checkpoints[run.jobs["train"].attempts[1].resume_from].row.report.metrics
    assert saved["step"] in (2, 3)
    assert (saved["eval_reward"], saved["eval_step"]) == (None, None)  # The last was of other weights.
    assert result.get_best_checkpoint("eval_reward", "min").path == result.checkpoint.path


def test_a_notice_that_reaches_the_reward_function_too_costs_no_episode(fit):
    def reward(completion, row):
        os.kill(os.getpid(), signal.SIGTERM)
        return len(completion)

    assert column(fit(algorithm=algorithm(steps=1), reward=reward), "failed_episodes") == [0]


@pytest.mark.parametrize("lora", [None, LORA], ids=["all weights", "LoRA"])
def test_a_run_resumes_with_other_numbers_of_learners(lora, fit, check):
    fit(algorithm=algorithm(steps=2), lora=lora, learners=workers(2 if lora else 1))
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


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, LORA], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gpus_learn_in_bfloat16_within_the_planned_memory(strategy, lora, tmp_path):
    class Measured(rl.GRPO):
        def loss(self, batch):
            losses, _ = super().loss(batch)
            return losses, {"peak": torch.full_like(losses, torch.cuda.max_memory_allocated())}

    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "eos_token_id": None}
    trainer = rl.RLTrainer(
        tiny.save(tmp_path / "model", "llama", max_position_embeddings=2048, **shape),
        [{"prompt": str(number) * 2000} for number in range(8)],
        reward=lambda completion, row: completion.count("7"),
        algorithm=Measured(learning_rate=1e-4, steps=3, max_new_tokens=8),
        learners=workers(min(2, torch.cuda.device_count()), use_gpu=True),
        strategy=strategy,
        lora=lora,
        gradient_checkpointing=True,
        run_config=train.RunConfig(storage_path=tmp_path),
    )
    plan, result = trainer.plan(), trainer.fit()
    assert result.metrics["loss_peak"] == pytest.approx(plan.peak_bytes - OVERHEAD["GPU"], rel=0.15)
    assert max(column(result, "logprob_gap")) < 0.1
    assert result.metrics["kl"] > 0
