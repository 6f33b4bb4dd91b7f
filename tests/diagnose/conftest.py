import cloudpickle
import pytest

import trialhead
from tests.support.s3 import moto_bucket  # noqa: F401
from trialhead._diagnose import Rule


@pytest.fixture
def two_cpus():
    trialhead.init(num_cpus=2, num_gpus=0)


@pytest.fixture(autouse=True)
def _trials_need_not_import_pytest(request):
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(autouse=True)
def _no_sign_hides_a_problem(monkeypatch):
    """A driver skips a rule whose sign is false, so every problem found in these tests must show its sign."""
    check = Rule.check

    def checked(rule, *run):
        try:
            findings = check(rule, *run)
            assert all(it.severity == "info" for it in findings) or rule.sign(*run), "its sign is false"
        except Exception as error:  # The product would go on without this rule.
            pytest.fail(f"{rule.name}: {error!r}")
        return findings

    monkeypatch.setattr(Rule, "check", checked)
