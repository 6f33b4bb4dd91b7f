"""The tests that need vLLM. `scripts/test-vllm PYTHON` runs them; pytest doesn't find them by itself."""

import contextlib
import os
import signal

import msgspec
import psutil
import pytest
import torch

from tests.rl import tiny
from tests.rl.generator_contract import GeneratorContract
from tests.rl.tiny import column, workers
from trialhead import rl, train
from trialhead._history import open_run
from trialhead.rl._generators.vllm_client import VLLMGenerator

PYTHON = os.environ["PYTHON_WITH_VLLM"]
ON_GPU = torch.cuda.is_available()
VLLM = rl.VLLM(python=PYTHON, gpu_memory_utilization=0.2 if ON_GPU else None)


class TestVLLM(GeneratorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def make(cls):
        def make(spec, chat, scratch):
            spec = msgspec.structs.replace(spec, dtype="float32")
            device = torch.device("cuda:0" if ON_GPU else "cpu")
            return VLLMGenerator(spec, VLLM, chat.end_tokens, device, scratch, sleeps=True)

        return make


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama", num_attention_heads=2)


def engines():
    """Those that this test's run started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if "vllm_server.py" in " ".join(process.cmdline()[:2]) else []
    return found


class Killing(train.UserCallback):
    """Kills the engine or its worker, once, when that step is reported."""

    def __init__(self, engine_at, worker_at):
        self.victims = {engine_at: lambda engine: engine, worker_at: psutil.Process.parent}
        self.seen, self.rows = [], []

    def after_report(self, run_context, metrics, checkpoint):
        self.rows.append(metrics[0])
        if victim := self.victims.pop(metrics[0]["step"], None):
            (engine,) = engines()
            self.seen.append(engine)
            victim(engine).send_signal(signal.SIGKILL)


def test_a_run_learns_through_vllm_and_outlives_its_death(fit, tmp_path):
    killing = Killing(engine_at=12, worker_at=None)
    result = fit(
        algorithm=tiny.algorithm(steps=40, max_new_tokens=1, learning_rate=2e-3, prompts_per_step=8),
        dataset=[{"prompt": f"{a}{b}", "answer": str(b)} for a in range(10) for b in range(10) if a != b],
        eval_dataset=[{"prompt": f"{a}{a}{b}", "answer": str(b)} for a in range(3) for b in range(10)],
        reward=lambda completion, row: float(completion == row["answer"]),
        learners=workers(1, use_gpu=ON_GPU),
        generator=VLLM,
        run={"failure_config": train.FailureConfig(max_failures=1), "callbacks": [killing]},
    )
    print(result.metrics_dataframe[["step", "reward", "eval_reward", "logprob_gap"]][::3])
    assert column(result, "eval_reward")[0] < 0.3 < 0.7 < result.metrics["eval_reward"]
    assert result.metrics_dataframe["logprob_gap"].max() < (0.05 if ON_GPU else 1e-3)
    first, _ = open_run(tmp_path / "run").state.jobs["train"].attempts
    assert "vLLM's process ended (Killed)" in first.failure.message
    assert not engines()


def test_a_rollout_workers_engine_takes_adapters_and_dies_with_it(fit):
    killing = Killing(engine_at=None, worker_at=6)
    with pytest.raises(train.TrainingFailedError):
        fit(
            algorithm=tiny.algorithm(steps=1000, learning_rate=1e-2, prompts_per_step=4),
            lora=rl.LoRA(rank=4),
            rollouts=workers(1, use_gpu=ON_GPU),
            generator=VLLM,
            run={"callbacks": [killing]},
        )
    assert not psutil.wait_procs(killing.seen, timeout=60)[1]
    assert max(row["logprob_gap"] for row in killing.rows) < (0.05 if ON_GPU else 1e-3)
    assert killing.rows[-1]["kl"] > 1e-3
