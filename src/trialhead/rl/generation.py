"""What samples replies: the settings of vLLM, and what a generator of your own must do."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trialhead._model.checks import check_count, check_type
from trialhead.rl._checks import check_number

_SET_BY_THE_RUN = {
    "model": "Give it to RLTrainer",
    "revision": "Give it to RLTrainer",
    "tokenizer": "The model's own is used",
    "seed": "Give it to RLTrainer",
    "gpu_memory_utilization": "Give it to VLLM itself",
    "max_model_len": "Give it to VLLM itself",
    "max_num_seqs": "Give RLTrainer(generation_batch_size=...)",
    "logprobs_mode": "The learner needs the log-probabilities that were drawn from",
    "generation_config": "The algorithm says how to sample",
    "override_generation_config": "The algorithm says how to sample",
    "skip_tokenizer_init": "Stop strings need the tokenizer",
    "enable_sleep_mode": "vLLM sleeps whenever it shares a GPU with a learner",
    "enable_lora": "Give RLTrainer(lora=...)",
    "max_lora_rank": "Give RLTrainer(lora=...)",
    "distributed_executor_backend": "Each engine is one process",
    **dict.fromkeys(
        ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        "Each engine has one GPU. For more engines, raise the num_workers of rollouts",
    ),
}


@dataclass(frozen=True, kw_only=True)
class VLLM:
    """Samples with vLLM. Each sampling worker runs one engine, in a process of its own.

    Args:
        python: The path of a Python that has vLLM, the same on every node. It doesn't need trialhead. By
            default, the worker's own.
        gpu_memory_utilization: The share of the GPU's memory that the engine takes. By default 0.9 on a
            rollout worker, and 0.5 beside a learner, to whom it gives the memory back during updates.
        max_model_len: The most tokens in an episode. By default, the model's context.
        engine_args: More arguments for `vllm.LLM`, as values that JSON can hold.
    """

    python: str | os.PathLike[str] | None = None
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    engine_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_type("python", self.python, (str, os.PathLike), "the path of a Python that has vLLM")
        if self.python is not None:
            path = os.path.expanduser(self.python)
            if os.path.isdir(path):
                raise ValueError(f"python is {path!r}, a folder. Give the program, such as its bin/python.")
            # Workers don't run in the launch folder. A link stays one, or it would leave its environment.
            object.__setattr__(self, "python", os.path.abspath(path) if os.sep in path else path)
        if (share := self.gpu_memory_utilization) is not None:
            check_number("gpu_memory_utilization", share, above=True)
            if share > 1:
                raise ValueError(f"gpu_memory_utilization is {share!r}. Give a share of at most 1.")
        if self.max_model_len is not None:
            check_count("max_model_len", self.max_model_len, least=2)
        if not isinstance(self.engine_args, Mapping):
            raise TypeError(f"engine_args is {self.engine_args!r}. Give a dict of arguments for vllm.LLM.")
        for name, value in self.engine_args.items():
            if name in _SET_BY_THE_RUN:
                raise ValueError(f"engine_args has {name!r}, which the run sets. {_SET_BY_THE_RUN[name]}.")
            try:
                json.dumps(value)
            except TypeError:
                raise TypeError(
                    f"engine_args has {name}={value!r}. Give numbers, text, lists or dicts, since it goes to "
                    "another process."
                ) from None

    def _memory_share(self, beside_learner: bool) -> float:
        return self.gpu_memory_utilization or (0.5 if beside_learner else 0.9)


class GenerationRequest(NamedTuple):
    """One reply that a `Generator` is to sample.

    Args:
        tokens: The context. Every request of a group starts with the same one.
        max_new_tokens: The longest reply.
        temperature: 0 is greedy.
        stop: Strings that end the reply.
        seed: Draw from this alone, so that the run doesn't depend on how its work is shared out.
        top_p: Draw only from the likeliest tokens that together have this probability.
    """

    tokens: tuple[int, ...]
    max_new_tokens: int
    temperature: float
    stop: tuple[str, ...]
    seed: int
    top_p: float = 1.0


class Completion(NamedTuple):
    """One sampled reply.

    Args:
        tokens: With the end token or stop string, if there was one.
        logprobs: Of each token, in the distribution that it was drawn from: after temperature and top-p.
        truncated: Whether it was cut off at `max_new_tokens`.
    """

    tokens: list[int]
    logprobs: list[float]
    truncated: bool


class Generator(Protocol):
    """Made on each sampling worker by `RLTrainer(generator=factory)`, as `factory(model, tokenizer)`."""

    def generate(self, requests: Sequence[GenerationRequest], version: int) -> list[Completion]:
        """Returns one completion for each request, in order.

        Args:
            requests: The replies to sample.
            version: Changes whenever the weights in `model` have.
        """
