import math
import pickle
import pickletools
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.schedulers.harness import FakeRun, FakeTrial
from trialhead.tune.schedulers import ASHAScheduler, PromotionASHAScheduler


def first_decisions(scheduler, scores, **options):
    run = FakeRun(scheduler, **options)
    return [run.report(run.add(), score) for score in scores]


def test_a_trial_is_compared_only_with_those_that_reached_the_rung_before_it():
    # The upper quartiles that they meet: none, 4, 7 (of 4, 8), 7 (of 4, 6, 8), 7.25 (of 4, 6, 7, 8).
    decisions = first_decisions(ASHAScheduler(), [4, 8, 6, 7, 7.2])
    assert decisions == ["CONTINUE", "CONTINUE", "STOP", "CONTINUE", "STOP"]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-9, 9), min_size=2, max_size=30), st.sampled_from([2, 3, 4]))
def test_the_cutoff_is_the_interpolated_quantile_of_earlier_scores(scores, factor):
    run = FakeRun(ASHAScheduler(reduction_factor=factor))
    for score in scores:
        run.report(run.add(), score)
    run.report(last := run.add(), -100)
    expected = statistics.quantiles(scores, n=factor, method="inclusive")[-1]
    assert last.reason.facts["cutoff"] == pytest.approx(expected)


def test_a_stop_is_explained_in_the_metrics_own_sign():
    run = FakeRun(ASHAScheduler(max_t=8, reduction_factor=2), mode="min")
    run.report(run.add(), 1)
    loser = run.add()
    assert run.report(loser, 5) == "STOP"
    assert loser.reason.message == (
        "ASHA stopped it at rung 1: score 5 was above the cutoff 1 of 1 earlier trial (grace_period=1)"
    )
    assert loser.reason.facts == {
        "rung": 1,
        "score": 5,
        "cutoff": 1,
        "grace_period": 1,
        "max_t": 8,
        "reduction_factor": 2,
        "compared": 1,
    }


@pytest.mark.parametrize(
    ("max_t", "factor", "rungs"),
    [(100, 4, [1, 4, 16, 64]), (243, 3, [1, 3, 9, 27, 81, 243]), (1000, 10, [1, 10, 100, 1000])],
)
def test_trials_are_judged_at_the_rungs_and_nowhere_else(max_t, factor, rungs):
    def is_judged_at(time):
        scheduler = ASHAScheduler(max_t=max_t, reduction_factor=factor, stop_last_trials=False)
        run = FakeRun(scheduler)
        for trial, score in zip(run.start(2), (1, 0), strict=True):
            for earlier in [rung for rung in rungs if rung < time]:
                run.report(trial, 1, at=earlier)
            decision = run.report(trial, score, at=time)
        return decision == "STOP"

    assert [time for time in sorted({*range(1, 101), *rungs}) if is_judged_at(time)] == rungs


def test_max_t_stops_even_the_best_trial_unless_told_not_to():
    for stop_last_trials, decision in [(True, "STOP"), (False, "CONTINUE")]:
        run = FakeRun(ASHAScheduler(max_t=3, stop_last_trials=stop_last_trials))
        assert run.report(run.add(), 1, at=3) == decision


@pytest.mark.parametrize(("stop_last_trials", "decision"), [(True, "STOP"), (False, "CONTINUE")])
def test_a_skipped_rung_is_revisited_only_with_stop_last_trials(stop_last_trials, decision):
    run = FakeRun(ASHAScheduler(stop_last_trials=stop_last_trials))
    steady, jumper = run.start(2)
    run.report(steady, 9)
    assert run.report(jumper, 1, at=4) == "CONTINUE"
    assert run.report(jumper, 1, at=5) == decision


def test_nan_fails_a_rung_and_leaves_the_cutoff_alone():
    decisions = first_decisions(ASHAScheduler(), [math.nan, 1, math.nan, 1, 0])
    assert decisions == ["STOP", "CONTINUE", "STOP", "CONTINUE", "STOP"]


def test_an_infinite_score_fails_a_rung_as_nan_does():
    decisions = first_decisions(ASHAScheduler(reduction_factor=2), [-math.inf, 1, 2, 0, math.inf])
    assert decisions == ["STOP", "CONTINUE", "CONTINUE", "STOP", "STOP"]


def test_a_step_repeated_after_a_retry_is_not_judged_again():
    run = FakeRun(ASHAScheduler())
    early, better = run.start(2)
    run.report(early, 1)
    run.report(better, 9)
    assert run.report(early, 1, at=1) == "CONTINUE"


def test_a_result_without_the_metric_is_let_through_and_text_is_refused():
    run = FakeRun(ASHAScheduler())
    run.report(run.add(), 9)
    trial = run.add()
    assert run.report(trial, None) == "CONTINUE"
    with pytest.raises(ValueError, match="needs a number for 'score', but a trial reported 'high'"):
        run.report(trial, "high")


def test_brackets_are_drawn_with_weights_that_grow_by_e_for_each_rung():
    scheduler = ASHAScheduler(metric="score", mode="max", brackets=2)
    stopped = 0
    for index in range(2000):  # Each is the worst so far, so the bracket with a rung at 1 stops it.
        scheduler.on_trial_add(None, trial := FakeTrial(index, {}))
        stopped += (
            scheduler.on_trial_result(None, trial, {"training_iteration": 1, "score": -index}) == "STOP"
        )
    assert stopped / 2000 == pytest.approx(math.e / (1 + math.e), abs=0.03)


def test_promotion_waits_until_a_trial_is_in_the_top_share():
    run = FakeRun(PromotionASHAScheduler(max_t=9, reduction_factor=3))
    trials = [run.add() for _ in range(7)]
    assert [run.report(trial, score) for trial, score in zip(trials, [5, 7], strict=False)] == ["PAUSE"] * 2
    assert run.choose() is trials[2]
    assert run.report(trials[2], 1) == "PAUSE"
    assert run.choose() is trials[1]  # The best of three goes before the trials that haven't started.
    assert run.report(trials[1], 7) == "CONTINUE"
    assert run.report(trials[3], 2) == "PAUSE"
    assert run.report(trials[4], 3) == "PAUSE"
    assert run.choose() is trials[5]
    run.report(trials[5], 4)
    assert run.choose() is trials[0]  # Six trials make room for a second.
    assert run.report(trials[6], 9) == "CONTINUE"


@pytest.mark.parametrize(("trials", "lengths"), [(9, [9, 3, 3, 1, 1, 1, 1, 1, 1]), (2, [9, 1])])
def test_promotion_runs_the_best_to_the_end_and_stops_the_rest_with_a_reason(trials, lengths):
    run = FakeRun(PromotionASHAScheduler(max_t=9, reduction_factor=3))
    run.start(trials)
    run.drive(lambda trial, step: -trial.index, steps=99)
    assert [trial.iteration for trial in run.trials] == lengths
    assert (
        f"never promoted it from rung 1: score {1 - trials} was number {trials}"
        in run.trials[-1].reason.message
    )


def test_asha_keeps_nothing_of_an_ended_trial_but_its_scores():
    run = FakeRun(ASHAScheduler(max_t=4))
    finished, stopped, at_max_t = (run.add() for _ in range(3))
    run.report(finished, 5)
    run.complete(finished)
    assert run.report(stopped, 1) == "STOP"
    assert [run.report(at_max_t, 9) for _ in range(4)] == ["CONTINUE"] * 3 + ["STOP"]

    kept = [value for _, value, _ in pickletools.genops(pickle.dumps(vars(run.scheduler)))]
    assert [trial for trial in run.trials if trial.trial_id in kept] == []
