"""What every generator must do, checked against plain passes of Transformers.

A subclass gives the fixture `make`, a function of (spec, chat, scratch folder). Each generator is made once
for all weights and once for LoRA, since an engine starts slowly.
"""

import collections
import contextlib
import itertools

import pytest
import torch

from tests.rl import tiny
from trialhead import rl
from trialhead.rl import _models
from trialhead.rl._episodes.chat import load_chat

END = tiny.WORDS.index("<end>")
PROMPTS = [(1,), (2, 3, 4, 5, 6, 10), (7, 8, 10), (9, 9, 9, 9), tuple(range(10)) * 4]
CPU = torch.device("cpu")
VERSIONS = itertools.count()


def requests(prompts, temperature=1.0, most=8, stop=(), top_p=1.0, first_seed=0):
    return [
        rl.GenerationRequest(prompt, most, temperature, stop, seed, top_p)
        for seed, prompt in enumerate(prompts, first_seed)
    ]


def generate(generator, wanted, is_last=True):
    for episode, request in enumerate(wanted):
        generator.submit(episode, request, is_last)
    replies = {}
    while len(replies) < len(wanted):
        replies.update(generator.step())
    return [replies[episode] for episode in range(len(wanted))]


@torch.no_grad()
def table(model, request, tokens):
    """The log-probabilities that each of a reply's tokens should have been drawn from."""
    from transformers import TopPLogitsWarper

    ids = torch.tensor([[*request.tokens, *tokens]])
    logits = model(input_ids=ids, use_cache=False).logits[0, -len(tokens) - 1 : -1].float()
    logits = logits / (request.temperature or 1)
    return (TopPLogitsWarper(request.top_p)(None, logits) if request.top_p < 1 else logits).log_softmax(-1)


def assert_sampled_from(model, wanted, replies):
    for request, reply in zip(wanted, replies, strict=True):
        expected = table(model, request, reply.tokens)[range(len(reply.tokens)), reply.tokens]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@torch.no_grad()
def update(generator, model):
    version = next(VERSIONS)
    noise = torch.Generator().manual_seed(version)
    for weight in _models.trainable(model).values():
        weight += 0.03 * torch.randn(weight.shape, generator=noise)
    generator.load_weights(((n, w.detach().clone()) for n, w in _models.trainable(model).items()), version)
    generator.wake()


class GeneratorContract:
    @pytest.fixture(scope="class", params=[None, rl.LoRA(rank=4, alpha=8)], ids=["all weights", "LoRA"])
    @classmethod
    def made(cls, request, make, tmp_path_factory):
        sizes = {"num_attention_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": True}
        spec = rl.RLTrainer(
            tiny.save(tmp_path_factory.mktemp("model"), "llama", spread=0.1, **sizes),
            [{"prompt": "1"}],
            reward=tiny.copy_reward(),
            algorithm=tiny.algorithm(stop=["00"]),
            lora=request.param,
            generation_batch_size=64,
        )._spec
        with contextlib.closing(make(spec, load_chat(spec), str(tmp_path_factory.mktemp("scratch")))) as made:
            update(made, model := _models.load_for_sampling(spec, CPU))
            yield made, model

    @pytest.mark.parametrize(("temperature", "top_p"), [(1.5, 1.0), (0.8, 0.7)])
    def test_log_probabilities_are_those_of_the_distribution_drawn_from(self, made, temperature, top_p):
        generator, model = made
        wanted = requests(PROMPTS * 6, temperature, top_p=top_p)
        assert_sampled_from(model, wanted, generate(generator, wanted))

    def test_a_reply_ends_with_the_end_token_or_is_cut_off(self, made):
        replies = generate(made[0], requests(PROMPTS * 16, 2.0))
        for reply in replies:
            assert END not in reply.tokens[:-1]
            assert reply.truncated == (reply.tokens[-1] != END)
            assert len(reply.tokens) == 8 or not reply.truncated
        assert {reply.truncated for reply in replies} == {True, False}

    def test_greedy_replies_are_those_of_generate(self, made):
        generator, model = made
        for prompt, reply in zip(PROMPTS, generate(generator, requests(PROMPTS, 0)), strict=True):
            ids = torch.tensor([prompt])
            expected = model.generate(ids, max_new_tokens=8, do_sample=False, pad_token_id=END)
            assert [*prompt, *reply.tokens] == expected[0].tolist()

    def test_tokens_are_drawn_as_often_as_the_model_says(self, made):
        generator, model = made
        wanted = requests([PROMPTS[2]] * 600, 2.0, most=1, top_p=0.8)
        counts = collections.Counter(reply.tokens[0] for reply in generate(generator, wanted))
        for token, chance in enumerate(table(model, wanted[0], [0])[0].exp().tolist()):
            assert abs(counts[token] - 600 * chance) <= 4 * (600 * chance) ** 0.5

    def test_a_reply_depends_on_its_seed_and_not_on_its_batch(self, made):
        wanted = requests(PROMPTS[:3] * 2, 2.0)
        together = [reply.tokens for reply in generate(made[0], wanted)]
        assert together == [generate(made[0], [request])[0].tokens for request in wanted]
        assert together[:3] != together[3:]

    def test_a_stop_string_of_several_tokens_ends_a_reply(self, made):
        texts = [tiny.tokenizer().decode(r.tokens) for r in generate(made[0], requests(PROMPTS * 16, 2.0))]
        seed, stop = next((n, text[2:4]) for n, text in enumerate(texts) if text[:5].isdigit() and text[4:])
        (reply,) = generate(made[0], requests([(PROMPTS * 16)[seed]], 2.0, stop=(stop,), first_seed=seed))
        assert tiny.tokenizer().decode(reply.tokens) == texts[seed][: texts[seed].index(stop) + 2]
        assert not reply.truncated

    def test_a_later_turn_is_right_whether_it_extends_the_last_or_rewrites_it(self, made):
        generator, model = made
        first = generate(generator, requests(PROMPTS), is_last=False)
        contexts = [(*prompt, *reply.tokens, 5, 6) for prompt, reply in zip(PROMPTS, first, strict=True)]
        contexts[1], contexts[2], contexts[3] = (2, 3, 4, 0, 0), (4, 4), PROMPTS[3][:2]
        assert_sampled_from(model, requests(contexts), generate(generator, requests(contexts)))

    @pytest.mark.parametrize("sleeps", [False, True])
    def test_nothing_of_the_old_weights_outlasts_an_update(self, made, sleeps):
        generator, model = made
        wanted = requests([tuple(range(10)) * 15, *PROMPTS])  # Long enough to fill a block of a paged cache.
        before = generate(generator, wanted, is_last=False)
        if sleeps:
            generator.sleep()
        update(generator, model)
        assert_sampled_from(model, wanted, generate(generator, wanted))
        with pytest.raises(AssertionError):
            assert_sampled_from(model, wanted, before)
