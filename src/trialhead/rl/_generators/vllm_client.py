"""The worker's end of a vLLM engine, which runs in a child process and is reached through a socket pair."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trialhead._engines.launchers.fork.template import anonymous_file
from trialhead.rl import _models
from trialhead.rl._generators import vllm_server
from trialhead.rl._generators.protocol import NamedWeights, in_buckets
from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import VLLM, Completion, GenerationRequest

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM can make room for.
_WAIT_S = 0.01
_OF_THE_GANG = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class VLLMGenerator:
    lockstep = False

    def __init__(
        self,
        spec: RunSpec,
        settings: VLLM,
        end_tokens: Collection[int],
        device: torch.device,
        scratch: str,
        sleeps: bool,
    ) -> None:
        self._end_tokens, self._scratch, self._sleeps = sorted(end_tokens), scratch, sleeps
        self._python = os.fspath(settings.python or sys.executable)
        self._lora = _models.lora_config(spec) if spec.lora else None
        self._waiting: list[tuple[int, list[int], dict[str, Any]]] = []
        arguments = _engine_arguments(spec, settings, device, sleeps, self._lora)
        self._memory = anonymous_file()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            shared = (theirs.fileno(), self._memory)
            try:
                self._process = subprocess.Popen(
                    [self._python, vllm_server.__file__, *map(str, shared)],
                    stdin=subprocess.DEVNULL,
                    env=_environment(settings, device),
                    pass_fds=shared,
                )
            except OSError as error:
                raise ValueError(
                    f"python is {self._python!r}, which can't be run on {socket.gethostname()}: "
                    f"{error.strerror}. Give rl.VLLM the path of a Python that has vLLM."
                ) from None
        torch.cuda.empty_cache()
        self._send("start", arguments)
        try:
            self._empty_model = _models.empty_model(spec, torch.float32, _models.load_config(spec))
            self._receive()
        except BaseException:
            self.close()
            raise

    def load_weights(self, weights: NamedWeights, version: int) -> None:
        torch.cuda.empty_cache()  # What a learner has freed must be free for vLLM too.
        if self._lora:
            self._send(
                "load_adapter", self._scratch, json.loads(json.dumps(self._lora.to_dict(), default=list))
            )
        else:
            self._send("load_weights")
        for bucket in in_buckets(weights):
            self._send(*self._write(self._as_stored(bucket)))
            self._receive()
        self._send()
        self._receive()

    def sleep(self) -> None:
        if self._sleeps:  # Level 2 drops the weights. Level 1 keeps them on the host, for new adapters.
            self._send("sleep", 1 if self._lora else 2)
            self._receive()

    def wake(self) -> None:
        if self._sleeps:
            torch.cuda.empty_cache()
            self._send("wake")
            self._receive()

    def submit(self, episode: int, request: GenerationRequest, is_last: bool) -> None:
        settings = {
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            "stop": list(request.stop),
            "detokenize": bool(request.stop),
            "skip_special_tokens": False,
            "stop_token_ids": self._end_tokens,
            "ignore_eos": True,  # It is among those.
        }
        self._waiting.append((episode, list(request.tokens), settings))

    def step(self) -> list[tuple[int, Completion]]:
        if self._waiting:
            self._send("sample", self._waiting)
            self._waiting = []
        ended = self._receive() if self._connection.poll(_WAIT_S) else []
        return [(episode, Completion(*reply)) for episode, *reply in ended]

    def release(self, episode: int) -> None:
        """vLLM's prefix cache keeps what it has room for."""

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        os.close(self._memory)

    def _as_stored(self, bucket: dict[str, Tensor]) -> dict[str, Tensor]:
        """vLLM knows weights as files have them. In memory, some have other names, and experts are fused."""
        if self._lora:
            return {name.replace(".default", ""): weight for name, weight in bucket.items()}
        stored: dict[str, Tensor] = revert_weight_conversion(self._empty_model, bucket)
        return stored

    def _write(self, bucket: dict[str, Tensor]) -> Iterator[tuple[str, str, list[int], int, int]]:
        os.ftruncate(
            self._memory, max(os.fstat(self._memory).st_size, sum(w.nbytes for w in bucket.values()))
        )
        memory, start = torch.frombuffer(mmap.mmap(self._memory, 0), dtype=torch.uint8), 0
        for name, weight in bucket.items():
            end = start + weight.nbytes
            memory[start:end].view(weight.dtype).view(weight.shape).copy_(weight)
            yield name, str(weight.dtype).removeprefix("torch."), list(weight.shape), start, end
            start = end

    def _send(self, *message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is found when its answer is read.
            self._connection.send(message)

    def _receive(self) -> Any:
        try:
            value, error = self._connection.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            how = f"with exit code {code}" if code >= 0 else f"({signal.strsignal(-code)})"
            raise RuntimeError(f"vLLM's process ended {how}. Its output is in this worker's log.") from None
        if error == "ModuleNotFoundError: No module named 'vllm'":
            raise ImportError(
                f"{self._python} has no vLLM. Run `pip install vllm` in an environment of its own, and give "
                "that one's Python as rl.VLLM(python=...)."
            )
        if error:
            raise RuntimeError(f"vLLM raised {error}\nIts traceback is in this worker's log.")
        return value


def _engine_arguments(
    spec: RunSpec, settings: VLLM, device: torch.device, sleeps: bool, lora: Any
) -> dict[str, Any]:
    arguments = {
        "model": spec.model,
        "revision": spec.revision,
        "dtype": str(_models.compute_dtype(spec, device)).removeprefix("torch."),
        "seed": spec.seed,
        "max_model_len": settings.max_model_len,
        "max_num_seqs": spec.generation_batch_size,
        "gpu_memory_utilization": settings._memory_share(beside_learner=not spec.rollout_workers),
        "enable_sleep_mode": sleeps and device.type == "cuda",
        "logprobs_mode": "processed_logprobs",  # The default ignores the temperature.
        "generation_config": "vllm",  # The default takes top-k and the like from the model's folder.
    }
    if lora:
        rank = max(lora.r, *lora.rank_pattern.values(), 1)
        room = next((each for each in _LORA_RANKS if each >= rank), rank)
        arguments |= {"enable_lora": True, "max_lora_rank": room}
    if device.type == "cpu":
        # There, a seeded request whose prompt is split between passes crashes the engine.
        arguments |= {"enable_chunked_prefill": False, "enforce_eager": True}
        if settings.gpu_memory_utilization is None:  # It would be a share of the host's memory.
            arguments |= {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 1 << 30}
    return {**arguments, **settings.engine_args}


def _environment(settings: VLLM, device: torch.device) -> dict[str, str]:
    dropped = (*_OF_THE_GANG, *(("PYTHONPATH", "PYTHONHOME") if settings.python else ()))
    environment = {
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        **{name: value for name, value in os.environ.items() if name not in dropped},
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Weights reach the model through an iterator.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)  # Sleep doesn't work with expandable segments.
    environment.pop("PYTORCH_ALLOC_CONF", None)
    if device.type == "cuda" and (visible := environment.get("CUDA_VISIBLE_DEVICES")):
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index]
    if os.sep in (python := os.fspath(settings.python or "")):  # For the tools that it builds kernels with.
        environment["PATH"] = os.pathsep.join((os.path.dirname(python), environment.get("PATH", os.defpath)))
    return environment
