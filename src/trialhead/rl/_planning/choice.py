"""Chooses the settings that a user left open so that a run fits, or finds those that would."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from trialhead._model.units import format_bytes
from trialhead.rl import _models
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._planning import memory
from trialhead.rl._planning.sizes import (
    OVERHEAD,
    ROOMY,
    batches_of_a_sampler,
    cautious,
    episode_tokens,
    prompt_limit,
    replies_at_once,
)
from trialhead.rl._spec import Device, RunSpec
from trialhead.rl.config import LoRA
from trialhead.rl.generation import VLLM
from trialhead.rl.plan import Plan

_FULL = 0.9  # The share of a device that settings are chosen to fill. The allocator wastes some.
_FEWEST_PASS_TOKENS = 128
_PROMPTS_MEASURED = 64


class _Estimate(NamedTuple):
    spec: RunSpec
    update: int
    sampling: int
    problem: str | None


class Planner:
    def __init__(self, spec: RunSpec, chat: Chat, learner: Device, sampler: Device) -> None:
        self._spec, self._learner, self._sampler = spec, learner, sampler
        self._config, self._context = _models.load_config(spec), _models.context_length(spec)
        rows = (*spec.rows, *spec.eval_rows)
        longest = heapq.nlargest(_PROMPTS_MEASURED, rows, key=lambda row: len(str(row.prompt)))
        limit, why = prompt_limit(spec, self._context)
        if not spec.drop_long_prompts:
            chat.rows_that_fit(longest, limit, why, drop=False)
        self._prompt = int(min(max(map(chat.prompt_length, longest)), limit))
        if spec.lora:
            _models.empty_model(spec, torch.float32, self._config)  # Raises for a wrong layer's name.

    def plan(self) -> tuple[RunSpec, Plan]:
        """The spec with the chosen settings, and the plan."""
        given, notes = self._spec, []
        try:
            spec, update, sampling, problem = self._estimate(given)
            advice = list(self._advice()) if problem else []
            peaks: tuple[int | None, int | None] = (update, sampling)
        except Exception as error:  # Such as a mixture of experts, whose shapes depend on its tokens.
            spec, peaks, problem, advice = cautious(given), (None, None), None, []
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            notes.append(f"Memory is not estimated: this model can't be run on fake tensors ({cause}).")
        if self._learner.memory is None:
            notes.append("The workers' memory is not known here. To check against it, give worker_memory.")
        settings = {
            "dtype": self._learner.dtype,
            "strategy": "fsdp" if spec.sharded else "ddp",
            "gradient_checkpointing": spec.gradient_checkpointing,
            "micro_batch_tokens": spec.micro_batch_tokens,
            "generation_batch_size": spec.generation_batch_size,
        }
        if spec.generation_cache_tokens is not None:
            notes.append(f"The sampler caches at most {spec.generation_cache_tokens:,} tokens at once.")
        return spec, Plan(
            device=self._learner.kind,
            episode_tokens=self._length(spec),
            update_bytes=peaks[0],
            sampling_bytes=peaks[1],
            limit_bytes=self._learner.memory,
            settings=settings,
            problem=problem,
            advice=advice,
            notes=notes,
        )

    def _length(self, spec: RunSpec) -> int:
        return episode_tokens(spec, self._prompt, self._context)

    def _estimate(self, spec: RunSpec, is_advice: bool = False) -> _Estimate:
        """With the fastest settings that leave room, or else the most frugal."""
        length, limit = self._length(spec), self._learner.memory or math.inf
        sampling = self._sampling(replace(spec, dtype=self._dtype(spec, self._sampler)))
        beside = OVERHEAD[self._learner.kind]
        if spec.sharded and not spec.rollout_workers and not isinstance(spec.generator, VLLM):
            beside += sampling.weights if spec.generator else sampling.frozen_weights  # The rest sleeps.
        *faster, frugal = self._candidates(spec, length)
        trace = functools.partial(self._update, length=length)
        for each in () if is_advice else faster:
            try:
                update = trace(each, limit * (_FULL if each.gradient_checkpointing else ROOMY) - beside)
            except memory.OverLimit:
                continue
            break
        else:
            each, update = frugal, trace(frugal, limit - beside if is_advice else math.inf)
        each, peak, problem = self._with_sampling(
            each, sampling, 0 if spec.rollout_workers else update.resting
        )
        # Adapters are merged last, by when the C library keeps most of what the updates freed.
        before = update.peak if spec.lora else update.resting
        on_host = before + update.whole_float32 if self._learner.kind == "CPU" else 0
        if (need := max(update.peak, on_host) + beside) > limit:
            problem = f"an update needs {format_bytes(need)}, and a learner has {format_bytes(limit)}"
        return _Estimate(each, need, peak, problem)

    def _candidates(self, spec: RunSpec, length: int) -> Iterator[RunSpec]:
        if "gradient_checkpointing" in spec.automatic:
            if self._learner.memory is not None or self._learner.kind == "CPU":
                yield spec
            spec = replace(spec, gradient_checkpointing=True)
        yield spec
        least = max(length, _FEWEST_PASS_TOKENS)
        while "micro_batch_tokens" in spec.automatic and spec.micro_batch_tokens > least:
            yield (spec := replace(spec, micro_batch_tokens=max(least, spec.micro_batch_tokens // 4)))

    def _dtype(self, spec: RunSpec, device: Device) -> str:
        return device.dtype if spec.dtype == "auto" else spec.dtype

    def _update(self, spec: RunSpec, limit: float, length: int) -> memory.UpdateMemory:
        spec = replace(spec, dtype=self._dtype(spec, self._learner))
        return memory.trace_update(spec, self._config, self._prompt, length, limit)

    def _sampling(self, spec: RunSpec) -> memory.SamplingMemory:
        replies = replies_at_once(spec)
        if spec.task.max_turns > 1:
            return memory.trace_sampling(spec, self._config, replies, self._length(spec), replies)
        prompts = min(replies, max(prompts for prompts, _ in batches_of_a_sampler(spec)))
        return memory.trace_sampling(spec, self._config, prompts, self._prompt, replies)

    def _with_sampling(
        self, spec: RunSpec, traced: memory.SamplingMemory, resting: int
    ) -> tuple[RunSpec, int, str | None]:
        """The spec with a cache that fits, the peak, and why even one episode doesn't."""
        length, limit = self._length(spec), self._sampler.memory or math.inf
        held = resting + OVERHEAD[self._sampler.kind]
        least = traced.working + int(traced.cached_token * length)
        if isinstance(spec.generator, VLLM):
            least += traced.weights
            takes_share = self._sampler.kind == "GPU" and limit < math.inf
            share = spec.generator._memory_share(not spec.rollout_workers) * limit if takes_share else least
            peak = int(max(share, least) + (held if resting or not takes_share else 0))
            if least > share:
                problem = (
                    f"vLLM needs {format_bytes(least)}, and its share of the GPU is {format_bytes(share)}"
                )
                return spec, peak, problem
        else:
            held += traced.weights if spec.sharded or spec.rollout_workers else 0
            # Between turns, each episode also keeps a cache of its own.
            tokens = replies_at_once(spec) * length * (2 if spec.task.max_turns > 1 else 1)
            room = limit * _FULL - held - traced.working
            if traced.cached_token * tokens > max(room, 0) and spec.generator is None:
                tokens = max(length, int(room / traced.cached_token))
                spec = replace(spec, generation_cache_tokens=tokens)
            peak = held + traced.working + int(traced.cached_token * tokens)
        problem = f"sampling needs {format_bytes(peak)}, and a worker has {format_bytes(limit)}"
        return spec, peak, problem if peak > limit else None

    def _advice(self) -> Iterator[str]:
        for options in self._changes():
            for words, spec in options:
                try:
                    estimate = self._estimate(spec, is_advice=True)
                except Exception:  # It is over the limit, or it can't be done, as LoRA can't without PEFT.
                    continue
                if not estimate.problem:
                    yield f"{words}, which needs {format_bytes(max(estimate.update, estimate.sampling))}"
                    break

    def _changes(self) -> Iterator[list[tuple[str, RunSpec]]]:
        """Of each kind, the mildest first."""
        spec, algorithm = self._spec, self._spec.algorithm

        def setting(name: str, value: Any, **more: Any) -> tuple[str, RunSpec]:
            return f"{name}={value!r}", replace(spec, **more or {name: value})

        if "gradient_checkpointing" not in spec.automatic and not spec.gradient_checkpointing:
            yield [setting("gradient_checkpointing", True)]
        if "micro_batch_tokens" not in spec.automatic and spec.micro_batch_tokens > self._length(spec):
            yield [setting("micro_batch_tokens", self._length(spec))]
        if spec.generator is not None and not isinstance(spec.generator, VLLM):
            yield [setting("generation_batch_size", size) for size in (32, 8, 1)]
        if isinstance(spec.generator, VLLM):
            engines = [
                dataclasses.replace(spec.generator, gpu_memory_utilization=it) for it in (0.7, 0.5, 0.3)
            ]
            words = "VLLM(gpu_memory_utilization={0.gpu_memory_utilization})".format
            yield [(words(engine), replace(spec, generator=engine)) for engine in engines]
        if self._dtype(spec, self._learner) == "float32":
            yield [setting("dtype", "bfloat16")]
        if not spec.sharded and spec.learners > 1:
            yield [setting("strategy", "fsdp", sharded=True)]
        if self._learner.kind == "GPU":
            counts = [spec.learners * factor for factor in (2, 4, 8, 16)]
            yield [
                (f"{n} learners with strategy='fsdp'", replace(spec, learners=n, sharded=True))
                for n in counts
            ]
        if not spec.lora:
            yield [("lora=rl.LoRA()", replace(spec, lora=LoRA()))]
        if spec.measure_kl and not spec.lora:
            yield [("kl_coef=0 with measure_kl=False", replace(spec, measure_kl=False))]
        plain: Any = {"overlong_tokens": None} if hasattr(algorithm, "overlong_tokens") else {}
        lengths = [length for part in (2, 4, 8) if (length := algorithm.max_new_tokens // part)]
        shorter = [dataclasses.replace(algorithm, max_new_tokens=length, **plain) for length in lengths]
        yield [setting("max_new_tokens", each.max_new_tokens, algorithm=each) for each in shorter]
