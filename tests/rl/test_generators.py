"""The generators that need no engine, and all of an engine's life that can be shown without vLLM."""

import sys
import venv

import msgspec
import pytest
import torch

from tests.rl import tiny
from tests.rl.generator_contract import CPU, GeneratorContract
from trialhead import rl
from trialhead.rl._episodes.chat import load_chat
from trialhead.rl._generators.create import create_generator
from trialhead.rl._generators.protocol import in_buckets


class TestBuiltIn(GeneratorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def make(cls):
        return lambda spec, chat, scratch: create_generator(spec, chat, CPU, scratch, pytest.fail)


class TestFactory(GeneratorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def make(cls):
        def make(spec, chat, scratch):
            spec = msgspec.structs.replace(spec, generator=tiny.watched(lambda *_: None))
            return create_generator(spec, chat, CPU, scratch, pytest.fail)

        return make


def test_buckets_keep_every_weight_in_order_and_stay_under_their_limit():
    sizes = [1, 2, 9, 3, 1, 1]
    weights = [(f"w{n}", torch.zeros(size)) for n, size in enumerate(sizes)] + [
        ("half", torch.zeros(1).half())
    ]
    buckets = [list(bucket) for bucket in in_buckets(iter(weights), most_bytes=16)]
    assert buckets == [["w0", "w1"], ["w2"], ["w3", "w4"], ["w5"], ["half"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"python": 3}, "python is 3. Give the path"),
        ({"python": sys.prefix}, "a folder. Give the program"),
        ({"gpu_memory_utilization": 90}, "is 90. Give a share of at most 1"),
        ({"gpu_memory_utilization": 0}, "above 0"),
        ({"max_model_len": "4k"}, "max_model_len is '4k'"),
        ({"engine_args": ["--enforce-eager"]}, "Give a dict"),
        ({"engine_args": {"tensor_parallel_size": 2}}, "one GPU.*num_workers of rollouts"),
        ({"engine_args": {"logprobs_mode": "raw_logits"}}, "'logprobs_mode', which the run sets"),
        ({"engine_args": {"dtype": torch.half}}, "dtype=torch.float16. Give numbers, text"),
    ],
)
def test_a_bad_setting_of_vllm_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.VLLM(**settings)


def test_a_python_that_cannot_run_vllm_is_named(model_folder, tmp_path):
    def start(python):
        trainer = rl.RLTrainer(
            model_folder, [{"prompt": "1"}], reward=tiny.copy_reward(), generator=rl.VLLM(python=python)
        )
        create_generator(trainer._spec, load_chat(trainer._spec), CPU, str(tmp_path), pytest.fail)

    venv.create(tmp_path / "empty", symlinks=True)
    with pytest.raises(ImportError, match=r"empty/bin/python has no vLLM. Run `pip install vllm`"):
        start(tmp_path / "empty/bin/python")
    with pytest.raises(ValueError, match=r"absent', which can't be run on .*: No such file"):
        start(tmp_path / "absent")
    with pytest.raises(RuntimeError, match="vLLM's process ended with exit code 1"):
        start("false")
