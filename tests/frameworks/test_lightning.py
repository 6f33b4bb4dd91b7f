import os
import signal

import numpy as np
import pytest

from tests.frameworks.harness import die_once, fit_with_torch, rank
from tests.support.sweeps import events_of, note_down, noted, sweep
from trialhead import train, tune
from trialhead._model.events import AttemptEnded

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X @ np.array([1, -2, 3], "float32")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def fit(folder, loop, **options):
    return fit_with_torch(folder, loop, ["trialhead.train.lightning"], **options)


def weights_after(epochs):
    """Gradient descent with momentum in one process, on batches of 8."""
    weights, velocity = np.zeros(3), np.zeros(3)
    for x, y in list(zip(X.reshape(2, 8, 3), Y.reshape(2, 8), strict=True)) * epochs:
        velocity = 0.5 * velocity + 2 * x.T @ (x @ weights - y) / 8
        weights = weights - 0.05 * velocity
    return weights


def regression(on_step=lambda module: None):
    import lightning.pytorch as pl
    import torch

    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.zeros(3))

        def training_step(self, batch, index):
            on_step(self)
            loss = ((batch["x"] @ self.weights - batch["y"]) ** 2).mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", ((batch["x"] @ self.weights - batch["y"]) ** 2).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)

    return Regression()


def loader(batch_size):
    from torch.utils.data import DataLoader

    return DataLoader([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], batch_size)


def distributed_trainer(epochs, strategy="RayDDPStrategy", accelerator="cpu", **callback):
    import lightning.pytorch as pl

    from trialhead.train import lightning as ours

    trainer = pl.Trainer(
        max_epochs=epochs,
        devices="auto",
        accelerator=accelerator,
        strategy=getattr(ours, strategy)(),
        plugins=[ours.RayLightningEnvironment()],
        callbacks=[ours.RayTrainReportCallback(**callback)],
        limit_val_batches=0,
        **QUIET,
    )
    return ours.prepare_trainer(trainer)


def saved_weights(checkpoint, name="checkpoint.ckpt"):
    import torch

    with checkpoint.as_directory() as folder:
        return torch.load(os.path.join(folder, name), map_location="cpu")["state_dict"]["weights"].numpy()


@pytest.mark.parametrize(
    ("signum", "failures"), [(signal.SIGKILL, 1), (signal.SIGTERM, 0)], ids=["kill", "preemption"]
)
def test_two_ranks_reach_the_weights_of_one_process_despite_a_signal(tmp_path, signum, failures):
    def on_step(module):
        if module.global_step == 3 and rank() == 1:
            die_once(tmp_path / "signalled", signum)

    def loop():
        saved = train.get_checkpoint()
        note_down(tmp_path / "resumed", saved is not None)
        batches = train.get_dataset_shard().iter_torch_batches(batch_size=4)
        path = saved and os.path.join(saved.path, "checkpoint.ckpt")
        distributed_trainer(5).fit(regression(on_step), batches, ckpt_path=path)

    result = fit(tmp_path, loop, failures=failures, datasets={"train": {"x": X, "y": Y}})

    assert noted(tmp_path / "resumed") == [False, False, True, True]
    assert not events_of(result.path, AttemptEnded)[0].failure.facts.get("timed_out")
    np.testing.assert_allclose(saved_weights(result.checkpoint), weights_after(5), rtol=1e-4)
    assert (result.metrics["epoch"], result.metrics["step"]) == (4, 10)
    assert result.metrics["loss"] > 0


def test_a_data_loader_is_split_and_uploads_and_validation_run_behind(tmp_path):
    def loop():
        import tempfile

        from lightning.pytorch.utilities import rank_zero_only

        tempfile.tempdir = str(tmp_path / "temp")
        rank_zero_only(note_down)(tmp_path / "rank zero", rank())
        trainer = distributed_trainer(
            2, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC, validation=True
        )
        trainer.fit(regression(), loader(4))

    (tmp_path / "temp").mkdir()
    validation = train.ValidationConfig(lambda checkpoint: {"files": os.listdir(checkpoint.path)})
    result = fit(tmp_path, loop, validation_config=validation)

    assert noted(tmp_path / "rank zero") == [0]
    assert [(m["step"], m["files"]) for _, m in result.best_checkpoints] == [
        (2, ["checkpoint.ckpt"]),
        (4, ["checkpoint.ckpt"]),
    ]
    assert not list((tmp_path / "temp").glob("trialhead*"))


def test_a_trainer_that_would_not_use_the_workers_is_refused(tmp_path):
    def loop():
        import lightning.pytorch as pl

        from trialhead.train import lightning as ours

        with pytest.raises(RuntimeError, match="strategy=RayDDPStrategy"):
            ours.prepare_trainer(pl.Trainer(accelerator="cpu", **QUIET))
        with pytest.raises(RuntimeError, match="plugins="):
            ours.prepare_trainer(pl.Trainer(accelerator="cpu", strategy=ours.RayDDPStrategy(), **QUIET))
        with pytest.raises(RuntimeError, match="FSDP needs GPUs"):
            distributed_trainer(1, "RayFSDPStrategy").fit(regression(), loader(4))
        with pytest.raises(Exception, match="must have DeepSpeed installed"):
            ours.RayDeepSpeedStrategy()
        return "all refused"

    assert fit(tmp_path, loop, workers=1).return_value == "all refused"


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["RayDDPStrategy", "RayFSDPStrategy"])
def test_a_gpu_worker_reaches_the_same_weights(tmp_path, strategy):
    from trialhead.train.torch import TorchTrainer

    def loop():
        batches = train.get_dataset_shard().iter_torch_batches(batch_size=8, pin_memory=True)
        assert next(iter(batches))["x"].is_cuda
        distributed_trainer(3, strategy, "auto").fit(regression(), batches)

    result = TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(use_gpu=True),
        run_config=train.RunConfig(storage_path=tmp_path),
        datasets={"train": {"x": X, "y": Y}},
    ).fit()
    np.testing.assert_allclose(saved_weights(result.checkpoint), weights_after(3), rtol=1e-3)


def test_tune_hears_each_validation_but_not_the_sanity_check(tmp_path):
    def trainable(config):
        import lightning.pytorch as pl

        from trialhead.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        with pytest.raises(ValueError, match="on is 'epoch_end'"):
            TuneReportCheckpointCallback(on="epoch_end")
        callback = TuneReportCheckpointCallback({"score": "val_loss"})
        trainer = pl.Trainer(max_epochs=50, accelerator="cpu", callbacks=[callback], **QUIET)
        trainer.fit(regression(), loader(8), loader(16))

    (result,) = sweep(tmp_path, trainable, stop={"training_iteration": 3})

    assert result.error is None
    expected = [np.mean((X @ weights_after(epochs) - Y) ** 2) for epochs in (1, 2, 3)]
    np.testing.assert_allclose(result.metrics_dataframe["score"], expected, rtol=1e-4)
    np.testing.assert_allclose(saved_weights(result.checkpoint, "checkpoint"), weights_after(3), rtol=1e-4)


def test_a_trial_that_gets_sigterm_saves_its_epoch_and_goes_on_at_no_cost(tmp_path):
    def on_step(module):
        note_down(tmp_path / "steps", module.global_step)
        if module.global_step == 2:
            die_once(tmp_path / "signalled", signal.SIGTERM)

    def trainable(config):
        import lightning.pytorch as pl

        from trialhead.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        trainer = pl.Trainer(
            max_epochs=4, accelerator="cpu", callbacks=[TuneReportCheckpointCallback()], **QUIET
        )
        saved = tune.get_checkpoint()
        path = saved and os.path.join(saved.path, "checkpoint")
        trainer.fit(regression(on_step), loader(8), loader(16), ckpt_path=path)

    (result,) = sweep(tmp_path, trainable)

    assert result.error is None and noted(tmp_path / "steps") == list(range(8))
    assert events_of(tmp_path / "run", AttemptEnded)[0].failure.facts["timed_out"] is False
    np.testing.assert_allclose(saved_weights(result.checkpoint, "checkpoint"), weights_after(4), rtol=1e-4)
