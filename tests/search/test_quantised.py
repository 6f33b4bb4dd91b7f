"""Quantised domains give the same values, with the same odds, under every searcher."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search.driving import SEARCHERS, Sweep
from trialhead.tune.search import sample as s


def odds(values, q, log):
    """Each value owns the stretch that rounds to it."""
    widths = [math.log((value + q / 2) / (value - q / 2)) if log else 1 for value in values]
    return [width / sum(widths) for width in widths]


def assert_drawn_as_often_as_due(drawn, values, q, log, sigmas):
    counts = Counter(drawn)
    assert repr(sorted(counts)) == repr(values)
    for value, chance in zip(values, odds(values, q, log), strict=True):
        deviation = math.sqrt(len(drawn) * chance * (1 - chance))
        assert abs(counts[value] - len(drawn) * chance) <= sigmas * deviation + 1e-6, counts


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(-30, 30), st.integers(0, 30), st.integers(1, 8), st.booleans(), st.booleans())
def test_every_multiple_between_the_bounds_gets_its_share(lower, width, q, log, whole):
    lower = abs(lower) + 1 if log else lower
    upper = lower + q + width
    values = [value for value in range(lower, upper + 1) if value % q == 0]
    if whole:
        domain = (s.qlograndint if log else s.qrandint)(lower, upper, q)
    else:
        values, q = [value / 10 for value in values], q / 10
        domain = (s.qloguniform if log else s.quniform)(values[0], values[-1], q)
    rng = random.Random(0)
    assert_drawn_as_often_as_due([domain.draw(rng) for _ in range(3000)], values, q, log, sigmas=4.5)
    assert domain.size == len(values)
    assert [domain.nearest(value + 0.4 * q) for value in values] == values


def test_integers_too_large_for_a_float_stay_on_the_grid():
    assert all(value % 3 == 0 for value in s.qrandint(0, 2**62, 3).sample(size=50, random_state=0))


@pytest.mark.parametrize("name", ["random", "auto", "bayesopt", "bohb", "optuna", "hyperopt", "nevergrad"])
def test_a_searcher_that_has_no_results_yet_draws_as_random_search_does(name):
    elevenths = [float(f"{count / 11:.15g}") for count in range(12)]
    cases = {
        "even": (s.qrandint(0, 6, 2), [0, 2, 4, 6]),
        "ones": (s.qrandint(-1, 1), [-1, 0, 1]),
        "inward": (s.qrandint(1, 14, 4), [4, 8, 12]),
        "log": (s.qlograndint(2, 8, 2), [2, 4, 6, 8]),
        "tenths": (s.quniform(0.1, 0.3, 0.1), [0.1, 0.2, 0.3]),
        "log_tenths": (s.qloguniform(0.1, 0.4, 0.1), [0.1, 0.2, 0.3, 0.4]),
        "elevenths": (s.quniform(0, 1, 1 / 11), elevenths),
    }
    space = {key: domain for key, (domain, _) in cases.items()}
    configs = []
    for seed in range(10):
        sweep = Sweep(SEARCHERS[name](), space, seed)
        for _ in range(25):
            sweep.start()
        configs += sweep.configs
    for key, (domain, values) in cases.items():
        assert_drawn_as_often_as_due([it[key] for it in configs], values, domain.q, domain.log, sigmas=3.5)
