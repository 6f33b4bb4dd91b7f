"""Loads models, adapters and tokenizers."""

from __future__ import annotations

import copy
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import VLLM

_CPU = torch.device("cpu")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def load_tokenizer(spec: RunSpec) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(spec.model, revision=spec.revision)
    if spec.chat_template is not None:
        tokenizer.chat_template = spec.chat_template
    return tokenizer


def load_config(spec: RunSpec) -> Any:
    return AutoConfig.from_pretrained(spec.model, revision=spec.revision)


def declared_end_tokens(spec: RunSpec) -> list[int]:
    """Those at which `generate` stops."""
    try:
        config = GenerationConfig.from_pretrained(spec.model, revision=spec.revision or "main")
    except OSError:  # It has no file of its own.
        config = GenerationConfig.from_model_config(load_config(spec))
    ends: Any = config.eos_token_id
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def context_length(spec: RunSpec) -> float:
    own = getattr(load_config(spec).get_text_config(), "max_position_embeddings", None) or math.inf
    return min(own, (isinstance(spec.generator, VLLM) and spec.generator.max_model_len) or math.inf)


def ordinary_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Some to try the model on."""
    words, special = model.get_input_embeddings().weight.shape[0], set(tokenizer.all_special_ids)
    return [token for token in range(min(1000, words)) if token not in special]


def compute_dtype(spec: RunSpec, device: torch.device) -> torch.dtype:
    automatic = spec.dtype == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if automatic or spec.dtype == "bfloat16" else torch.float32


def load_pretrained(
    source: str, dtype: torch.dtype = torch.float32, device: torch.device = _CPU, revision: str | None = None
) -> Any:
    """With dropout off: the learner must see the probabilities that the sampler drew from."""
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    straight_there = None if device == _CPU else {"": device}
    model: Any = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, device_map=straight_there, revision=revision
    )
    _record_tie(model)  # Whatever the config says, a head that the files hold apart stays so.
    with torch.device("meta"):  # Loading forgets which weights are fixed, such as a table of sinusoids.
        built = type(model)(copy.deepcopy(model.config))
    for name, weight in built.named_parameters():
        if not weight.requires_grad:
            model.get_parameter(name).requires_grad_(False)
    return model.eval()


def load_model(spec: RunSpec, dtype: torch.dtype = torch.float32, device: torch.device = _CPU) -> Any:
    """The model that the run starts from. Its adapters are float32, and alike in every process."""
    model = load_pretrained(spec.model, dtype, device, spec.revision)
    if not spec.lora:
        return model
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(spec.seed)
        model = _with_adapters(model, lora_config(spec), spec.lora.target_modules)
    if spec.lora.adapter is not None:
        _load_adapter(model, os.fspath(spec.lora.adapter))
    return model


def load_for_sampling(spec: RunSpec, device: torch.device) -> Any:
    model = load_model(spec, dtype := compute_dtype(spec, device), device)
    if spec.lora:
        cast_adapters(model, dtype)
    return model


def empty_model(spec: RunSpec, dtype: torch.dtype, config: Any, generation_config: Any = None) -> Any:
    """On the meta device."""
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)  # type: ignore[no-untyped-call]
        model.generation_config = generation_config or model.generation_config
        return (
            _with_adapters(model, lora_config(spec), spec.lora.target_modules) if spec.lora else model.eval()
        )


def configs_of(model: Any) -> tuple[Any, Any]:
    """What `empty_model` needs to make the same model."""
    model = without_wrapper(model)
    return model.config, model.generation_config


def tensors_of(model: Any) -> dict[str, Tensor]:
    model = without_wrapper(model)
    return dict(
        (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    )


def trainable(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def without_wrapper(model: Any) -> Any:
    """The Transformers model inside PEFT's, which still has the adapters in its layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def cast_adapters(model: Any, dtype: torch.dtype) -> None:
    for name, weight in trainable(model).items():
        parent, _, own = name.rpartition(".")
        setattr(model.get_submodule(parent), own, torch.nn.Parameter(weight.detach().to(dtype)))


def lora_config(spec: RunSpec) -> Any:
    import peft

    lora = spec.lora
    assert lora is not None
    if lora.adapter is None:
        targets = "all-linear" if lora.target_modules is None else list(lora.target_modules)
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    else:
        config = peft.PeftConfig.from_pretrained(os.fspath(lora.adapter))
        if not isinstance(config, peft.LoraConfig):
            raise ValueError(
                f"adapter is {lora.adapter!r}, which has a {type(config).__name__}. Give a LoRA."
            )
        if str(config.init_lora_weights).lower().startswith(_CHANGE_THE_BASE):
            raise ValueError(
                f"adapter is {lora.adapter!r}, whose init_lora_weights={config.init_lora_weights!r} changes "
                "the model's own weights. Convert it to a plain LoRA with PEFT, or merge it into the model."
            )
    config.task_type, config.inference_mode = "CAUSAL_LM", False
    config.base_model_name_or_path, config.revision = None, spec.revision
    return config


def adapter_names(model: Any) -> dict[str, str]:
    """The names of the trained weights, by their keys in PEFT's file."""
    import peft

    names = list(trainable(model))
    numbers = {name: torch.tensor(number) for number, name in enumerate(names)}
    keys = peft.get_peft_model_state_dict(model, numbers, save_embedding_layers=False)
    return {key: names[int(number)] for key, number in keys.items()}


def read_adapter(model: Any, source: str) -> dict[str, Tensor]:
    """A stored adapter's values, by the names of the model's trained weights."""
    import peft

    names, stored = adapter_names(model), peft.load_peft_weights(source, device="cpu")
    own = dict(model.named_parameters(remove_duplicate=False))
    for key in sorted(names.keys() | stored.keys()):
        if key not in stored:
            problem = f"lacks {key}"
        elif key in names:
            shapes = tuple(stored[key].shape), tuple(own[names[key]].shape)
            problem = "" if shapes[0] == shapes[1] else "has {} of shape {}, not {}".format(key, *shapes)
        else:  # PEFT also stores the embeddings under an adapted head.
            is_same = key in own and torch.equal(stored[key].to(own[key]), own[key])
            problem = "" if is_same else f"has a {key} that the model has not"
        if problem:
            raise ValueError(f"The adapter {source!r} {problem}. Give the model that it was trained on.")
    return {name: stored[key] for key, name in names.items()}


def load_merged(adapter: str, source: str | None = None) -> Any:
    """A plain float32 model that gives the logits of `source` with this adapter."""
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    model = load_pretrained(source or config.base_model_name_or_path, revision=config.revision)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied := head.weight is embeddings.weight:  # Merging into one would change the other too.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    config.inference_mode, config.base_model_name_or_path = False, None
    _load_adapter(model := _with_adapters(model, config), adapter)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*tie_word_embeddings")
        model = model.merge_and_unload()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied and torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
    _record_tie(model)
    return model.requires_grad_(True)


def _record_tie(model: Any) -> None:
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _with_adapters(model: Any, config: Any, wanted: Sequence[str] | None = None) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # It corrects that setting itself.
        warnings.filterwarnings("ignore", "(?s).*tie_word_embeddings")  # `load_merged` sees to that.
        model = peft.get_peft_model(model, config)
    adapted = model.base_model.targeted_module_names
    for target in wanted or ():  # PEFT is content once any one of them matches.
        if not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise ValueError(f"target_modules has {target!r}, and the model has no such layer. Drop it.")
    cast_adapters(model, torch.float32)  # PEFT leaves `modules_to_save` in the model's dtype.
    return model.eval()


def _load_adapter(model: Any, source: str) -> None:
    weights = trainable(model)
    for name, value in read_adapter(model, source).items():
        weights[name].detach().copy_(value)
