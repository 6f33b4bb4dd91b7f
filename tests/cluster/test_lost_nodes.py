"""Nodes that die, are drained, or can't reach each other. The head runs nothing; each test uses up a node."""

import socket
import threading
import time

import pytest

from tests.cluster import common as c
from tests.support import gangs
from tests.support.polling import wait_until
from tests.support.ray_cluster import ADDRESS, Sandbox, inside, patient
from tests.support.sweeps import events_of, note_down, noted, report_saved, saved_in, sweep
from trialhead import train, tune
from trialhead._model import events as ev
from trialhead._model.errors import PlacementTimeoutError


def start(cluster):
    cluster.start_head("--num-cpus=0")
    for name in "abc":
        cluster.wait_for_nodes(cluster.add_node(name, "--num-cpus=1", f"--labels=name={name}"))


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        sandbox.call(start)
        yield sandbox


def when_asked(file, action):
    """A worker notes its host in the file to have this done to it."""
    thread = threading.Thread(target=lambda: action(wait_until(lambda: noted(file), "a worker")[0]))
    thread.start()
    return thread


def charges(run):
    return [event.charged for event in events_of(run, ev.JobRequeued)]


@inside
def test_a_blocked_link_is_named_by_its_two_nodes(cluster, tmp_path):
    from trialhead.train.torch import TorchTrainer

    a, b = cluster.nodes["a"], cluster.nodes["b"]
    c.join()
    a.route("add", b)
    b.route("add", a)
    try:
        with pytest.raises(train.ControllerError, match="cannot connect") as raised:
            gangs.fit(tmp_path, c.report_hosts, c.spread(label_selector={"name": "in(a,b)"}), TorchTrainer)
    finally:
        a.route("del", b)
        b.route("del", a)
    for text in (str(raised.value), c.text_of(c.problems(tmp_path / "run")["worker-start-failed"])):
        assert all(part in text for part in (a.ip, b.ip, "firewall")), text


@inside
def test_a_node_that_dies_mid_gang_costs_one_retry_from_the_last_checkpoint(cluster, tmp_path):
    from trialhead.train.torch import TorchTrainer

    def loop():
        import torch

        first = gangs.epochs(4)[0]
        for epoch in gangs.epochs(4):
            if (first, epoch, gangs.rank()) == (1, 3, 1):
                note_down(tmp_path / "victim", socket.gethostname())
                time.sleep(600)
            torch.distributed.all_reduce(torch.ones(1))
            gangs.save({"epoch": epoch, "first": first, "hosts": c.hosts_of_ranks()})

    c.join()
    killer = when_asked(tmp_path / "victim", lambda host: cluster.nodes[host].kill())
    once = train.FailureConfig(max_failures=1)
    result = gangs.fit(tmp_path, loop, c.spread(), TorchTrainer, failure_config=once)
    killer.join()
    (victim,) = noted(tmp_path / "victim")
    assert list(result.metrics_dataframe["first"]) == [1, 1, 3, 3]
    assert victim not in result.metrics["hosts"]
    assert charges(tmp_path / "run") == ["worker"]
    blamed = events_of(tmp_path / "run", ev.AttemptEnded)[0].failure
    assert (blamed.rank, cluster.nodes[victim].ip in blamed.message) == (1, True), blamed


@inside
def test_a_drained_node_is_a_preemption_and_its_trial_moves_at_the_next_checkpoint(cluster, tmp_path):
    def trial(config):
        saved = saved_in(tune.get_checkpoint())
        if saved:
            return {"resumed_at": saved["step"], **c.where()}
        note_down(tmp_path / "victim", socket.gethostname())
        for step in range(100_000):
            note_down(tmp_path / "steps", step)
            report_saved({"step": step})
            time.sleep(0.2)
        return None

    def drain(host):
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline_ms = int(time.time() + 600) * 1000
        GcsClient(ADDRESS).drain_node(
            cluster.nodes[host].id, DRAIN_NODE_REASON_PREEMPTION, "spot", deadline_ms
        )

    c.join()
    drainer = when_asked(tmp_path / "victim", drain)
    result = sweep(tmp_path, trial)[0]
    drainer.join()
    (victim,) = noted(tmp_path / "victim")
    assert result.error is None
    assert result.metrics["host"] != victim
    assert result.metrics["resumed_at"] == noted(tmp_path / "steps")[-1], "No step is lost."
    assert charges(tmp_path / "run") == ["preemption"]

    def has_left():
        import ray

        return not any(node["Alive"] for node in ray.nodes() if node["NodeManagerHostname"] == victim)

    wait_until(has_left, "the node to go, which it does once nothing of ours is on it")


@inside
def test_a_gang_that_no_longer_fits_says_so_and_gives_up_in_time(cluster, tmp_path):
    import trialhead

    def loop():
        if gangs.rank() == 0:
            note_down(tmp_path / "victim", socket.gethostname())
        time.sleep(600)

    c.join(placement_timeout_s=2)
    everyone = c.spread(int(trialhead.cluster_resources()["CPU"]))
    when_asked(tmp_path / "victim", lambda host: cluster.nodes[host].kill())
    slow_first_grant = patient("_engines.allocators.ray.allocator", "PLACING_S")
    with slow_first_grant, pytest.raises(PlacementTimeoutError, match="nodes that are left"):
        gangs.fit(tmp_path, loop, everyone, failure_config=train.FailureConfig(max_failures=1))
    assert c.problems(tmp_path / "run")["waiting-for-resources"].severity == "error"
