import pytest

import trialhead
from tests.support.s3 import moto_bucket  # noqa: F401


@pytest.fixture(autouse=True)
def _two_cpus(_no_init_outlives_its_test):
    trialhead.init(num_cpus=2, num_gpus=0)


@pytest.fixture
def machine():
    """Gives the test another capacity."""

    def declare(**capacity):
        trialhead.shutdown()
        trialhead.init(**capacity)

    return declare
