"""Most of a Slurm test is waiting, so all the chosen `@scenario`s start together, on one cluster."""

import os
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slurm.login import NODES, PARTITIONS, Site
from tests.support.slurm_cluster import Sandbox

AT_ONCE = 10


def _start(cluster, scenarios):
    cluster.start(NODES, PARTITIONS)
    os.environ.pop("TRIALHEAD_CLAIMS_DIR", None)

    def run(scenario):
        site = Site(cluster, scenario.__name__)
        try:
            scenario(site)
        except BaseException:
            return f"{traceback.format_exc()}\n{site.output[-6000:]}\n{cluster.ask('squeue')}"
        finally:
            site.close()

    pool = ThreadPoolExecutor(AT_ONCE)
    cluster.outcomes = {scenario.__name__: pool.submit(run, scenario) for scenario in scenarios}


@pytest.fixture(scope="module")
def sandbox(request):
    chosen = [item.function for item in request.session.items if item.module is request.module]
    with Sandbox() as sandbox:
        sandbox.call(_start, scenarios=[test.scenario for test in chosen])
        yield sandbox
