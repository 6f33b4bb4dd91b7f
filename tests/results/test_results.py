import math
import pickle
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_run import ScriptedRun, failure_of
from trialhead._history import open_run
from trialhead._history.leaderboard import Leaderboard
from trialhead._history.ranking import best_job
from trialhead._model import events as ev
from trialhead._model.errors import NotARunError
from trialhead._model.specs import Objective, Reason, Retention
from trialhead._result import Result
from trialhead.tune.analysis import ExperimentAnalysis
from trialhead.tune.experiment.trial import Trial
from trialhead.tune.result_grid import ResultGrid

NAN = math.nan


def grid_of(folder, *curves, metric="loss"):
    run = ScriptedRun(folder, metric, journal=False)
    for x, curve in enumerate(curves):
        run.trial({"x": x}, *({"loss": loss} for loss in curve))
    return ResultGrid(run.view)


def step_of(checkpoint):
    return int(Path(checkpoint.path, "step").read_text())


@pytest.mark.parametrize(
    ("scope", "winner"), [("last", 0), ("all", 1), ("avg", 2), ("last-5-avg", 3), ("last-10-avg", 4)]
)
def test_each_scope_has_its_own_winner(tmp_path, scope, winner):
    curves = ([50] * 19 + [1], [0] + [50] * 19, [8] * 20, [50] * 15 + [2] * 5, [50] * 10 + [4] * 10)
    assert grid_of(tmp_path, *curves).get_best_result(scope=scope).config == {"x": winner}


def test_nan_and_infinity_never_win_and_the_first_wins_a_tie(tmp_path):
    grid = grid_of(tmp_path, [NAN], [-math.inf], [0.5], [0.2], [0.2])
    assert grid.get_best_result().config == {"x": 3}
    assert grid.get_best_result(filter_nan_and_inf=False).config == {"x": 1}


def test_with_no_best_result_the_error_says_why(tmp_path):
    with pytest.raises(RuntimeError, match="'loss' was NaN in all 3 trials"):
        grid_of(tmp_path, [NAN], [NAN], [NAN]).get_best_result()
    with pytest.raises(RuntimeError, match=r"No trial reported 'los'.*Did you mean 'loss'"):
        grid_of(tmp_path, [1], [2]).get_best_result("los")
    with pytest.raises(RuntimeError, match="'loss' is not a number"):
        grid_of(tmp_path, ["low"], ["high"]).get_best_result()
    with pytest.raises(RuntimeError, match="No trial reported anything"):
        grid_of(tmp_path, [], []).get_best_result()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "metric and mode"),
        ({"metric": "loss"}, "a mode"),
        ({"mode": "best"}, "'best'"),
        ({"scope": "x"}, "'x'"),
    ],
)
def test_bad_ranking_arguments_are_named(tmp_path, arguments, named):
    with pytest.raises(ValueError, match=named):
        grid_of(tmp_path, [1], [2], metric=None).get_best_result(**arguments)


def test_a_report_without_the_metric_does_not_hide_the_one_before(tmp_path):
    run = ScriptedRun(tmp_path, "val", journal=False)
    run.trial({"x": 0}, {"val": 0.4}, {"train": 1})
    run.trial({"x": 1}, {"val": 0.3}, {"train": 1})
    assert ResultGrid(run.view).get_best_result().config == {"x": 1}


def test_nested_metrics_rank_trials_and_checkpoints_and_make_columns(tmp_path):
    score = Objective("eval/acc", "max")
    run = ScriptedRun(tmp_path, "eval/acc", "max", journal=False, retention=Retention(score=score))
    run.trial({"net": {"x": 1}}, {"eval": {"acc": 3}})
    run.trial({"net": {"x": 2}}, *({"eval": {"acc": acc}} for acc in (2, 9, NAN, 4)), checkpoint=True)
    grid = ResultGrid(run.view)
    best = grid.get_best_result()

    assert step_of(best.get_best_checkpoint("eval/acc", "max")) == 2
    assert step_of(best.get_best_checkpoint("eval/acc", "min")) == 1
    assert [step_of(checkpoint) for checkpoint, _ in best.best_checkpoints] == [3, 1, 4, 2]
    assert best.checkpoint is best.best_checkpoints[2][0]
    assert list(grid.get_dataframe()["eval/acc"]) == [3, 4]
    assert list(grid.get_dataframe("eval/acc", "max")["eval/acc"]) == [3, 9]
    assert list(grid.get_dataframe()["config/net/x"]) == [1, 2]
    with pytest.raises(RuntimeError, match="Did you mean 'eval/acc'"):
        best.get_best_checkpoint("eval/ac", "max")
    with pytest.raises(RuntimeError, match="has no checkpoint"):
        grid[0].get_best_checkpoint("eval/acc", "max")


def test_a_moved_run_reads_back_with_its_objects_and_pickles(tmp_path):
    run = ScriptedRun(tmp_path / "old", "loss")
    job = run.trial({"ratio": Fraction(1, 3)}, {"loss": 0.5}, checkpoint=True)
    run.fail(run.start(run.submit()), failure_of(ValueError("bad shard")))
    run.emit(ev.JobEnded, run.submit().id, "cancelled", Reason("budget", "time ran out"))
    run.close()
    shutil.move(tmp_path / "old", tmp_path / "new")

    grid = ResultGrid(ExperimentAnalysis(tmp_path / "new", trust=True))
    for copy in (grid, pickle.loads(pickle.dumps(grid))):
        assert (len(copy), copy.num_terminated, copy.num_errors) == (2, 1, 1)
        assert isinstance(copy.errors[0], ValueError)
    by_path = Result.from_path(f"{grid[0].path}/", trust=True)
    for result in (grid[0], pickle.loads(pickle.dumps(grid[0])), by_path):
        assert result.config == result.metrics["config"] == {"ratio": Fraction(1, 3)}
        assert result.path == str(tmp_path / "new" / job.folder)
        assert step_of(result.get_best_checkpoint("loss", "min")) == 1
        assert (result.stop_reason.kind, result.code_version) == ("finished", "v1")
    assert "loss" in repr(grid) and not (tmp_path / "old").exists()
    with pytest.raises(ValueError, match="whole run"):
        Result.from_path(tmp_path / "new")
    with pytest.raises(ValueError, match="no trial in a folder named 'other'"):
        Result.from_path(tmp_path / "new" / "other")
    with pytest.raises(NotARunError, match="elsewhere"):
        Result.from_path(tmp_path / "elsewhere")


def test_a_training_run_has_every_ranks_rows_and_its_return_value(tmp_path):
    run = ScriptedRun(tmp_path, kind="train")
    job = run.start(run.submit(ranks=2))
    run.report(job, {"loss": 2.0}, checkpoint=True, other_ranks=({"loss": 4.0},))
    run.report(job, {"loss": 1.0}, other_ranks=({"loss": 3.0},))
    run.finish(job, returned={"value": (1, 2)})
    run.close()

    result = Result.from_path(tmp_path)
    assert (result.metrics, result.return_value, result.path) == ({"loss": 1.0}, (1, 2), str(tmp_path))
    assert step_of(result.checkpoint) == 1
    assert result.rank_metrics_dataframe.to_dict("list") == {
        "report": [1, 1, 2, 2],
        "rank": [0, 1, 0, 1],
        "loss": [2.0, 4.0, 1.0, 3.0],
    }


def test_a_run_without_its_driver_is_interrupted_and_nothing_runs(tmp_path):
    run = ScriptedRun(tmp_path)
    job = run.start(run.submit())
    live = open_run(tmp_path)
    assert (live.outcome, live.driver_alive, live.state.jobs[job.id].status) == ("running", True, "RUNNING")
    run.close(outcome=None)
    dead = open_run(tmp_path)
    assert (dead.outcome, dead.state.jobs[job.id].status, dead.state.live) == ("interrupted", "PENDING", {})
    assert "without recording why" in str(Result._of(dead, dead.jobs()[0]).stop_reason)


def test_an_analysis_answers_as_rays_does(tmp_path):
    run = ScriptedRun(tmp_path, "loss", journal=False)
    first = run.trial({"a": {"b": 1}}, {"loss": 3}, {"loss": 4}, {"loss": 5}, checkpoint=True)
    second = run.trial({"a": {"b": 2}}, {"loss": 1}, {"loss": 2}, checkpoint=True)
    analysis = ExperimentAnalysis._of(run.view)

    assert analysis.best_trial.trial_id == second.id and analysis.best_config == {"a": {"b": 2}}
    assert analysis.best_result["loss"] == 2 and step_of(analysis.best_checkpoint) == 1
    assert list(analysis.best_dataframe["loss"]) == [1, 2]
    assert analysis.best_result_df.loc[second.id, "config/a/b"] == 2
    assert analysis.results_df["loss"].to_dict() == {first.id: 5, second.id: 2}
    assert list(analysis.trial_dataframes[first.id]["training_iteration"]) == [1, 2, 3]
    assert list(analysis.dataframe("loss", "min")["loss"]) == [3, 1]
    assert step_of(analysis.get_last_checkpoint()) == 3
    assert analysis.get_all_configs(prefix=True)[first.id] == {"config/a/b": 1}
    assert analysis.get_best_trial("absent") is None
    with pytest.raises(ValueError, match="No trial reported 'absent'"):
        analysis.dataframe("absent", "min")


def test_a_trial_follows_its_job_through_a_retry_and_a_new_config(tmp_path):
    run = ScriptedRun(tmp_path, journal=False)
    job = run.start(run.submit({"lr": 1}))
    trial = Trial(run.view, job)
    trial.config["added"] = True
    assert trial.config == {"lr": 1, "added": True} and job.config == {"lr": 1}

    run.report(job, {"loss": 4}, checkpoint=True)
    run.report(job, {"loss": 100})
    assert trial.metric_analysis["loss"]["max"] == 100
    run.fail(job, failure_of(OSError()), retry=True)
    run.emit(ev.JobChanged, job.id, Reason("exploit", ""), config={"lr": 2})
    assert (trial.config, trial.status, step_of(trial.checkpoint)) == ({"lr": 2}, Trial.PENDING, 1)
    run.report(run.start(job), {"loss": 2})
    run.stop(job)
    summary = trial.metric_analysis["loss"]
    assert summary == {"max": 4, "min": 2, "avg": 3, "last": 2, "last-5-avg": 3, "last-10-avg": 3}
    assert trial.is_finished() and trial.stop_reason.kind == "rung" and trial.last_result["done"]


_LOSSES = st.sampled_from([NAN, math.inf, -math.inf, None, "retry", 0, 1, 2.5, -3])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), _LOSSES, st.booleans()), max_size=100),
    st.sampled_from(["min", "max"]),
)
def test_the_live_leaderboard_agrees_with_get_best_result(steps, mode):
    run = ScriptedRun("unused", "loss", mode, journal=False)
    jobs = [run.start(run.submit()) for _ in range(4)]
    board = Leaderboard(run.view)
    for index, loss, look in steps:
        if loss == "retry":
            run.fail(jobs[index], failure_of(OSError()), retry=True)
            run.start(jobs[index])
        else:
            run.report(jobs[index], {"other": 1} if loss is None else {"loss": loss})
        if look:
            board.update(jobs)
            assert board.best() is best_job(run.view, jobs, Objective("loss", mode))
