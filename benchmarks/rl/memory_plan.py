"""Compares `RLTrainer.plan()` with the peak resident memory of real runs on a CPU, and plans a 7B run.

    python benchmarks/rl/memory_plan.py [CASE...]

Each run takes two steps whose episodes are as long as they may be. Its peak is the first learner's VmHWM
after the last checkpoint: the kernel's figure for the whole process. It needs Linux, and the hub.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

import trialhead
from trialhead import rl, train
from trialhead._history import open_run

TOLERANCE, TARGET = 0.15, 70e9
SMALL = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "vocab_size": 50257}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
QWEN_7B = transformers.Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    max_position_embeddings=32768,
    tie_word_embeddings=False,
)


class LongReplies:
    """Spares a CPU the sampling of long replies."""

    def __init__(self, model, tokenizer):
        pass

    def generate(self, requests, version):
        replies = [random.Random(it.seed).choices(range(1000), k=it.max_new_tokens) for it in requests]
        return [rl.Completion(tokens, [-10.0] * len(tokens), True) for tokens in replies]


# The model, its prompts' tokens, its replies' tokens, and the trainer's settings.
CASES = {
    "distilgpt2": ("distilbert/distilgpt2", 248, 8, {}),
    "smollm2-lora": ("HuggingFaceTB/SmolLM2-135M-Instruct", 188, 4, {"lora": rl.LoRA()}),
    "gemma2-recomputed": (
        transformers.Gemma2Config(**SMALL),
        32,
        352,
        {"generator": LongReplies, "gradient_checkpointing": True},
    ),
    "opt": (
        transformers.OPTConfig(hidden_size=512, ffn_dim=2048, num_hidden_layers=6, num_attention_heads=8),
        32,
        288,
        {"generator": LongReplies},
    ),
    "qwen2-fsdp": (
        transformers.Qwen2Config(**SMALL),
        32,
        224,
        {"generator": LongReplies, "strategy": "fsdp", "learners": train.ScalingConfig(num_workers=2)},
    ),
}


class Peak(train.UserCallback):
    def __init__(self, run):
        self.run, self.bytes = run, 0

    def after_report(self, run_context, metrics, checkpoint):
        pid = open_run(self.run).state.jobs["train"].live.workers[0].pid
        self.bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def download(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )


def saved(folder, part):
    for each in (part, transformers.AutoTokenizer.from_pretrained(download("distilbert/distilgpt2"))):
        each.save_pretrained(folder)
    return folder


def compare(name, folder):
    model, prompt, reply, settings = CASES[name]
    if isinstance(model, str):
        model = download(model)
    else:
        model = saved(folder / "model", transformers.AutoModelForCausalLM.from_config(model))
    learners = settings.get("learners", train.ScalingConfig()).num_workers
    trainer = rl.RLTrainer(
        model,
        [{"prompt": word * prompt} for word in (" the", " and")],
        reward=lambda completion, row: len(completion),
        algorithm=rl.GRPO(steps=2, prompts_per_step=learners, samples_per_prompt=2, max_new_tokens=reply),
        micro_batch_tokens=prompt + reply,
        run_config=train.RunConfig(
            "run",
            folder,
            callbacks=[peak := Peak(folder / "run")],
            logging_config=train.LoggingConfig(log_level="WARNING"),
        ),
        **settings,
    )
    planned = trainer.plan().peak_bytes
    trainer.fit()
    error = planned / peak.bytes - 1
    print(
        f"{name}: planned {planned / 1e9:.2f} GB, measured {peak.bytes / 1e9:.2f} GB, {error:+.0%}",
        flush=True,
    )
    return abs(error) <= TOLERANCE


def plan_7b(folder):
    plan = rl.RLTrainer(
        saved(folder, QWEN_7B),
        [{"prompt": " the" * 1024}],
        reward=lambda completion, row: 0,
        algorithm=rl.GRPO(max_new_tokens=7168),
        learners=train.ScalingConfig(num_workers=8, use_gpu=True),
        worker_memory=85e9,  # A card that is sold as 80 GB.
    ).plan()
    print(f"qwen2.5-7b: {plan}")
    return plan.peak_bytes < TARGET


if __name__ == "__main__":
    trialhead.init(num_cpus=2)
    met = []
    for case in sys.argv[1:] or [*CASES, "qwen2.5-7b"]:
        with tempfile.TemporaryDirectory() as scratch:
            met.append(compare(case, Path(scratch)) if case in CASES else plan_7b(Path(scratch)))
    sys.exit(not all(met))
