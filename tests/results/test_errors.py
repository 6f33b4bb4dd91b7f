import errno
import json
import pickle
import subprocess
import sys

import pytest

from tests.support.scripted_run import ScriptedRun, failure_of
from trialhead._history import TrialError, error_of
from trialhead._model.specs import Failure
from trialhead._model.values import Opaque


class NeedsArguments(Exception):
    def __init__(self, shard, *, cause):
        super().__init__(f"shard {shard}")
        self.shard, self.cause = shard, cause


class Sealed(LookupError):
    def __init_subclass__(cls):
        raise TypeError("final")


@pytest.fixture
def view(tmp_path):
    return ScriptedRun(tmp_path, journal=False).view


def error_with_object(view, raised, **fields):
    return error_of(view, failure_of(raised, facts={"error": view.objects.stand_in(raised)}, **fields))


@pytest.mark.parametrize(
    "raised",
    [
        ValueError("bad"),
        KeyError("lr"),
        FileNotFoundError(errno.ENOENT, "No such file", "data.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        json.JSONDecodeError("Expecting value", "", 0),
        subprocess.CalledProcessError(3, "make"),
        SyntaxError("oops", ("a.py", 1, 1, "x y")),
    ],
    ids=lambda raised: type(raised).__name__,
)
@pytest.mark.parametrize("has_object", [True, False])
def test_an_error_is_of_the_users_class_tells_the_traceback_and_pickles(view, raised, has_object):
    hint = "Use an absolute path."
    error = (
        error_with_object(view, raised, hint=hint)
        if has_object
        else error_of(view, failure_of(raised, hint=hint))
    )
    for copy in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(copy, type(raised)) and isinstance(copy, TrialError)
        assert "line 7, in objective" in str(copy) and str(raised) in str(copy) and hint in str(copy)


def test_an_error_keeps_the_attributes_of_the_original(view):
    missing = error_with_object(view, FileNotFoundError(errno.ENOENT, "No such file", "data.txt"))
    assert (missing.errno, missing.filename) == (errno.ENOENT, "data.txt")
    custom = error_with_object(view, NeedsArguments(4, cause="disk"))
    assert (custom.shard, custom.cause, custom.args) == (4, "disk", ("shard 4",))
    assert "shard 4" in str(pickle.loads(pickle.dumps(custom)))


def test_a_class_that_cannot_be_subclassed_gives_way_to_its_base(view):
    assert isinstance(error_with_object(view, Sealed("no")), LookupError)


def test_an_unknown_class_is_never_imported(view):
    kinds = ("tabnanny:NannyNag", "builtins:ValueError", "builtins:Exception")
    failure = Failure("worker", "NannyNag: x", error_types=kinds, facts={"error": Opaque("x", None, "gone")})
    assert isinstance(error_of(view, failure), ValueError)
    assert "tabnanny" not in sys.modules


def test_raising_a_trials_exit_does_not_exit_the_caller(view):
    error = error_with_object(view, SystemExit(3))
    assert isinstance(error, TrialError) and not isinstance(error, SystemExit)
