"""Random models that learn in seconds, and a task for them: repeat the first two of three digits."""

import itertools
import random

from trialhead import rl, train
from trialhead._history import open_run
from trialhead._present.why import why

SPECIAL = ["<end>", "<user>", "<assistant>"]
WORDS = [*"0123456789", "=", *SPECIAL, "?"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tokenizer(template=TEMPLATE, words=WORDS):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)


def model(kind="gpt2", spread=0.02, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": WORDS.index("<end>")}
    shared |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shared |= {"max_position_embeddings": 32, "initializer_range": spread}
    if kind == "llama":
        shared |= {"intermediate_size": 64, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **shared | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, kind="gpt2", template=TEMPLATE, words=WORDS, **changes):
    for part in (model(kind, vocab_size=len(words), **changes), tokenizer(template, words)):
        part.save_pretrained(folder)
    return str(folder)


def copy_rows():
    digits = ["".join(each) for each in itertools.product("0123456789", repeat=3)]
    random.Random(0).shuffle(digits)
    rows = [{"prompt": f"{each}=", "answer": each[:2]} for each in digits]
    return rows[:800], rows[800:]


def copy_reward():
    return lambda completion, row: sum(a == b for a, b in zip(completion, row["answer"], strict=False)) / 2


def algorithm(kind=rl.GRPO, **changes):
    settings = {"learning_rate": 1e-3, "steps": 3, "prompts_per_step": 16, "samples_per_prompt": 8}
    return kind(**{**settings, "max_new_tokens": 2, **changes})


def workers(count, **settings):
    return train.ScalingConfig(num_workers=count, **settings)


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).eval()


def weights(result):
    return load(f"{result.checkpoint.path}/model").state_dict()


def column(result, name):
    return list(result.metrics_dataframe[name])


def distance(first, second):
    return sum(float((first[name] - second[name]).square().sum()) for name in first) ** 0.5


def findings(tmp_path, name="run"):
    return {finding.code: finding for finding in why(open_run(tmp_path / name))}


def assert_same_training(result, expected, start):
    """The two runs saw the same rewards and gradients, and ended far closer together than to their start."""
    import pytest

    assert column(result, "reward") == column(expected, "reward")
    for name in ("grad_norm", "kl", "entropy"):
        assert column(result, name) == pytest.approx(column(expected, name), rel=2e-3, abs=1e-6)
    moved = distance(weights(expected), load(start).state_dict())
    assert moved > 0.1
    assert distance(weights(result), weights(expected)) < 0.01 * moved


def watched(watch):
    """A user's own generator: the usual sampler, which first calls `watch(model, version, requests)`."""
    from trialhead.rl._generators.decoding import SlotBatch
    from trialhead.rl._generators.sampler import Sampler

    class Watched:
        def __init__(self, model, tokenizer):
            self.model = model
            self.sampler = Sampler(model, tokenizer, {tokenizer.eos_token_id}, SlotBatch, 256)

        def generate(self, requests, version):
            watch(self.model, version, requests)
            replies = {}
            for number, request in enumerate(requests):
                self.sampler.submit(number, request, is_last=True)
            while len(replies) < len(requests):
                replies.update(self.sampler.step())
            return [replies[number] for number in range(len(requests))]

    return Watched


def saying(*replies):
    """A generator whose replies have these texts, in turn."""

    class Saying:
        def __init__(self, model, tokenizer):
            self.replies = itertools.cycle([tokenizer.encode(text) for text in replies])

        def generate(self, requests, version):
            chosen = itertools.islice(self.replies, len(requests))
            return [rl.Completion(tokens, [-2.0] * len(tokens), False) for tokens in chosen]

    return Saying
