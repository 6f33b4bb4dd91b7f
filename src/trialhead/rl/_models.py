"""Loads models and tokenizers, and gives them padded batches."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from trialhead.rl._spec import RunSpec
from trialhead.rl.config import LoRA


def load_tokenizer(spec: RunSpec) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(spec.model)
    if spec.chat_template is not None:
        tokenizer.chat_template = spec.chat_template
    return tokenizer


def declared_end_tokens(spec: RunSpec) -> list[int]:
    """Those at which `generate` stops."""
    try:
        config = GenerationConfig.from_pretrained(spec.model)
    except OSError:  # It has no file of its own.
        config = GenerationConfig.from_model_config(AutoConfig.from_pretrained(spec.model))
    ends: Any = config.eos_token_id
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def context_length(source: str) -> float:
    config = AutoConfig.from_pretrained(source).get_text_config()
    return getattr(config, "max_position_embeddings", None) or math.inf


def load_model(source: str, lora: LoRA | None = None) -> Any:
    """On the CPU, with dropout off: the learner must see the probabilities that the sampler drew from."""
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if lora:
        import peft

        targets = "all-linear" if lora.target_modules is None else list(lora.target_modules)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=targets
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # It corrects that setting itself.
            model = peft.get_peft_model(model, config)
        adapted = model.base_model.targeted_module_names
        for target in lora.target_modules or ():  # PEFT is content once any one of them matches.
            if not any(f".{name}".endswith(f".{target}") for name in adapted):
                raise ValueError(f"target_modules has {target!r}, and the model has no such layer. Drop it.")
    return model.eval()


def trainable(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def autocast(precision: str, device: torch.device) -> torch.autocast:
    automatic = precision == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.autocast(device.type, torch.bfloat16, enabled=automatic or precision == "bfloat16")


def cache_argument(model: Any) -> str:
    """Transformers renamed it."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values"


def left_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    """The sequences end together, so the logits that matter are the last few."""
    width = max(map(len, sequences))
    ids = torch.tensor([[0] * (width - len(each)) + list(each) for each in sequences], device=device)
    padding = torch.tensor([width - len(each) for each in sequences], device=device)
    positions = torch.arange(width, device=device) - padding[:, None]
    return {
        "input_ids": ids,
        "attention_mask": (positions >= 0).long(),
        "position_ids": positions.clamp(min=0),
    }
