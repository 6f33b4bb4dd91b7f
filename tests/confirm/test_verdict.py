"""The statistics, against SciPy's and against a known truth."""

import random

import pytest
from scipy import stats

from trialhead._core.confirmation import Outcome, judge
from trialhead._model.specs import Objective

LOSS, SCORE = Objective("loss", "min"), Objective("score", "max")


def verdict(objective=LOSS, **values):
    outcomes = {
        name: [it if isinstance(it, Outcome) else Outcome(f"{name}{n}", it) for n, it in enumerate(runs)]
        for name, runs in values.items()
    }
    return judge(outcomes, objective)


@pytest.mark.parametrize("seed", range(20))
def test_intervals_and_ties_are_those_of_scipy(seed):
    rng = random.Random(seed)
    count, seeds, objective = rng.randint(2, 5), rng.randint(2, 8), rng.choice([LOSS, SCORE])
    values = {f"t{n}": [rng.gauss(2 * n, 1) for _ in range(seeds)] for n in range(count)}

    winner, *others = leaders = verdict(objective, **values)

    means = [objective.signed(sum(values[it.trial])) for it in leaders]
    assert means == sorted(means, reverse=True)
    pooled = (sum(map(stats.tvar, values.values())) / count) ** 0.5
    for it in leaders:
        own = stats.ttest_1samp(values[it.trial], 0).confidence_interval(1 - 0.05 / count)
        error = min(pooled, 10 * stats.tstd(values[it.trial])) / seeds**0.5
        shared = stats.t.interval(1 - 0.05 / count, count * (seeds - 1), it.mean, error)
        assert (it.low, it.high) == pytest.approx((min(own.low, shared[0]), max(own.high, shared[1])))
    for it in others:
        p = stats.ttest_rel(values[winner.trial], values[it.trial]).pvalue
        assert it.tied == (p > 0.05 / (count * (count - 1) / 2))


@pytest.mark.parametrize(("count", "seeds", "is_skewed"), [(1, 2, False), (10, 3, False), (3, 5, True)])
def test_among_equal_configs_the_winners_interval_holds_and_no_difference_is_claimed(count, seeds, is_skewed):
    rng, runs, held, claimed = random.Random(0), 400, 0, 0
    noise = (lambda: rng.expovariate(1) - 1) if is_skewed else (lambda: rng.gauss(0, 1))
    for _ in range(runs):
        winner, *others = verdict(**{f"t{n}": [noise() for _ in range(seeds)] for n in range(count)})
        held += winner.low <= 0 <= winner.high
        claimed += not all(it.tied for it in others)
    assert held >= 0.9 * runs and claimed <= 0.1 * runs


def test_a_small_lead_shows_through_noise_that_the_seeds_share():
    winner, other = verdict(a=[1.0, 5.0, 3.0, 9.0], b=[1.1, 5.11, 3.09, 9.1])
    assert winner.trial == "a" and not other.tied and other.low < winner.mean


def test_a_leader_that_blows_up_leaves_the_winner_a_useful_interval():
    winner, _ = verdict(a=[1.0, 1.01, 1.02, 0.99], b=[1.0, 1e200, 1.0, 1.0])
    assert 0.8 < winner.low < winner.high < 1.2


def test_a_config_does_not_win_by_its_surviving_runs():
    leaders = verdict(fragile=[0.1, None, 0.2], dead=[None] * 3, sound=[1.0, 1.1, 1.3])
    assert [(it.trial, it.n, it.failed) for it in leaders] == [
        ("sound", 3, 0),
        ("fragile", 2, 1),
        ("dead", 0, 3),
    ]
    assert leaders[2].mean is None and leaders[2].result is None


def test_a_seed_that_was_cut_off_for_one_counts_for_none():
    cut = Outcome("", None, is_cut_off=True)
    winner, other = verdict(a=[1.0, 2.0, cut], b=[3.0, 4.0, -100.0])
    assert (winner.trial, winner.values, other.values) == ("a", (1.0, 2.0), (3.0, 4.0))
    assert verdict(a=[1.0, cut, cut], b=[3.0, 4.0, 5.0]) == ()


def test_equal_values_have_no_interval():
    winner, equal, worse = verdict(a=[0.1] * 3, b=[0.1] * 3, c=[0.2] * 3)
    assert (winner.mean, winner.low, winner.high) == (0.1, None, None)
    assert equal.tied and not worse.tied


def test_the_run_nearest_to_the_mean_stands_for_a_config_if_it_has_a_checkpoint():
    assert verdict(a=[0.0, 4.0, 9.0])[0].result == "a1"
    assert verdict(a=[Outcome("saved", 0.0, has_checkpoint=True), 4.0, 9.0])[0].result == "saved"
