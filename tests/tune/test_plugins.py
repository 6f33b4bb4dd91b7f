import threading
from pathlib import Path

import pytest

from tests.support.sweeps import events_of, report_saved, saved_in, sweep
from trialhead import tune
from trialhead._model import events as ev
from trialhead.tune.schedulers import TrialScheduler
from trialhead.tune.search import ConcurrencyLimiter, Searcher


class Three(Searcher):
    def __init__(self):
        super().__init__()
        self.calls = []

    def suggest(self, trial_id):
        made = self.calls.count("suggest")
        self.calls.append("suggest")
        return {"model": {"x": made}} if made < 3 else Searcher.FINISHED

    def on_trial_result(self, trial_id, result):
        self.calls.append(result["eval/acc"])

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.calls.append("error" if error else "complete")


def test_a_searcher_hears_everything_in_order_and_may_finish_early(tmp_path, capfd):
    def objective(config):
        assert config["model"]["x"] != 1
        return {"eval": {"acc": config["model"]["x"] + config["model"]["base"]}}

    searcher = Three()
    results = sweep(
        tmp_path,
        objective,
        {"model": {"base": 10}},
        search_alg=ConcurrencyLimiter(searcher, 1),
        num_samples=10,
    )

    assert searcher.calls == [
        "suggest",
        10,
        "complete",
        "suggest",
        "error",
        "suggest",
        12,
        "complete",
        "suggest",
    ]
    assert len(results) == 3
    assert "3 of 10 trials ran, because the searcher Three finished" in capfd.readouterr().out


def test_a_slow_searcher_does_not_hold_up_running_trials(tmp_path):
    first_has_ended = threading.Event()

    class Slow(Three):
        def suggest(self, trial_id):
            assert not self.calls or first_has_ended.wait(120)
            return super().suggest(trial_id)

    class Signal(tune.Callback):
        def on_trial_complete(self, **info):
            first_has_ended.set()

    results = sweep(
        tmp_path, lambda config: {"eval/acc": 1}, search_alg=Slow(), num_samples=2, callbacks=[Signal()]
    )
    assert len(results) == 2


def test_a_searchers_error_reaches_the_caller(tmp_path):
    class Broken(Three):
        def suggest(self, trial_id):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        sweep(tmp_path, report_saved, search_alg=Broken())


def steps(config):
    for step in range(saved_in(tune.get_checkpoint()).get("step", 0) + 1, 4):
        report_saved({"step": step})


def test_a_paused_trial_frees_its_seat_and_goes_on_from_its_checkpoint(tmp_path):
    class TakeTurns(TrialScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE if result["step"] < 3 else self.CONTINUE

    sweep(tmp_path, steps, num_samples=2, max_concurrent_trials=1, scheduler=TakeTurns())

    reports = [(event.job[-1], event.iteration) for event in events_of(tmp_path / "run", ev.Reported)]
    assert reports == [(trial, step) for step in (1, 2, 3) for trial in "01"]


def test_a_scheduler_that_never_resumes_its_trials_cannot_hang_the_run(tmp_path):
    class Forgetful(TrialScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE

        def choose_trial_to_run(self, tune_controller):
            return next((trial for trial in tune_controller.get_trials() if trial.status == "PENDING"), None)

    results = sweep(tmp_path, steps, num_samples=3, scheduler=Forgetful())

    assert [result.metrics["step"] for result in results] == [1, 1, 1]
    assert "Forgetful did not resume it" in results[0].stop_reason.message


def test_a_users_scheduler_hears_of_the_trials_that_it_stopped_as_in_ray(tmp_path):
    completed = []

    class Stops(TrialScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.STOP

        def on_trial_complete(self, tune_controller, trial, result):
            completed.append(result["step"])

    result = sweep(tmp_path, steps, scheduler=Stops())[0]
    assert completed == [1] and result.stop_reason.message == "Stops stopped it"


def test_callbacks_hear_a_trials_whole_life_in_order(tmp_path):
    heard = []
    hooks = [
        name for name in vars(tune.Callback) if name.startswith(("on_trial", "on_check", "on_exp", "setup"))
    ]
    listener = type(
        "Listener", (tune.Callback,), {n: lambda self, n=n, **info: heard.append(n) for n in hooks}
    )

    def objective(config):
        if not tune.get_checkpoint():
            report_saved({"step": 1})
            raise RuntimeError("once")
        assert config["heals"]

    space, retry = {"heals": tune.grid_search([True, False])}, tune.FailureConfig(1)
    sweep(tmp_path, objective, space, callbacks=[listener()], failure_config=retry, max_concurrent_trials=1)

    life = ["start", "result", "save", "on_checkpoint", "recover", "start", "restore"]
    expected = ["setup", *life, "complete", *life, "error", "on_experiment_end"]
    assert [name.removeprefix("on_trial_") for name in heard] == expected


@pytest.mark.parametrize("attribute", ["acc", "eval/acc"])
def test_retention_keeps_the_best_and_the_latest_and_says_why_the_others_went(tmp_path, attribute, caplog):
    def objective(config):
        for acc in (0.2, 0.9, None, 0.5, 0.4):
            report_saved({"acc": acc, "eval": {"acc": acc}})

    caplog.set_level("INFO", "trialhead.checkpoints")
    result = sweep(tmp_path, objective, checkpoint_config=tune.CheckpointConfig(1, attribute))[0]

    assert saved_in(result.checkpoint)["acc"] == 0.4
    assert saved_in(result.get_best_checkpoint(attribute, "max"))["acc"] == 0.9
    assert len(list(tmp_path.rglob("state.json"))) == 2
    facts = [event.reason.facts for event in events_of(tmp_path / "run", ev.CheckpointDeleting)]
    assert [(each["num_to_keep"], each["score"]) for each in facts] == [(1, 0.2), (1, None), (1, 0.5)]
    assert caplog.text.count("Deleted") == 3


def test_a_trials_files_are_written_before_callbacks_hear_that_it_ended(tmp_path):
    seen = {}

    class Reader(tune.Callback):
        def on_trial_complete(self, trial, **info):
            seen["rows"] = len(Path(trial.local_path, "result.json").read_text().splitlines())

        def on_trial_error(self, trial, **info):
            seen["error"] = Path(trial.local_path, "error.txt").read_text()

    def objective(config):
        tune.report({"a": 1})
        tune.report({"a": 1 / config["x"]})

    sweep(tmp_path, objective, {"x": tune.grid_search([0, 1])}, callbacks=[Reader()])

    assert seen["rows"] == 2 and "ZeroDivisionError" in seen["error"]
