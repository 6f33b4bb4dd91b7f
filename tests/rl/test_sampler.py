"""The sampler, against what Transformers itself computes."""

import collections

import pytest
import torch

from tests.rl import tiny
from trialhead import rl
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._generators.sampler import TransformersGenerator

END = tiny.WORDS.index("<end>")
PROMPTS = [(1,), (2, 3, 4, 5, 6, 10), (7, 8, 10), (9, 9, 9, 9)]


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def model(request):
    return tiny.model(request.param, spread=0.2)


def generate(model, prompts, temperature=1.0, most=8, stop=(), first_seed=0):
    requests = [
        rl.GenerationRequest(prompt, most, temperature, stop, seed)
        for seed, prompt in enumerate(prompts, first_seed)
    ]
    return TransformersGenerator(model, tiny.tokenizer()).generate(requests, 0)


def logprobs(model, tokens, temperature):
    with torch.no_grad():
        return (model(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)


def test_greedy_replies_of_a_padded_batch_are_those_of_generate(model):
    for prompt, reply in zip(PROMPTS, generate(model, PROMPTS, temperature=0), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, pad_token_id=END)
        assert [*prompt, *reply.tokens] == expected[0].tolist()


def test_log_probabilities_are_those_of_a_pass_with_no_cache_or_padding(model):
    replies = generate(model, PROMPTS * 12, temperature=1.5)
    for prompt, reply in zip(PROMPTS * 12, replies, strict=True):
        table = logprobs(model, [*prompt, *reply.tokens], 1.5)[len(prompt) - 1 :]
        expected = [float(table[at, token]) for at, token in enumerate(reply.tokens)]
        assert reply.logprobs == pytest.approx(expected, abs=1e-4)
        assert END not in reply.tokens[:-1]
        assert reply.truncated == (reply.tokens[-1] != END)
    assert {reply.truncated for reply in replies} == {True, False}


def test_pairs_of_tokens_are_drawn_as_often_as_the_model_says(model):
    prompt, draws = PROMPTS[2], 20_000
    counts = collections.Counter(tuple(r.tokens) for r in generate(model, [prompt] * draws, 0.8, most=2))
    assert len(counts) > 20
    for tokens, count in counts.most_common(20):
        table = logprobs(model, [*prompt, *tokens], 0.8)[len(prompt) - 1 :]
        expected = draws * float(sum(table[at, token] for at, token in enumerate(tokens)).exp())
        assert abs(count - expected) < 4 * expected**0.5


def test_a_reply_does_not_depend_on_the_rest_of_its_batch(model):
    together = [reply.tokens for reply in generate(model, PROMPTS * 2)]
    assert together == [generate(model, [p], first_seed=n)[0].tokens for n, p in enumerate(PROMPTS * 2)]


def test_a_groups_prompt_is_computed_once_and_later_passes_take_one_token(model):
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(ids[0].shape)):
        generate(model, PROMPTS * 16, most=3)
    assert shapes[0] == (len(PROMPTS), 6)
    assert [width for _, width in shapes[1:]] == [1, 1]


def test_a_stop_string_of_several_tokens_ends_a_reply(model):
    free = max(generate(model, PROMPTS), key=lambda reply: len(reply.tokens))
    stop = tiny.tokenizer().decode(free.tokens[2:4])
    stopped = [
        reply for reply in generate(model, PROMPTS, stop=(stop,)) if reply.tokens[:2] == free.tokens[:2]
    ]
    text = tiny.tokenizer().decode(stopped[0].tokens)
    assert text.index(stop) + len(stop) == len(text)
    assert not stopped[0].truncated


@pytest.mark.parametrize("ended", [True, False])
def test_an_observation_is_what_the_chat_template_puts_between_two_replies(ended):
    tokenizer = tiny.tokenizer()
    first, second = {"role": "user", "content": "12"}, {"role": "user", "content": "56"}
    chat, reply = Chat(tokenizer), [3, 4, *[END] * ended]
    built = [*chat.prompt([first]), *reply, *chat.observation([second], reply[-1], as_text=False)]
    whole = [first, {"role": "assistant", "content": "34"}, second]
    assert built == tokenizer.apply_chat_template(whole, add_generation_prompt=True)["input_ids"]
