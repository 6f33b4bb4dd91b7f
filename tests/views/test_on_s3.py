from pathlib import Path

from trialhead import tune
from trialhead._cli.app import run
from trialhead.tune.logger import LoggerCallback


def test_files_logs_and_a_callbacks_own_files_reach_the_bucket(moto_bucket, capsys):
    class Plotter(LoggerCallback):
        def log_trial_end(self, trial, failed=False):
            Path(trial.local_path, "plot.txt").write_text("a curve")

    def objective(config):
        print("hello")
        return {"loss": 0.125}

    run_config = tune.RunConfig(name="r", storage_path=moto_bucket.uri, callbacks=[Plotter()], verbose=0)
    [result] = tune.Tuner(objective, run_config=run_config).fit()

    folder = result.path.removeprefix(f"{moto_bucket.name}/")
    names = {key.removeprefix(f"{folder}/").partition(".tfevents")[0] for key in moto_bucket.keys()}  # noqa: SIM118
    assert names >= {"params.json", "params.pkl", "result.json", "progress.csv", "events.out", "plot.txt"}
    assert tune.Result.from_path(f"s3://{result.path}").metrics["loss"] == 0.125
    capsys.readouterr()
    assert run(["status", f"{moto_bucket.uri}/r"]) == run(["logs", f"{moto_bucket.uri}/r"]) == 0
    printed = capsys.readouterr().out
    assert "0.125" in printed and "hello" in printed
