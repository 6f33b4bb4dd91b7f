"""Uses the extras `s3`, `ray`, `torch`, `optuna` and `dashboard`."""

import tempfile

import pytest
import ray
import torch

import trialhead
from tests.support.s3 import moto_bucket, scripted_server  # noqa: F401
from trialhead import runs, train, tune
from trialhead._cli.app import run
from trialhead.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from trialhead.tune.search.optuna import OptunaSearch


def test_an_optuna_sweep_in_a_bucket_gives_a_checkpoint_and_a_report(moto_bucket, tmp_path):  # noqa: F811
    def trainable(config):
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/x", "w") as file:
                file.write(repr(config["x"]))
            tune.report({"loss": config["x"]}, checkpoint=tune.Checkpoint.from_directory(folder))

    settings = tune.TuneConfig(metric="loss", mode="min", num_samples=2, search_alg=OptunaSearch(seed=0))
    place = tune.RunConfig(name="r", storage_path=moto_bucket.uri, verbose=0)
    tuner = tune.Tuner(
        trainable, param_space={"x": tune.uniform(0, 1)}, tune_config=settings, run_config=place
    )
    best = tuner.fit().get_best_result()
    stored = best.checkpoint.filesystem.open_input_file(f"{best.checkpoint.path}/x").read()
    assert float(stored) == best.config["x"]
    assert run(["report", f"{moto_bucket.uri}/r", "-o", str(tmp_path / "report.html")]) == 0
    assert '"loss"' in (tmp_path / "report.html").read_text()
    assert "plotly" in runs.open(f"{moto_bucket.uri}/r").plot_history("loss", "min").to_html()


@pytest.fixture
def cluster(monkeypatch):
    with scripted_server(lambda request: (404, "", {})) as url, tempfile.TemporaryDirectory() as folder:
        for name in ("HTTP_PROXY", "http_proxy"):  # Ray asks which cloud it is on, and gets here instead.
            monkeypatch.setenv(name, url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "127.0.0.1,localhost")
        small = {"object_store_memory": 100_000_000, "include_dashboard": False, "_temp_dir": folder}
        ray.init("local", num_cpus=2, _node_ip_address="127.0.0.1", **small)
        trialhead.init(address=ray.get_runtime_context().gcs_address)
        yield
        trialhead.shutdown()
        ray.shutdown()


def test_two_ranks_on_a_cluster_train_as_one_process_does(cluster, tmp_path):
    def descend(wrap_model, wrap_loader, batch_size):
        torch.manual_seed(0)
        model = wrap_model(torch.nn.Linear(1, 1, bias=False))
        loader = wrap_loader(torch.utils.data.DataLoader(torch.arange(4.0)[:, None], batch_size=batch_size))
        for batch in loader:
            model(batch).square().mean().backward()
        return next(model.parameters()).grad.item()

    def loop():
        train.report({"gradient": descend(prepare_model, prepare_data_loader, 2)})

    scaling, place = train.ScalingConfig(num_workers=2), train.RunConfig(storage_path=tmp_path)
    result = TorchTrainer(loop, scaling_config=scaling, run_config=place).fit()
    assert result.metrics["gradient"] == pytest.approx(descend(lambda it: it, lambda it: it, 4))
