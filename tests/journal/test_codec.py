import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialhead._journal import codec
from trialhead._model import events as ev
from trialhead._model.specs import Failure, Reason, StoredFile
from trialhead._model.values import Array, Opaque

text = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["$", "$float", "$dict", "\udc80", "\ud83d\ude00"]
)
scalars = st.none() | st.booleans() | st.integers() | st.integers(-(2**200), 2**200) | st.floats() | text
leaves = (
    scalars
    | st.builds(Opaque, text, st.none() | text)
    | st.builds(Array, st.just("uint8"), st.tuples(st.integers(0, 9)), st.binary())
)
keys = text | st.integers() | st.none() | st.tuples(st.integers(), text) | st.builds(Opaque, text)
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)
values = st.dictionaries(keys, trees, max_size=4)


def exactly(value):
    """Tells apart what == does not: 1 and 1.0 and True, 0.0 and -0.0; and NaN equals itself."""
    if hasattr(value, "__struct_fields__"):
        return type(value), [exactly(getattr(value, name)) for name in value.__struct_fields__]
    if isinstance(value, (list, tuple, dict)):
        return type(value), [exactly(item) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value), hex(value) if type(value) is int else ascii(value)


def assert_survives(event):
    data = codec.encode(event)
    assert exactly(codec.decode(data)) == exactly(event)
    assert b"\n" not in data and json.loads(data, parse_constant=pytest.fail)["e"] == type(event).__name__


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(values, text)
def test_any_values_read_back_exactly_wherever_they_stand(tree, word):
    assert_survives(ev.Reported(1.0, "j", 1, tree, 0.5, 0.5, other_ranks=(tree,)))
    assert_survives(ev.JobEnded(1.0, "j", "failed", Reason("k", word, tree)))
    assert_survives(ev.AttemptEnded(1.0, "j", Failure("worker", word, facts=tree), returned=tree))
    assert_survives(ev.CheckpointCommitted(1.0, 0, (StoredFile(word, 1),)))


@pytest.mark.parametrize(
    "metrics",
    [
        {"$float": "nan"},
        {"a": {"$tuple": [1]}, "b": math.nan},
        {"a": 10**5000},
        {1: "a", "1": "b"},
        {"$": "tagged"},
    ],
    ids=["tag", "tag-beside-nan", "huge", "keys", "mark"],
)
def test_values_that_look_like_tags_or_break_json_read_back(metrics):
    assert_survives(ev.Reported(1.0, "j", 1, metrics, 0.5, 0.5))


def test_an_infinite_number_in_a_typed_field_reads_back():
    assert_survives(ev.Reported(1.0, "j", 1, {}, math.inf, 0.5))


def test_plain_data_is_plain_json():
    data = codec.encode(ev.Reported(1.0, "j", 1, {"loss": 0.5, "l": [None]}, 0.5, 0.5))
    assert json.loads(data)["metrics"] == {"loss": 0.5, "l": [None]} and b"$" not in data


def test_what_could_not_be_read_back_is_never_written():
    with pytest.raises(TypeError, match="set"):
        codec.encode(ev.Reported(1.0, "j", 1, {"a": {1}}, 0.5, 0.5))
    with pytest.raises(ValueError, match="iteration"):
        codec.encode(ev.Reported(1.0, "j", "one", {}, 0.5, 0.5))


def test_an_array_that_format_1_stored_as_lists_reads_back():
    fields = b'"e":"Reported","t":1.0,"job":"j","iteration":1,"step_s":0.5,"total_s":0.5'
    array = b'{"$array":["float16",[[0.5,{"$float":"inf"}]]]}'
    stored = codec.decode(b'{"$":"tagged",%b,"metrics":{"a":%b}}' % (fields, array)).metrics["a"].to_numpy()
    assert (stored.dtype.name, stored.tolist()) == ("float16", [[0.5, math.inf]])
