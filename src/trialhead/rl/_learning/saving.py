"""A checkpoint's files. Tensors are stored whole and by name, so any number of learners can resume."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from safetensors.torch import load_file, save_file
from torch import Tensor

from trialhead.rl import _models
from trialhead.rl._learning.learner import Learner
from trialhead.rl._notes import note
from trialhead.rl._spec import RunSpec

_OPTIMIZER, _PROGRESS = "optimizer.safetensors", "progress.json"


class Progress(msgspec.Struct):
    model: str
    lora: str
    rows: int
    seed: int
    step: int = 0
    position: int = 0

    @classmethod
    def at_start(cls, spec: RunSpec) -> Progress:
        lora = spec.lora
        targets = lora and lora.target_modules and sorted(lora.target_modules)
        described = (
            f"LoRA(rank={lora.rank}, alpha={lora.alpha:g}, target_modules={targets})" if lora else "None"
        )
        return cls(spec.model, described, len(spec.rows), spec.seed)


def save(folder: str | None, spec: RunSpec, learner: Learner, tokenizer: Any, progress: Progress) -> None:
    """Every learner calls it, and the one with a folder writes."""

    def gathered(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {name: tensor.cpu().contiguous() for name, tensor in tensors if folder}

    state = gathered(learner.whole_optimizer_state())
    weights = gathered(learner.whole_weights()) if spec.sharded or spec.lora else None
    if folder is None:
        return
    model = learner.model
    if weights:  # Merging would round the weights under training, and shards can't be saved as they are.
        model = _models.load_model(spec.model, spec.lora)
        for name, weight in _models.trainable(model).items():
            weight.data = weights[name]
    if spec.lora:
        model.save_pretrained(os.path.join(folder, "adapter"), save_embedding_layers=False)
        model = model.merge_and_unload()
    for part in (model, tokenizer):
        part.save_pretrained(os.path.join(folder, "model"))
    save_file(state, os.path.join(folder, _OPTIMIZER))
    Path(folder, _PROGRESS).write_bytes(msgspec.json.encode(progress))


def read_progress(folder: str, spec: RunSpec) -> Progress:
    stored, now = (
        msgspec.json.decode(Path(folder, _PROGRESS).read_bytes(), type=Progress),
        Progress.at_start(spec),
    )
    if stored.lora != now.lora or (stored.model != now.model and not _has_moved(stored.model, now.model)):
        raise ValueError(
            f"The run of this name trained {stored.model!r} with lora={stored.lora}, so it can't go on with "
            f"{now.model!r} and lora={now.lora}. Give those settings again, or a new RunConfig(name=...)."
        )
    if (stored.rows, stored.seed) != (now.rows, now.seed):
        message = (
            f"The run had {stored.rows} rows and seed {stored.seed}, and now has {now.rows} and seed "
            f"{now.seed}. It goes on after prompt {stored.position} of a new order, so some rows may be "
            "repeated or skipped."
        )
        note("warning", "rl-data-changed", message)
    return msgspec.structs.replace(now, step=stored.step, position=stored.position)


def load_model(folder: str, spec: RunSpec) -> Any:
    if not spec.lora:
        return _models.load_model(os.path.join(folder, "model"))
    import peft

    model = _models.load_model(spec.model, spec.lora)
    peft.set_peft_model_state_dict(
        model, load_file(os.path.join(folder, "adapter", "adapter_model.safetensors"))
    )
    return model


def load_optimizer(folder: str, learner: Learner) -> None:
    learner.load_optimizer_state(load_file(os.path.join(folder, _OPTIMIZER)))


def _has_moved(before: str, now: str) -> bool:
    return os.path.isabs(before) and not os.path.exists(before) and os.path.isabs(now)
