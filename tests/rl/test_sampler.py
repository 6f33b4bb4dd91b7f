"""The built-in sampler's own promises. test_generators.py holds it to the contract of all generators."""

import collections
import math
import random

import pytest
import torch

from tests.rl import tiny
from tests.rl.generator_contract import PROMPTS, assert_sampled_from, generate, requests, table
from trialhead.rl._generators import decoding
from trialhead.rl._generators.decoding import PaddedBatch, SlotBatch, UncachedBatch, UnpaddedBatch
from trialhead.rl._generators.sampler import Sampler, _inverse_cdf, choose_batch

SMALL = {"hidden_size": 32, "max_position_embeddings": 256, "pad_token_id": 0}
LLAMA_LIKE = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
ARCHITECTURES = {
    "gpt2": (SlotBatch, {}),  # Learned positions.
    "bloom": (SlotBatch, {}),  # ALiBi.
    "mistral": (SlotBatch, LLAMA_LIKE | {"sliding_window": 4}),
    "gemma2": (SlotBatch, LLAMA_LIKE | {"sliding_window": 4}),  # Every other layer slides.
    "mixtral": (SlotBatch, LLAMA_LIKE | {"num_local_experts": 4}),
    "qwen3_5_text": (PaddedBatch, LLAMA_LIKE | HYBRID),
    "roformer": (PaddedBatch, {"is_decoder": True, "intermediate_size": 32}),  # Its keys depend on padding.
    "mamba": (UnpaddedBatch, {}),
    "bart": (UnpaddedBatch, {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}),
    "openai-gpt": (UncachedBatch, {}),
    "rwkv": (UncachedBatch, {}),
}


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama", spread=0.2, max_position_embeddings=256)


def sampler_of(model, kind=SlotBatch, most_replies=256, cache_tokens=math.inf):
    """Its replies end only at their limit."""
    return Sampler(model, tiny.tokenizer(), (), kind, most_replies, cache_tokens)


@pytest.fixture
def passes(model):
    """The rows and the tokens for each row of every pass."""
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(ids[0].shape)):
        yield shapes


def converse_at_random(sampler, model, seed, episodes, longest_reply):
    """Groups of uneven episodes, whose turns come back late, and at times rewrite what came before."""
    draw = random.Random(seed)

    def words(most):
        return tuple(draw.choices(range(1, 11), k=draw.randint(1, most)))

    prompts = [words(12) for _ in range(episodes)]
    waiting = {episode: prompts[episode // 3] for episode in range(episodes)}
    turns_left, asked = dict.fromkeys(waiting, 2), {}
    while waiting or asked:
        for episode in [episode for episode in waiting if turns_left[episode] == 2 or draw.random() < 0.3]:
            turns_left[episode] -= 1
            (asked[episode],) = requests(
                [waiting.pop(episode)], most=draw.randint(1, longest_reply), first_seed=draw.getrandbits(32)
            )
            sampler.submit(episode, asked[episode], not turns_left[episode])
        for episode, reply in sampler.step():
            request = asked.pop(episode)
            assert len(reply.tokens) == request.max_new_tokens
            assert_sampled_from(model, [request], [reply])
            if turns_left[episode]:
                whole = (*request.tokens, *reply.tokens)
                waiting[episode] = whole[: draw.choice([None, None, draw.randrange(len(whole))])] + words(9)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_is_sampled_exactly_in_the_fastest_way_that_suits_it(architecture):
    expected, settings = ARCHITECTURES[architecture]
    model = tiny.model(architecture, **SMALL | settings)
    assert choose_batch(model, tiny.tokenizer()) is expected
    with torch.no_grad():  # As if trained, so that a fault would be large.
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.dim() > 1 and weight.requires_grad)
    converse_at_random(sampler_of(model, expected, most_replies=4), model, 0, episodes=6, longest_reply=6)


def test_rounding_does_not_cost_a_model_the_fastest_way():
    assert choose_batch(tiny.model("llama", spread=0.1).bfloat16(), tiny.tokenizer()) is SlotBatch


def test_a_model_that_looks_ahead_is_refused_by_name():
    with pytest.raises(ValueError, match=r"type 'bert' can't be trained here: .* the tokens after it"):
        choose_batch(tiny.model("bert", spread=0.2, intermediate_size=32), tiny.tokenizer())


@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_gives_exact_replies(model, seed, monkeypatch):
    """The limits are small, so that buffers grow, prefills are split and kept caches are dropped."""
    for name, value in {"_SPARE_COLUMNS": 3, "PREFILL_TOKENS": 50, "_TOKENS_WORTH_A_PASS": 4}.items():
        monkeypatch.setattr(decoding, name, value)
    sampler = sampler_of(model, most_replies=[2, 5, 8, 64][seed], cache_tokens=[1, math.inf, 200, 400][seed])
    converse_at_random(sampler, model, seed, episodes=12, longest_reply=12)


def test_a_groups_prompt_is_computed_once_and_later_passes_take_one_token(model, passes):
    generate(sampler_of(model), requests(PROMPTS[:4] * 16, most=3))
    assert passes[0] == (4, 6)
    assert [width for _, width in passes[1:]] == [1, 1]


def test_what_all_prompts_start_with_is_computed_once(model, passes):
    wanted = requests([(*range(10), *range(10)) * 5 + (last, 1) for last in range(8)], most=1)
    replies = generate(sampler_of(model), wanted)
    assert passes == [(1, 100), (8, 2)]
    assert_sampled_from(model, wanted, replies)


def test_short_replies_take_turns_in_the_row_beside_a_long_one(model, passes):
    wanted = requests([(1,)], most=40) + requests([(2, n) for n in range(10)], most=4)
    generate(sampler_of(model, most_replies=2), wanted)
    assert len(passes) == 40 + 9  # And a prompt for each that joins. In batches of two there would be 60.
    assert max(rows for rows, _ in passes) == 2


def test_a_later_turn_computes_only_what_is_new_unless_its_episode_was_released(model, passes):
    sampler, prompt = sampler_of(model), PROMPTS[4]
    for is_released, expected in ((False, 1 + 3), (True, 40 + 8 + 3)):
        (reply,) = generate(sampler, requests([prompt]), is_last=False)
        if is_released:
            sampler.release(0)
        generate(sampler, requests([(*prompt, *reply.tokens, 1, 2, 3)], most=1))
        assert passes[-1] == (1, expected)


def test_the_cache_stays_within_its_tokens(model, passes):
    generate(sampler_of(model, cache_tokens=35), requests([(n, n) for n in range(10)], most=8))
    assert max(rows for rows, _ in passes) == 3


def test_pairs_of_tokens_are_drawn_as_often_as_the_model_says(model):
    wanted = requests([PROMPTS[2]] * 10_000, 0.8, most=2)
    counts = collections.Counter(
        tuple(r.tokens) for r in generate(sampler_of(model, most_replies=10_000), wanted)
    )
    assert len(counts) > 20
    for tokens, count in counts.most_common(20):
        expected = len(wanted) * float(table(model, wanted[0], tokens)[(0, 1), tokens].sum().exp())
        assert abs(count - expected) < 4 * expected**0.5


@pytest.mark.parametrize("size", [3, 256, 257, 5000])
def test_a_draw_falls_where_a_running_sum_over_the_vocabulary_puts_it(size):
    torch.manual_seed(size)
    logits = (3 * torch.randn(4, size)).masked_fill(torch.rand(4, size) < 0.5, -math.inf)
    logits[:, 1] = 0
    probabilities, rows = logits.softmax(-1), torch.arange(200) % 4
    draws = [0.0, 1 - 2**-53, *torch.rand(198).tolist()]
    ends = probabilities.double().cumsum(-1)[rows]
    expected = (ends <= torch.tensor(draws, dtype=torch.float64)[:, None] * ends[:, -1:]).sum(-1)
    assert _inverse_cdf(probabilities, rows, draws).tolist() == expected.tolist()


def test_output_that_is_not_finite_is_an_error_and_no_token():
    broken = tiny.model()
    broken.lm_head.weight.data[3] = math.nan
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        generate(sampler_of(broken), requests(PROMPTS[:2]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_samples_exactly_and_in_bfloat16_keeps_the_fastest_way(model):
    on_gpu = tiny.model("llama", spread=0.2, max_position_embeddings=256).cuda()
    converse_at_random(sampler_of(on_gpu, most_replies=5), model, 0, episodes=12, longest_reply=80)
    assert choose_batch(on_gpu.bfloat16(), tiny.tokenizer()) is SlotBatch
