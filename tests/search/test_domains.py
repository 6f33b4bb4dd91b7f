import math
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialhead.tune.search import sample as s

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def draws(domain, count=2000):
    rng = random.Random(0)
    return [domain.draw(rng) for _ in range(count)]


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (s.randint(0, 3), [0, 1, 2]),
        (s.randint(-2.0, 1e0), [-2, -1, 0]),
        (s.lograndint(1, 4), [1, 2, 3]),
        (s.qrandint(0, 10, 5), [0, 5, 10]),
        (s.qrandint(0, 3, 1), [0, 1, 2, 3]),
        (s.qrandint(1, 7, 5), [5]),
        (s.qlograndint(1, 10, 2), [2, 4, 6, 8, 10]),
        (s.quniform(0, 3, 1), [0.0, 1.0, 2.0, 3.0]),
        (s.quniform(0.1, 0.3, 0.1), [0.1, 0.2, 0.3]),
        (s.quniform(0, 0.4, 0.1), [0.0, 0.1, 0.2, 0.3, 0.4]),
        (s.qloguniform(1e-4, 3e-4, 1e-4), [1e-4, 2e-4, 3e-4]),
        (s.uniform(2, 2), [2.0]),
        (s.choice(range(3)), [0, 1, 2]),
    ],
    ids=repr,
)
def test_a_countable_domain_gives_exactly_its_values(domain, values):
    assert repr(sorted(set(draws(domain)))) == repr(values)
    assert domain.size == len(values)


@pytest.mark.parametrize("domain", [s.loguniform(1, 10_000), s.lograndint(1, 10_000)], ids=repr)
def test_a_log_scale_gives_each_order_of_magnitude_equal_odds(domain):
    orders = [int(math.log10(value)) for value in draws(domain)]
    assert [orders.count(order) for order in range(4)] == pytest.approx([500] * 4, abs=70)


def test_randn_has_the_mean_and_spread_asked_for():
    values = draws(s.qrandn(10, 2, 0.5))
    assert sum(values) / len(values) == pytest.approx(10, abs=0.2)
    assert math.dist(values, [10] * len(values)) / math.sqrt(len(values)) == pytest.approx(2, abs=0.2)
    assert all((value * 2).is_integer() for value in values)


@QUICK
@given(st.integers(1, 50), st.integers(0, 12), st.integers(1, 7), st.booleans())
def test_an_integer_domain_reaches_the_ends_that_it_states(lower, steps, q, log):
    domain = s.Integer(lower, lower + q * (steps + 1), q=q, log=log)
    assert set(draws(domain, 4000)) == set(range(domain.smallest, domain.largest + 1, q))


@QUICK
@given(st.integers(-50, 50), st.integers(0, 20), st.integers(1, 99), st.integers(-9, 2))
def test_quantised_floats_are_the_decimals_a_person_would_write(first, steps, digits, exponent):
    values = [float(f"{count * digits}e{exponent}") for count in range(first, first + steps + 1)]
    assert set(draws(s.quniform(values[0], values[-1], float(f"{digits}e{exponent}")))) == set(values)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("uniform(2, 1)", ValueError, r"uniform\(2, 1\).*Swap"),
        ("loguniform(-4, -1)", ValueError, "-4.*exponents"),
        ("lograndint(0, 5)", ValueError, "above 0"),
        ("uniform(0, float('inf'))", ValueError, "inf.*finite"),
        ("uniform(float('nan'), 1)", ValueError, "nan.*finite"),
        ("loguniform('1e-4', 1)", TypeError, "str '1e-4'"),
        ("randint(3, 3)", ValueError, "empty.*4"),
        ("randint(0, 2.5)", ValueError, "2.5.*uniform"),
        ("qrandint(1, 4, 5)", ValueError, "no multiple of 5"),
        ("quniform(0.15, 1, 0.1)", ValueError, r"0.15 is not a multiple.*0\.2"),
        ("quniform(0, 1, 0)", ValueError, "q is 0"),
        ("randn(0, -1)", ValueError, "sd is -1"),
        ("choice([])", ValueError, "at least one"),
        ("choice('adam')", TypeError, r"choice\(\['adam'\]\)"),
        ("grid_search(3)", TypeError, r"grid_search\(\[3\]\)"),
        ("sample_from(3)", TypeError, "lambda"),
        ("sample_from(lambda a, b: 0)", ValueError, r"\(a, b\)"),
    ],
)
def test_a_bad_domain_is_refused_with_the_value_and_the_fix(call, error, words):
    with pytest.raises(error, match=words):
        eval(call, dict(vars(s)))


@pytest.mark.parametrize(
    "call",
    [
        "loguniform(0.0001, 0.1)",
        "quniform(0, 1, 0.25)",
        "qrandn(1, 2, 0.5)",
        "randint(0, 5)",
        "qlograndint(1, 64, 2)",
        "choice(['a', None, (1, 2)])",
    ],
)
def test_a_domain_prints_as_its_call_and_can_be_rebuilt_but_not_changed(call):
    domain = eval(call, dict(vars(s)))
    args, kwargs = domain._constructed_with
    for twin in (type(domain)(*args, **kwargs), pickle.loads(pickle.dumps(domain))):
        assert repr(twin) == call
        assert draws(twin, 20) == draws(domain, 20)
        with pytest.raises(AttributeError, match="can't be changed"):
            twin.lower = 3


def test_a_choice_from_a_generator_or_a_set_has_a_lasting_order():
    assert s.choice(2**n for n in range(3))._constructed_with == (([1, 2, 4],), {})
    assert s.choice({"c", "a", "d", "b"}).categories == ["a", "b", "c", "d"]


def test_sample_follows_numpy_seeds():
    import numpy as np

    domain = s.uniform(0, 1)
    assert domain.sample(random_state=3) == domain.sample(random_state=np.random.default_rng(3))
    assert domain.sample(random_state=3) != domain.sample(random_state=4)
    assert domain.sample(size=5, random_state=np.random.RandomState(0)).shape == (5,)
    np.random.seed(1)
    first = domain.sample()
    np.random.seed(1)
    assert domain.sample() == first != domain.sample()


def test_base_only_warns():
    with pytest.warns(UserWarning, match="base=2"):
        assert repr(s.loguniform(1, 8, base=2)) == "loguniform(1, 8)"
