"""Any one-element number is a metric."""

from collections import defaultdict
from decimal import Decimal
from fractions import Fraction

import numpy
import pandas
import pytest

from tests.support.sweeps import sweep
from trialhead import tune
from trialhead._model.values import Array, Opaque
from trialhead._worker.metrics import capture_metrics, without_tensors


class DeviceArray:
    """What JAX's and CuPy's arrays have in common."""

    def __init__(self, items):
        self.shape, self.tolist = numpy.shape(items), lambda: items


class EagerTensor:
    """TensorFlow's have no `tolist` and no `item`."""

    def __init__(self, items):
        self.shape, self.numpy = list(numpy.shape(items)), lambda: numpy.array(items)[()]


@pytest.mark.parametrize(
    ("value", "number"),
    [
        *(
            (kind(items), 0.25)
            for kind in (DeviceArray, EagerTensor, numpy.array)
            for items in (0.25, [[0.25]])
        ),
        (Decimal("0.25"), 0.25),
        (Decimal("Infinity"), float("inf")),
        (Fraction(1, 4), 0.25),
        (numpy.array([2**60 + 1]), 2**60 + 1),
        (numpy.array([True]), True),
        (numpy.array([0.25], numpy.longdouble), 0.25),
        (pandas.Series([0.25], index=["a"]), 0.25),
    ],
)
def test_it_becomes_a_plain_number_at_any_depth(value, number):
    metrics = {"a": value, "b": {"c": value}, "d": defaultdict(float, e=value)}
    expected = {"a": number, "b": {"c": number}, "d": {"e": number}}
    assert repr(capture_metrics(metrics)) == repr((expected, None))
    assert repr(without_tensors(metrics)) == repr(expected)


@pytest.mark.parametrize(
    "value",
    [
        *(numpy.arange(2), numpy.zeros(0), DeviceArray([1, 2]), numpy.array(["1"]), numpy.array([1j]), 1j),
        *(numpy.ma.masked, numpy.datetime64(1, "ns"), Fraction(10**400), Decimal("sNaN"), 10**400),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_single_real_number_stays_what_it_is(value):
    assert isinstance(capture_metrics({"a": value})[0]["a"], (Array, Opaque))


@pytest.mark.parametrize("how", ["report", "return"])
def test_a_sweep_ranks_by_them(tmp_path, how):
    def objective(config):
        loss = [Decimal("0.5"), numpy.array([0.25]), Fraction(3, 4), DeviceArray([[1.0]])][config["x"]]
        return loss if how == "return" else tune.report({"loss": loss})

    metric = "loss" if how == "report" else None
    results = sweep(tmp_path, objective, {"x": tune.grid_search(range(4))}, metric=metric, mode="min")
    assert [result.metrics[metric or "_metric"] for result in results] == [0.5, 0.25, 0.75, 1.0]
    assert results.get_best_result().config == {"x": 1}
