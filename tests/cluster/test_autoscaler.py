"""A cluster that starts with no workers, under each version of Ray's autoscaler."""

import threading

import pytest

from tests.cluster import common as c
from tests.support import gangs
from tests.support.polling import wait_until
from tests.support.ray_cluster import Sandbox, inside
from tests.support.sweeps import sweep
from trialhead import train, tune
from trialhead._model.errors import InfeasibleRequestError, PlacementTimeoutError


def start(cluster, version):
    def kind(resources, **node_config):
        resources = {"CPU": 1, "object_store_memory": 100_000_000, **resources}
        return {"resources": resources, "node_config": node_config, "min_workers": 0, "max_workers": 1}

    node_types = {
        "slow-t4": kind({"GPU": 1, "accelerator_type:T4": 1}, wait_for=str(cluster.folder / "launch")),
        "sold-out": kind({"rare": 1}, refusal="No quota is left in this region."),
    }
    cluster.start_autoscaling_head(node_types, version, provider="tests.cluster.cloud.Cloud")


@pytest.fixture(scope="module", params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def sandbox(version):
    with Sandbox() as sandbox:
        sandbox.call(start, version=version)
        yield sandbox


@inside
def test_what_no_node_type_has_is_refused_without_a_wait(tmp_path):
    c.join()
    with pytest.raises(InfeasibleRequestError, match="2 GPU, and the largest node has 1"):
        sweep(tmp_path, tune.with_resources(c.where, {"gpu": 2}))


@inside
def test_a_run_says_what_is_launching_gets_the_node_and_lets_it_go(cluster, tmp_path):
    import ray

    def launch_once_explained():
        try:
            said.append(wait_until(lambda: "launching 1 x slow-t4" in c.waits_of(tmp_path / "run"), "news"))
        finally:
            (cluster.folder / "launch").touch()

    c.join()
    said = []
    threading.Thread(target=launch_once_explained).start()
    result = gangs.fit(tmp_path, c.report_hosts, train.ScalingConfig(use_gpu=True, accelerator_type="T4"))
    assert said
    assert len(result.metrics["hosts"]) == 1
    wait_until(lambda: "GPU" not in ray.cluster_resources(), "the idle node to be removed")


@inside
def test_a_launch_that_fails_is_named_at_the_timeout(tmp_path, version):
    import ray

    from trialhead._engines.ray import internals

    c.join(placement_timeout_s=10)
    demand = ray.util.placement_group([{"rare": 1}])  # So that the test doesn't race the autoscaler.
    wait_until(lambda: getattr(internals.autoscaler_activity(), "failed", None), "the first failed launch")
    cause = {1: "No quota is left", 2: "monitor.log"}[version]  # The second keeps the provider's words there.
    with pytest.raises(PlacementTimeoutError, match=rf"1 rare within .*=10.*sold-out failed.*{cause}"):
        sweep(tmp_path, tune.with_resources(c.where, {"rare": 1}))
    ray.util.remove_placement_group(demand)
    assert cause in c.text_of(c.problems(tmp_path / "run")["waiting-for-resources"])
    c.wait_until_nothing_is_reserved()
