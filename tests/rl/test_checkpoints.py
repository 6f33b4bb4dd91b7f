"""What is stored is the model that was trained, and training goes on from it as if it had never stopped."""

import json
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.rl import learners, tiny
from trialhead import rl
from trialhead.rl._learning import saving

TOKENS = torch.tensor([[1, 2, 3, 10]])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore::UserWarning:peft")


def save(folder, learner, final=False, ends=frozenset({11})):
    chat = SimpleNamespace(tokenizer=tiny.tokenizer(), end_tokens=ends)
    saving.save(str(folder), learner._spec, learner, chat, saving.Progress.at_start(learner._spec), final)
    return folder


def trained(learner, *steps):
    rows = [learner.update(learners.groups(step), step) for step in steps]
    return learner, rows


@torch.no_grad()
def assert_same_model(found, expected):
    torch.testing.assert_close(found(TOKENS).logits, expected(TOKENS).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("targets", [["c_attn"], ["c_attn", "lm_head"], ["wte"]])
def test_adapters_on_a_tied_model_load_with_peft_or_merged(targets, model_folder, tmp_path):
    learner, _ = trained(learners.alone(model_folder, lora=rl.LoRA(rank=2, target_modules=targets)), 1, 2)
    periodic, final = (save(tmp_path / str(final), learner, final) for final in (False, True))

    assert {path.name for path in periodic.iterdir()} == {"adapter", "optimizer", "progress.json"}
    with_peft = peft.PeftModel.from_pretrained(tiny.load(model_folder), periodic / "adapter")
    for model in (with_peft, rl.load_model(periodic), merged := tiny.load(final / "model")):
        assert_same_model(model, learner.model)
    assert merged.config.tie_word_embeddings == (targets == ["c_attn"])
    assert (merged(TOKENS).logits - tiny.load(model_folder)(TOKENS).logits).abs().max() > 1e-3


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True, "modules_to_save": ["ln_f"], "lora_dropout": 0.5}]
)
def test_a_starting_adapter_is_the_reference_and_stays_so_on_resuming(settings, model_folder, tmp_path):
    config = peft.LoraConfig(
        r=3, target_modules=["c_fc"], init_lora_weights=False, fan_in_fan_out=True, **settings
    )
    (start := peft.get_peft_model(tiny.load(model_folder), config).eval()).save_pretrained(tmp_path / "start")
    lora = rl.LoRA(adapter=tmp_path / "start")
    learner = learners.alone(model_folder, lora=lora)
    assert_same_model(learner.model, start)

    assert trained(learner, 1)[1][0]["kl"] == 0
    resumed = learners.alone(model_folder, save(tmp_path / "checkpoint", learner), lora=lora)
    rows = [trained(each, 2, 3)[1] for each in (learner, resumed)]
    assert rows[0] == rows[1]
    assert rows[0][0]["kl"] > 0
    assert_same_model(rl.load_model(save(tmp_path / "last", resumed)), learner.model)

    with pytest.raises(ValueError, match=r"adapter .* lacks .*Give the model that it was trained on"):
        learners.alone(tiny.save(tmp_path / "deeper", num_hidden_layers=3), lora=lora)
    with pytest.raises(ValueError, match=r"Give the model that it adapts, and lora=rl.LoRA\(adapter="):
        learners.alone(tmp_path / "checkpoint")


def test_a_run_in_bfloat16_stores_float32_under_the_names_that_it_read(tmp_path):
    """Transformers fuses a mixture's experts as it loads them, and other programs read them apart."""
    folder = tiny.save(
        tmp_path / "start", "mixtral", intermediate_size=16, num_key_value_heads=2, num_local_experts=2
    )
    learner, _ = trained(learners.alone(folder, dtype="bfloat16"), 1)
    checkpoint = save(tmp_path / "checkpoint", learner, ends={11, 12})

    stored = load_file(checkpoint / "model/model.safetensors")
    assert stored.keys() == load_file(f"{folder}/model.safetensors").keys()
    assert (model := tiny.load(checkpoint / "model")).generation_config.eos_token_id == [11, 12]
    assert all(weight.equal(learner.optimizer.exact(name)) for name, weight in model.named_parameters())
    resumed = learners.alone(folder, checkpoint, dtype="bfloat16")
    assert trained(resumed, 2, 3)[1] == trained(learner, 2, 3)[1]


@pytest.mark.parametrize("lora", [None, rl.LoRA(rank=2)], ids=["all weights", "LoRA"])
def test_every_checkpoint_ends_turns_as_training_did_whatever_else_its_model_declares(lora, tmp_path):
    folder = tiny.save(tmp_path / "start")
    published = {"eos_token_id": 11, "temperature": 0.6}  # Transformers objects to it without `do_sample`.
    (tmp_path / "start/generation_config.json").write_text(json.dumps(published))
    learner, _ = trained(learners.alone(folder, lora=lora), 1)
    for final in (False, True):
        config = rl.load_model(save(tmp_path / str(final), learner, final, ends={11, 12})).generation_config
        assert (config.eos_token_id, config.temperature) == ([11, 12], 0.6)


def test_a_checkpoint_of_version_0_1_resumes(model_folder, tmp_path):
    learner, _ = trained(learners.alone(model_folder), 1)
    learner.model.save_pretrained(tmp_path / "model")
    states = learner.optimizer.states
    whole = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
    save_file(whole, tmp_path / "optimizer.safetensors")
    progress = {"model": model_folder, "lora": "None", "rows": 1, "seed": 0, "step": 1, "position": 16}
    (tmp_path / "progress.json").write_text(json.dumps(progress))

    assert trained(learners.alone(model_folder, tmp_path), 2, 3)[1] == trained(learner, 2, 3)[1]
