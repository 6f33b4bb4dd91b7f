"""Transformers gives under trialhead what it gives alone, in one process, on the same rows."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.frameworks.harness import fit_with_torch
from tests.frameworks.test_transformers import PRELOAD
from trialhead import train

X = np.arange(11, dtype="float32") ** 2 / 50
ROWS = [{"x": x, "labels": x} for x in X]
BATCH_SIZES = [1, 3, 4, 16]  # Two ranks end with one whole batch, a short second, a short first, or only one.
SCHEDULES = [
    {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 2, "logging_steps": 1},
    {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 4, "logging_steps": 5},
    {"eval_strategy": "epoch", "save_steps": 2},
    {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True},
]


def trainer_of(folder, options=None, **arguments):
    import torch
    import transformers

    class Walk(torch.nn.Module):
        """Each step adds 0.25 to w, and the best is 1."""

        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x, labels, num_items_in_batch=None, **unused):
            if self.training:
                return {"loss": -self.w * len(x) / num_items_in_batch}
            return {"loss": (self.w * x - labels).square().sum() / num_items_in_batch, "logits": x}

    arguments |= {"optim": "sgd", "learning_rate": 0.25, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "num_train_epochs": 2}
    return transformers.Trainer(Walk(), transformers.TrainingArguments(folder, **arguments), **options or {})


def evaluations(folder, prepare, data_of):
    """The loss, the rows that the metric saw, and the rows predicted, for each way to batch."""

    def in_batches(prediction, compute_result):
        seen.extend(prediction.predictions.tolist())
        return {"rows": seen} if compute_result else {}

    def at_once(prediction):
        return {"rows": prediction.predictions.tolist()}

    found = []
    for size, drop, batched in [(size, False, False) for size in BATCH_SIZES] + [(3, True, True)]:
        seen = []
        data, arguments = data_of(size, drop)
        options = {"compute_metrics": in_batches if batched else at_once}
        trainer = prepare(trainer_of(folder, options, batch_eval_metrics=batched, **arguments))
        metrics = trainer.evaluate(data)
        rows = list(metrics["eval_rows"])
        found.append([round(metrics["eval_loss"], 4), rows, trainer.predict(data).predictions.tolist()])
    return found


def plain(size, drop):
    return ROWS, {"per_device_eval_batch_size": size, "dataloader_drop_last": drop}


def trained(folder, schedule, prepare, **options):
    options |= {"train_dataset": ROWS[:8], "eval_dataset": ROWS}
    size = 2 // train.get_context().get_world_size()
    trainer = prepare(trainer_of(folder, options, per_device_train_batch_size=size, **schedule))
    trainer.train()
    scores = [
        [entry["step"], entry["eval_loss"]] for entry in trainer.state.log_history if "eval_loss" in entry
    ]
    return {"scores": scores, "w": trainer.model.w.item()}


def test_two_ranks_evaluate_as_one_process_and_each_checkpoint_has_its_own_scores(tmp_path):
    def alone():
        runs = [trained(tmp_path / f"alone {n}", s, lambda trainer: trainer) for n, s in enumerate(SCHEDULES)]
        return evaluations(tmp_path, lambda trainer: trainer, plain), runs

    def together():
        from trialhead.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

        def shard(name):
            batches = train.get_dataset_shard(name).iter_torch_batches
            return lambda size, drop: (batches(batch_size=size, drop_last=drop), {})

        runs = []
        for n, schedule in enumerate(SCHEDULES):
            callbacks = [RayTrainReportCallback()]
            runs.append(trained(tmp_path / f"two {n}", schedule, prepare_trainer, callbacks=callbacks))
        sources = plain, shard("split"), shard("whole")
        return [evaluations(tmp_path, prepare_trainer, source) for source in sources], runs

    expected, expected_runs = fit_with_torch(tmp_path / "one", alone, PRELOAD, workers=1).return_value
    data = {"x": X, "labels": X}
    options = {"datasets": {"split": data, "whole": data}, "dataset_config": train.DataConfig(["split"])}
    result = fit_with_torch(tmp_path / "two", together, PRELOAD, **options)

    found, runs = result.return_value
    assert expected[0] == [pytest.approx(np.mean(X**2), abs=1e-4), X.tolist(), X.tolist()]
    assert found == [expected] * 3
    assert [run["w"] for run in runs] == [run["w"] for run in expected_runs] == [2, 2, 2, 1]
    scores = [score for run in expected_runs for score in run["scores"]]
    np.testing.assert_allclose(result.metrics_dataframe[["step", "eval_loss"]].dropna(), scores, rtol=1e-5)
    scored = []
    for checkpoint, metrics in result.best_checkpoints:
        state = json.loads(Path(checkpoint.path, "checkpoint", "trainer_state.json").read_text())
        assert metrics["step"] == state["global_step"]
        if "eval_loss" in metrics:
            scored.append(metrics["step"])
            assert metrics["eval_loss"] == pytest.approx(np.mean((weight_in(checkpoint) * X - X) ** 2))
    assert scored == [4, 8, 8, 4, 8, 2, 4, 6, 8]
    assert weight_in(result.get_best_checkpoint("eval_loss", "min")) == 1
    assert result.metrics_dataframe["loss"].notna().sum() == 4 + 1  # The last is of step 5, in its own row.


def weight_in(checkpoint):
    from safetensors.numpy import load_file

    return load_file(f"{checkpoint.path}/checkpoint/model.safetensors")["w"]
