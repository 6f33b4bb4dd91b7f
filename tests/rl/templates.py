"""The real chat templates that the trl package ships, and tokenizers that know their tags."""

import functools
import importlib.util
import re
from pathlib import Path

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NOT_FOR_US = {"idefics2", "idefics3", "llava_next", "smolvlm", "diffusion_gemma"}  # Images, and diffusion.
TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(FOLDER.glob("*.jinja"))
    if not path.stem.endswith("_training") and path.stem not in NOT_FOR_US
}


@functools.cache
def tokenizer_of(kind):
    """Trained, so that tokens merge across the edges of a reply if they are given the chance."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    corpus = [*list(TEMPLATES.values())[::12], *["It is 4.\n\nSure. What is 2 + 2? Try again.\n"] * 50]
    if kind == "bpe":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        scheme = "always" if "legacy" in kind else "first"  # Llama 2's puts a space after each special token.
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        core.decoder = decoders.Metaspace(prepend_scheme=scheme)
        alphabet = sorted({*"".join(TEMPLATES.values()), *map(chr, range(33, 127)), "é"} - {" "})
    options = {
        "initial_alphabet": alphabet,
        "special_tokens": ["<unk>", "<s>", "</s>"],
        "show_progress": False,
    }
    core.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=len(alphabet) + 500, **options))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bar = "|\uff5c"
    tags = rf"<[{bar}][\w\u2581\"]+[{bar}]?>|<\w+\|>|\[/?[A-Z_]{{4,}}\]|</?(?:think|assistant|\w+_of_\w+)>"
    core.add_special_tokens(sorted(set(re.findall(tags, "".join(TEMPLATES.values())))))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<unk>"
    )
