"""Whatever saves memory changes no result, on any architecture."""

import copy
import shutil

import pytest
import torch

from tests.rl import learners, tiny
from trialhead import rl
from trialhead.rl import _models
from trialhead.rl._learning import scoring
from trialhead.rl._learning.batches import Example, plan_passes
from trialhead.rl._records import Episode, Group

SMALL = {"intermediate_size": 32, "num_key_value_heads": 2, "pad_token_id": 0, "spread": 0.3}
ARCHITECTURES = {
    "gemma2": SMALL | {"head_dim": 16, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "granite": SMALL | {"logits_scaling": 4.0},
    "mixtral": SMALL | {"num_local_experts": 3},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.5},  # Its layers read `training`.
    "mamba": {"state_size": 2},  # It ignores positions.
}


def sequences(groups):
    return [episode for group in groups for episode in group.episodes]


def plain_logits(model, episode):
    return model(torch.tensor([[*episode.prompt, *episode.tokens]])).logits[0, len(episode.prompt) - 1 : -1]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_chunks_and_recomputed_layers_give_the_models_own_logprobs_and_gradients(kind, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 5 * len(tiny.WORDS))
    plain = tiny.model(kind, **ARCHITECTURES[kind])
    examples = [Example(each, each.logprobs) for each in sequences(learners.groups())]
    tokens = scoring.Tokens(plan_passes(examples, 1, 1000)[0][0], torch.device("cpu"))
    scorer = scoring.Scorer(copy.deepcopy(plain), rl.GRPO(temperature=0.5), recompute=True)
    assert len(scoring.blocks_of(scorer.model)) == 2

    found = scorer(tokens).logprobs
    expected = torch.cat(
        [
            (plain_logits(plain, each) / 0.5).log_softmax(-1)[range(len(each.tokens)), each.tokens]
            for each, *_ in tokens.examples
        ]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for logprobs in (found, expected):
        logprobs.mean().backward()
    for ours, theirs in zip(scorer.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("xlm", {"emb_dim": 32}),
        ("cpmant", {"dim_head": 8, "dim_ff": 32, "prompt_types": 4, "prompt_length": 2}),
    ],
)
def test_a_model_whose_one_pass_differs_from_a_plain_one_is_refused_by_name(kind, settings, tmp_path):
    learner = learners.alone(tiny.save(tmp_path, kind, **settings))
    with pytest.raises(ValueError, match=f"type '{kind}' can't be trained here"):
        learner.check_scoring(tiny.tokenizer())


def test_a_weight_that_the_architecture_fixes_is_not_trained(tmp_path):
    folder = tiny.save(tmp_path, "roformer", is_decoder=True, intermediate_size=32)
    (learner := learners.alone(folder)).update(learners.groups(), 1)
    start = tiny.load(folder).roformer.encoder
    assert learner.model.roformer.encoder.embed_positions.weight.equal(start.embed_positions.weight)
    assert not learner.model.roformer.encoder.layer[0].output.dense.weight.equal(
        start.layer[0].output.dense.weight
    )


def test_top_p_is_no_gap_but_is_corrected_for(tmp_path):
    from transformers import TopPLogitsWarper

    model = tiny.load(folder := tiny.save(tmp_path, spread=0.2)).requires_grad_(False)
    episodes, masses = [], []
    for first in (1, 2):
        logits = model(torch.tensor([[first]])).logits[:, -1] / 0.8
        cut = TopPLogitsWarper(0.6)(None, logits)[0].log_softmax(-1)
        episodes.append(Episode((first,), [int(cut.argmax())], [0], [float(cut.max())], reward=first))
        masses.append(float(logits[0].softmax(-1)[cut.isfinite()].sum()))
    learner = learners.alone(folder, algorithm=rl.DrGRPO(top_p=0.6, temperature=0.8, reduction="token_mean"))

    assert learner.logprobs(episodes) == [pytest.approx(each.logprobs, abs=1e-5) for each in episodes]
    row = learner.update([Group(0, 0, episodes)], 1)
    assert row["logprob_gap_max"] < 1e-5
    assert row["loss"] == pytest.approx((0.5 * masses[0] - 0.5 * masses[1]) / 2, abs=1e-6)
    assert max(masses) < 0.9


@pytest.mark.parametrize("lora", [None, rl.LoRA(rank=2)], ids=["all weights", "LoRA"])
def test_bfloat16_keeps_updates_that_it_could_not_hold(lora, model_folder):
    settings = {"algorithm": tiny.algorithm(learning_rate=1e-6), "lora": lora, "micro_batch_tokens": 12}
    exact, rough = (learners.alone(model_folder, dtype=it, **settings) for it in ("float32", torch.bfloat16))

    def weights(learner):
        return {name: learner.optimizer.exact(name).clone() for name in learner.optimizer.weights}

    starts = [weights(each) for each in (exact, rough)]
    rows = [[each.update(learners.groups(step), step) for step in (1, 2)] for each in (exact, rough)]
    assert {weight.dtype for weight in rough.model.parameters()} == {torch.bfloat16}
    assert rows[1][0]["kl"] == 0
    assert 0 < abs(rows[1][0]["grad_norm"] / rows[0][0]["grad_norm"] - 1) < 0.05
    moves = [
        torch.cat([(weight - start[name]).flatten() for name, weight in weights(each).items()])
        for each, start in zip((exact, rough), starts, strict=True)
    ]
    assert (moves[1] - moves[0]).norm() < 0.2 * moves[0].norm()


def test_a_revision_chooses_the_weights_and_the_tokenizer(model_folder, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("next", "b" * 40)):
        (repository / "refs" / branch).write_text(commit)
    shutil.copytree(model_folder, repository / "snapshots" / ("a" * 40))
    tiny.save(
        repository / "snapshots" / ("b" * 40), "llama", template="{{ messages }}", max_position_embeddings=9
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    spec = learners.spec_of("someone/tiny", revision="next")
    assert _models.load_model(spec).config.model_type == "llama"
    assert (_models.load_tokenizer(spec).chat_template, _models.context_length(spec)) == ("{{ messages }}", 9)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda folder: learners.spec_of(folder, dtype=torch.float16), "dtype is 'float16'"),
        (lambda folder: learners.spec_of(folder, dtype="float32", precision="bfloat16"), "one setting"),
        (lambda folder: learners.spec_of(folder, revision="main"), "model is a folder"),
        (lambda folder: learners.spec_of(folder, worker_memory=80), "Give bytes"),
        (lambda folder: learners.spec_of(folder, lora=rl.LoRA(adapter=folder)), "no adapter_config.json"),
        (lambda folder: rl.LoRA(adapter=folder, rank=8), "a stored adapter has its own"),
        (lambda folder: rl.GRPO(top_p=90), "top_p is 90"),
        (lambda folder: rl.load_model(folder), "has no model/ or adapter/"),
    ],
)
def test_a_bad_setting_is_refused(make, problem, model_folder):
    with pytest.raises(ValueError, match=problem):
        make(model_folder)
