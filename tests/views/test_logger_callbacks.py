import json
import pickle
from pathlib import Path

from tests.support.scripted_run import ScriptedRun, failure_of
from tests.views.reading import csv_rows, json_rows, scalars, tensorboard_events
from trialhead.tune.experiment.trial import Trial
from trialhead.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback, pretty_print


def without_secret(base):
    class Filtering(base):
        def __init__(self):
            pass

        def log_trial_result(self, iteration, trial, result):
            super().log_trial_result(iteration, trial, {k: v for k, v in result.items() if k != "secret"})

    return Filtering()


def test_subclasses_choose_what_is_written_and_a_new_instance_replaces_redone_rows(tmp_path):
    run = ScriptedRun(tmp_path, journal=False)
    job = run.submit({"lr": 1})
    trial = Trial(run.view, job)

    def attempt(*reports):
        loggers = list(map(without_secret, (CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback)))
        run.start(job)
        for logger in loggers:
            logger.on_trial_start(iteration=0, trials=[trial], trial=trial)
        for metrics in reports:
            run.report(job, {**metrics, "secret": 7}, checkpoint=not job.row_count)
            for logger in loggers:
                logger.on_trial_result(iteration=0, trials=[trial], trial=trial, result=trial.last_result)
        return loggers

    attempt({"loss": 9, "note": 'a,"b"'}, {"loss": 8}, {"loss": 7})
    run.fail(job, failure_of(OSError()), retry=True)
    for logger in attempt({"loss": 2, "late": 1}):
        logger.on_trial_complete(iteration=0, trials=[trial], trial=trial)

    rows, cells, events = json_rows(trial.path), csv_rows(trial.path), tensorboard_events(trial.path)
    assert [row["loss"] for row in rows] == [9, 2]
    assert [(row["loss"], row["note"], row["late"]) for row in cells] == [("9", 'a,"b"', ""), ("2", "", "1")]
    assert scalars(events, "loss") == [(1, 9), (2, 2)] and events.PluginTagToContent("hparams")
    assert "secret" not in {*rows[0], *cells[0]} and "ray/tune/secret" not in events.Tags()["scalars"]
    assert json.loads(Path(trial.path, "params.json").read_text()) == {"lr": 1}
    assert pickle.loads(Path(trial.path, "params.pkl").read_bytes()) == {"lr": 1}


def test_pretty_print_leaves_out_the_config_and_empty_values():
    result = {"b": {"c": [1, 2]}, "a": "text", "config": {"lr": 1}, "none": None, "pid": 3, "done": False}
    assert pretty_print(result, exclude=["pid"]) == "a: text\nb:\n  c: [1, 2]\ndone: false\n"
