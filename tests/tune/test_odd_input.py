"""Input that is unusual, or wrong in a way that could pass unnoticed."""

import os

import pyarrow.fs
import pytest

import trialhead
from tests.support.sweeps import report_saved, saved_in, sweep
from trialhead import air, tune
from trialhead.tune.schedulers import ASHAScheduler
from trialhead.tune.search import Searcher
from trialhead.tune.utils import flatten_dict, merge_dicts, unflattened_lookup, validate_save_restore
from trialhead.tune.utils.log import Verbosity

TWO = {"x": tune.grid_search([1, 2])}


def three_steps(config):
    for step in range(saved_in(tune.get_checkpoint()).get("step", 0) + 1, 4):
        report_saved({"step": step, "score": config.get("x", 0) * step, "phase": "fit"})


class Counter(tune.Trainable):
    def __init__(self, config=None, storage=None):
        super().__init__(config, storage)

    def step(self):
        return {"count": self.iteration + 1}

    def save_checkpoint(self, checkpoint_dir):
        return {}

    def load_checkpoint(self, checkpoint):
        pass


@pytest.mark.parametrize(
    ("attempt", "said"),
    [
        (lambda _: tune.TuneConfig(reuse_actors="false"), "reuse_actors is 'false'"),
        (lambda _: tune.TuneConfig(metric=""), "metric is ''"),
        (lambda _: tune.CheckpointConfig(checkpoint_at_end="no"), "checkpoint_at_end is 'no'"),
        (lambda _: tune.SyncConfig(sync_artifacts="yes"), "sync_artifacts is 'yes'"),
        (lambda _: tune.RunConfig(progress_reporter=tune.CLIReporter), "Give an instance"),
        (lambda _: tune.with_parameters(Counter, data=1), "Counter.setup .* 'data'"),
        (lambda _: Counter({}, "s3://bucket"), "storage_path"),
        (lambda _: tune.run([tune.Experiment("a", three_steps)]), "run_experiments"),
        (
            lambda _: tune.run(tune.Experiment("a", three_steps, config=TWO), config={"x": 3}),
            "config is given",
        ),
        (lambda _: tune.run_experiments([three_steps]), "Give tune.Experiment"),
        (lambda path: sweep(path, three_steps, stop=lambda result: True), r"\(trial_id, result\)"),
        (lambda path: sweep(path, three_steps, stop={"phase": 2}), "phase=2.*reported 'fit'"),
        (lambda path: sweep(path, three_steps, log_to_file="result.json"), "holds the trial's results"),
        (lambda path: sweep(path, three_steps, mode="max"), "mode is set and metric is not.*score"),
        (lambda path: sweep(path, three_steps, metric="score", scheduler=ASHAScheduler()), "no mode"),
    ],
)
def test_a_mistake_is_named(tmp_path, attempt, said):
    with pytest.raises((TypeError, ValueError), match=said):
        attempt(tmp_path)


def test_a_field_that_was_assigned_later_is_checked_too(tmp_path):
    run_config = tune.RunConfig("run", tmp_path)
    run_config.checkpoint_config.num_to_keep = 0
    with pytest.raises(ValueError, match="num_to_keep is 0"):
        tune.Tuner(three_steps, run_config=run_config).fit()


def test_a_metric_without_a_mode_is_the_default_once_a_mode_is_given(tmp_path):
    results = sweep(tmp_path, three_steps, TWO, metric="score", verbose=Verbosity.V0_MINIMAL)

    assert [results.get_best_result(mode=mode).config["x"] for mode in ("min", "max")] == [1, 2]
    assert list(results.get_dataframe(filter_mode="min")["score"]) == [1, 2]
    with pytest.raises(ValueError, match="needs a mode"):
        results.get_best_result()
    with pytest.raises(TypeError, match="best_trial"):
        tune.ExperimentAnalysis(results.experiment_path).get_best_checkpoint(results[0].path, mode="max")


def test_a_misspelt_checkpoint_score_gets_one_warning(tmp_path, capfd):
    sweep(tmp_path, three_steps, TWO, checkpoint_config=tune.CheckpointConfig(1, "scoer"), verbose=0)
    assert "".join(capfd.readouterr()).count("Did you mean 'score'?") == 1


def test_a_key_that_a_callback_sets_is_not_lost_in_silence(tmp_path, capfd):
    class Adds(tune.Callback):
        def on_trial_result(self, result, **info):
            result["extra"] = result["_metric"] = result["should_checkpoint"] = True

    assert "extra" not in sweep(tmp_path, lambda config: 1, callbacks=[Adds()], verbose=0)[0].metrics
    assert "".join(capfd.readouterr()).count("A callback set") == 2


def test_a_trial_that_lies_several_folders_down_is_read_back(tmp_path):
    result = sweep(tmp_path, three_steps, TWO, trial_dirname_creator=lambda it: f"é x/{it.config['x']}")[1]
    assert tune.Result.from_path(result.path).metrics["score"] == 6


def test_a_folder_of_rays_whose_pickle_is_damaged_says_what_to_pass(tmp_path):
    (tmp_path / "tuner.pkl").write_bytes(b"")
    with pytest.raises(tune.TuneError, match=r"tuner\.pkl does not load.*tune_config=\.\.\."):
        tune.Tuner.restore(tmp_path, three_steps, param_space={}).fit()
    assert [it.name for it in tmp_path.iterdir()] == ["tuner.pkl"]


def test_tune_run_starts_from_a_checkpoint_object(tmp_path):
    first = sweep(tmp_path, three_steps, stop={"step": 2})[0]
    trial = tune.run(three_steps, storage_path=tmp_path, restore=first.checkpoint).trials[0]

    assert (trial.last_result["step"], trial.last_result["training_iteration"]) == (3, 1)
    assert trial.has_reported_at_least_once() and trial.node_ip == "127.0.0.1"


def test_each_of_several_experiments_has_a_scheduler_of_its_own(tmp_path):
    experiments = [
        tune.Experiment(f"x{x}", three_steps, config={"x": x}, storage_path=tmp_path) for x in (2, 1)
    ]
    scheduler = ASHAScheduler(metric="score", mode="max", max_t=3)
    with pytest.warns(UserWarning, match="one after another"):
        trials = tune.run_experiments(experiments, scheduler)
    assert [trial.last_result["score"] for trial in trials] == [6, 3]


@pytest.mark.parametrize(("period", "uploaded"), [(0, True), (300, False)])
def test_artifacts_are_uploaded_while_the_trial_runs_once_the_period_has_passed(tmp_path, period, uploaded):
    def writes(config):
        with open("notes.txt", "w") as file:
            file.write("so far")
        tune.report({"seen": None})
        tune.report({"seen": bool(list(tmp_path.glob("bucket/run/*/notes.txt")))})

    remote = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    sync = tune.SyncConfig(sync_period=period, sync_artifacts=True)
    result = sweep("bucket", writes, storage_filesystem=remote, sync_config=sync)[0]

    assert result.metrics["seen"] is uploaded
    assert (tmp_path / result.path / "notes.txt").read_text() == "so far"


def test_options_for_rays_services_warn_unless_they_ask_for_nothing(machine, recwarn):
    machine(include_dashboard=False, object_store_memory=None, log_to_driver=None)
    assert not recwarn
    with pytest.warns(UserWarning, match="object_store_memory has no effect") as caught:
        machine(object_store_memory=10**9)
    assert os.path.dirname(caught[0].filename) == os.path.dirname(__file__)
    assert trialhead.is_initialized()


def test_a_variable_without_effect_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_RESULT_BUFFER_LENGTH", "100")
    monkeypatch.setenv("RAY_TRAIN_V2_ENABLED", "1")
    with pytest.warns(UserWarning, match="has no effect") as caught:
        sweep(tmp_path, lambda config: 1)
    assert ["BUFFER_LENGTH=100" in str(it.message) for it in caught if "effect" in str(it.message)] == [True]


def test_rays_variables_shape_names_files_and_keys(tmp_path, monkeypatch):
    variables = {
        "RAY_STORAGE": str(tmp_path),
        "RAY_CHDIR_TO_TRIAL_DIR": "false",
        "RAY_TUNE_CALLBACKS": "trialhead.tune.logger.CSVLoggerCallback",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_DATED_SUBDIR": "1",
        "TUNE_MAX_LEN_IDENTIFIER": "3",
        "TUNE_RESULT_DELIM": ".",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    results = tune.Tuner(lambda config: {"at": {"cwd": os.getcwd()}}).fit()

    assert results.experiment_path == str(tmp_path / "lambda")
    assert os.path.basename(results[0].path).startswith("lam_20")
    assert os.listdir(results[0].path) == ["progress.csv"]
    assert list(results.get_dataframe()["at.cwd"]) == [os.getcwd()]


def test_the_oldest_session_calls_work_in_a_trial(tmp_path):
    def old(config):
        air.session.report({"name": air.session.get_trial_name(), "folder": air.session.get_trial_dir()})

    result = sweep(tmp_path, old)[0]
    assert (result.metrics["name"], result.metrics["folder"]) == (
        f"old_{result.metrics['trial_id']}",
        result.path,
    )


def test_the_utilities_for_nested_dicts():
    nested = {"a": {"b": [1, {"c": 2}]}, "d": 3}
    assert flatten_dict(nested, ".") == {"a.b": [1, {"c": 2}], "d": 3}
    flat = flatten_dict(nested, flatten_list=True)
    assert flat == {"a/b/0": 1, "a/b/1/c": 2, "d": 3}
    assert {key: unflattened_lookup(key, nested) for key in flat} == flat
    assert unflattened_lookup("a/z", nested, default=None) is None
    assert merge_dicts(nested, {"a": {"e": 4}}) == {"a": {"b": [1, {"c": 2}], "e": 4}, "d": 3}
    assert "e" not in nested["a"]
    with pytest.raises(ValueError, match="'a/b/0'"):
        flatten_dict(flat, prevent_delimiter=True)


def test_a_class_that_cannot_load_what_it_saved_fails_validation():
    class Forgetful(Counter):
        def load_checkpoint(self, checkpoint):
            return checkpoint["weights"]

    assert validate_save_restore(Counter)
    with pytest.raises(KeyError, match="weights"):
        validate_save_restore(Forgetful)


def test_a_restore_remembers_the_checkpoint_that_trials_start_from(tmp_path):
    first = sweep(tmp_path, three_steps, stop={"step": 2})[0]
    tune.run(three_steps, name="warm", storage_path=tmp_path, restore=first.checkpoint)

    for samples in (2, 3):
        results = tune.Tuner.restore(tmp_path / "warm", three_steps, num_samples=samples).fit()
        assert [list(result.metrics_dataframe["step"]) for result in results] == [[3]] * samples


def test_two_rules_for_resuming_are_refused(tmp_path):
    both = {"resume": "AUTO+ERRORED", "resume_config": tune.ResumeConfig()}
    with pytest.raises(ValueError, match="resume_config is given too"):
        tune.run(three_steps, name="run", storage_path=tmp_path, **both)


def test_a_searcher_that_is_handed_back_hears_nothing_twice(tmp_path):
    class Listener(Searcher):
        replayable = True

        def __init__(self):
            super().__init__(metric="score", mode="max")
            self.suggested, self.ended = [], []

        def suggest(self, trial_id):
            self.replay_suggestion(trial_id, {})
            return {"x": len(self.suggested)}

        def replay_suggestion(self, trial_id, config):
            self.suggested.append(trial_id)

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.ended.append(trial_id)

    searcher = Listener()
    for samples in (2, 3):
        trials = tune.run(
            three_steps,
            name="run",
            storage_path=tmp_path,
            search_alg=searcher,
            num_samples=samples,
            resume="AUTO",
        ).trials

    assert [trial.config["x"] for trial in trials] == [1, 2, 3]
    assert sorted(searcher.suggested) == sorted(searcher.ended) == sorted(trial.trial_id for trial in trials)
