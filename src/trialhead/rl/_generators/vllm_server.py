"""Runs vLLM for one worker, as `python vllm_server.py SOCKET MEMORY`: two descriptors that it inherits.

That Python may have another torch and no trialhead. So this imports none of trialhead, messages hold only
built-in types, and weights come as bytes in the shared memory.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self, connection: Connection, memory: int) -> None:
        self._connection, self._memory = connection, memory
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._engine: Any = None
        self._adapter: Any = None
        self._adapters_loaded = 0
        self._asleep: list[str] = []

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            if self._engine is None or not self._engine.has_unfinished_requests() or not self._inbox.empty():
                method, *arguments = self._inbox.get()
                getattr(self, method)(*arguments)
            elif ended := [_reply(output) for output in self._engine.step() if output.finished]:
                self._answer(ended)

    def start(self, arguments: dict[str, Any]) -> None:
        import vllm

        self._llm = vllm.LLM(**arguments)
        self._engine = self._llm.llm_engine
        self._answer()

    def sample(self, requests: list[tuple[int, list[int], dict[str, Any]]]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for episode, tokens, settings in requests:
            wanted = SamplingParams(**settings, logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY)
            prompt = {"type": "token", "prompt_token_ids": tokens}
            self._engine.add_request(str(episode), prompt, wanted, lora_request=self._adapter)

    def load_weights(self) -> None:
        self._wake("weights")
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._weights()})
        self._llm.apply_model(_refresh_tied_heads)
        self._forget()

    def load_adapter(self, parent: str, config: dict[str, Any]) -> None:
        from safetensors.torch import save_file
        from vllm.lora.request import LoRARequest

        self._wake("weights")
        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
            shutil.rmtree(self._adapter.lora_path)
        self._adapters_loaded += 1  # Under an old id, vLLM would go on with the old adapter.
        os.mkdir(folder := os.path.join(parent, str(self._adapters_loaded)))
        save_file(dict(self._weights()), os.path.join(folder, "adapter_model.safetensors"))
        with open(os.path.join(folder, "adapter_config.json"), "w") as file:
            json.dump(config, file)
        self._adapter = LoRARequest(f"adapter-{self._adapters_loaded}", self._adapters_loaded, folder)
        self._engine.add_lora(self._adapter)
        self._forget()

    def sleep(self, level: int) -> None:
        self._llm.sleep(level)
        self._asleep = ["weights", "kv_cache"]
        self._answer()

    def wake(self) -> None:
        self._wake("weights")
        self._wake("kv_cache")
        self._answer()

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._asleep.remove(part)
            self._llm.wake_up([part])

    def _forget(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which is of the old weights.")
        self._answer()

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """Copied out, so that the worker can write the next bucket while this one is loaded."""
        import torch

        while layout := self._inbox.get():
            memory = torch.frombuffer(mmap.mmap(self._memory, 0), dtype=torch.uint8)
            bucket = [
                (name, memory[start:end].view(getattr(torch, dtype)).view(shape).clone())
                for name, dtype, shape, start, end in layout
            ]
            self._answer()
            yield from bucket

    def _answer(self, value: Any = None) -> None:
        self._connection.send((value, None))

    def _listen(self) -> None:
        """In a thread, so that the worker can always send."""
        try:
            while True:
                self._inbox.put(self._connection.recv())
        finally:
            os._exit(0)


def _refresh_tied_heads(model: Any) -> None:
    """A reload passes over a tied head. On a CPU, that would keep its packed copy of the old weights."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    layers = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    for layer in layers:
        if any(other is not layer and other.weight is layer.weight for other in layers):
            layer.quant_method.process_weights_after_loading(layer)


def _reply(output: Any) -> tuple[int, list[int], list[float], bool]:
    (reply,) = output.outputs
    if reply.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a reply with the reason {reply.finish_reason!r}.")
    logprobs = [place[token].logprob for token, place in zip(reply.token_ids, reply.logprobs, strict=True)]
    return int(output.request_id), list(reply.token_ids), logprobs, reply.finish_reason == "length"


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Even if it is stuck and can't listen.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The step under way must outlast a preemption notice.
    socket, memory = map(int, sys.argv[1:])
    os.set_inheritable(socket, False)  # Or a compiler that it started would hide its death.
    connection = Connection(socket)
    try:
        Server(connection, memory).serve()
    except BaseException as error:
        traceback.print_exc()
        connection.send((None, f"{type(error).__name__}: {error}"))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
