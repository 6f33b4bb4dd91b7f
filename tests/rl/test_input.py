"""Data as people save it, and errors that name the row or the setting."""

import json
import math
import re
import threading

import pandas as pd
import pyarrow
import pytest

from tests.rl import tiny
from trialhead import rl, train
from trialhead.rl._rows import read_rows

ROWS = [{"prompt": 'Café "1"\u2028=', "answer": "é"}, {"prompt": "2\r\n=", "answer": "😀"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
GOOD = {"prompt": "123=", "answer": "12"}


def columns(source):
    return [row.columns for row in read_rows(source, "dataset")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [*(end.join(LINES) for end in ("\n", "\r\n", "\r", "\n\n \n", "\n\ufeff")), json.dumps(ROWS, indent=2)],
    ids=["LF", "CRLF", "CR", "blank lines", "joined files", "array"],
)
def test_a_file_reads_the_same_however_it_was_saved(text, encoding, tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(text.encode(encoding))
    assert columns(path) == ROWS


def test_tables_read_like_dicts(tmp_path):
    import datasets

    rows = [{"prompt": [{"role": "user", "content": "1"}], "reward_spec": {"ground_truth": "2"}}]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "rows.parquet")
    tables = (pd.read_parquet(path), pyarrow.Table.from_pylist(rows), datasets.Dataset.from_list(rows))
    for source in (path, iter(rows), *tables):
        assert columns(source) == rows


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "1', "is not JSON"),
        (b"{'prompt': '1'}", "is not JSON"),
        (b'{"Prompt": "1"}', "Did you mean 'Prompt'?"),
        (b'{"prompt": null}', "the prompt is None"),
        (b'{"prompt": ""}', "the prompt is empty"),
        (b'{"prompt": [{"role": "user"}]}', "has the message {'role': 'user'}"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "caf\xe9"}', "Save the file as UTF-8"),
        (b"[1]", "the row is [1]"),
    ],
)
def test_a_bad_line_is_named(line, problem, tmp_path):
    good = json.dumps(GOOD).encode()
    (path := tmp_path / "rows.jsonl").write_bytes(b"\r\n".join([good, b"", line, good]))
    with pytest.raises(rl.RowError, match=re.escape(problem)) as caught:
        rl.RLTrainer("any", path, reward=tiny.copy_reward())
    assert caught.value.row == f"{path}, line 3"


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"prompt": "1=", "Answer": "1"}, "there is no column 'answer'"),
        ({**GOOD, "prompt": "1" * 31}, "the prompt has 31 tokens, and the limit is 30"),
        ({**GOOD, "answer": math.nan}, "is nan. Return a finite number"),
        ({**GOOD, "answer": None}, "is None. Return a finite number"),
    ],
)
def test_a_row_that_only_a_worker_can_judge_is_named(bad, problem, fit):
    with pytest.raises(train.TrainingFailedError, match=rf"dataset\[1\]: .*{re.escape(problem)}") as caught:
        fit(dataset=[GOOD, bad], reward=lambda completion, row: 1 if row["answer"] == "12" else row["answer"])
    assert caught.value.worker_failures[0].row == "dataset[1]"


def test_a_gap_in_a_data_frame_reads_as_it_does_in_parquet(tmp_path):
    (table := pd.DataFrame([{**GOOD, "data_source": "a", "level": 1.5}, GOOD])).to_parquet(tmp_path / "rows")
    assert columns(table) == columns(tmp_path / "rows")


def test_a_row_may_hold_the_scripts_own_objects(fit):
    rows = [{"prompt": "1=", "judge": lambda completion: 0.25}]
    assert fit(dataset=rows, reward=lambda text, row: row["judge"](text)).metrics["reward"] == 0.25


def test_a_lora_target_that_matches_no_layer_is_refused(model_folder):
    from trialhead.rl._models import load_model

    lora = rl.LoRA(target_modules=["c_attn", "q_proj"])
    with pytest.raises(ValueError, match="target_modules has 'q_proj'"):
        load_model(rl.RLTrainer(model_folder, [GOOD], reward=tiny.copy_reward(), lora=lora)._spec)


def test_a_message_is_never_dropped_for_its_role(fit):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}="
    rows = [{**GOOD, "prompt": [{"role": role, "content": "1"}]} for role in (" User", "USER:", "human")]
    assert [row["prompt"][0]["role"] for row in columns(rows)] == ["user", "user", "human"]
    with pytest.raises(train.TrainingFailedError, match=r"dataset\[2\]: .* the message from 'human'"):
        fit(dataset=rows, chat_template=template)


def test_long_prompts_can_be_dropped_with_a_warning(fit, tmp_path):
    result = fit(dataset=[GOOD, {**GOOD, "prompt": "12345="}], max_prompt_tokens=4, long_prompts="drop")
    assert {sample["prompt"] for step in tiny.column(result, "samples") for sample in step} == {"123="}
    assert "Left out 1 of dataset's rows" in tiny.findings(tmp_path)["rl-prompts-dropped"].summary


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"reward": None}, "dataset[0]: nothing scores it"),
        ({"reward": lambda completion: 0}, "It must take (completion, row)"),
        ({"env": "gsm8k"}, "can't go with env"),
        ({"reward": None, "env": "gsm9k"}, "no environment 'gsm9k'"),
        ({"dataset": []}, "dataset has no rows"),
        ({"dataset": "nowhere.jsonl"}, "there is no such file"),
        ({"eval_dataset": [GOOD, {}]}, "eval_dataset[1]: there is no column 'prompt'"),
        ({"evaluation": rl.Evaluation()}, "Give eval_dataset"),
        ({"model": "./nowhere"}, "neither a folder nor a hub name"),
        ({"dataset": "."}, "dataset is '.', a folder"),
        ({"chat_template": "chatml"}, "not its name or path"),
        ({"chat_template": tiny.TEMPLATE}, "every prompt is text"),
        ({"learners": 0}, "learners"),
        ({"max_staleness": 1}, "Give rollouts="),
        ({"measure_kl": False}, "Set kl_coef=0"),
        ({"learners": train.ScalingConfig(num_workers=(1, 2))}, "num_workers of learners is (1, 2)"),
    ],
)
def test_a_bad_argument_is_refused_before_any_worker_starts(settings, problem):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=re.escape(problem)):
        rl.RLTrainer(**{"model": "any", "dataset": [GOOD], "reward": tiny.copy_reward()} | settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("samples_per_prompt", 1), ("learning_rate", "1e-5"), ("prompts_per_minibatch", 3), ("stop", "END")],
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} is {value!r}"):
        rl.GRPO(**{name: value})


def test_what_cannot_be_sent_to_a_worker_is_named(fit):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="reward -> variable `lock`"):
        fit(reward=lambda completion, row: lock.locked())
