"""What every engine promises. Each has 2 CPUs, 2 GPUs and a licence; a cluster's are on another node."""

import contextlib
import fcntl
import functools
import inspect
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import trialhead
from tests.engines.bench import Bench, request
from tests.support import slurm_cluster
from tests.support.ray_cluster import ADDRESS, Sandbox, patient
from trialhead._model.errors import InfeasibleRequestError
from trialhead._model.resources import Slot, Wait
from trialhead._setup import init

CPU, BOTH_CPUS = {"CPU": 1.0}, {"CPU": 2.0}
RUNTIME_ENV = {"env_vars": {"GREETING": "héllo"}}


def start_cluster(cluster):
    cluster.start_head("--num-cpus=0")
    cluster.add_node("far", "--num-cpus=2", "--num-gpus=2", '--resources={"licence": 1}')
    cluster.wait_for_nodes()
    trialhead.init(ADDRESS, runtime_env=RUNTIME_ENV)


def start_allocation(cluster):
    """As in the shell that `salloc` gives on a login node. Each node has more than the job is granted."""
    nodes = dict.fromkeys(("near", "far"), "CPUs=4 RealMemory=8000 Gres=gpu:4,licence:2")
    cluster.start(nodes, {"main": "Nodes=ALL Default=YES"})
    cluster.ask("salloc --no-shell --nodelist=far --cpus-per-task=2 --gres=gpu:2,licence:1")
    os.environ["SLURM_JOB_ID"] = cluster.ask("squeue --noheader --format=%i").strip()
    trialhead.init(runtime_env=RUNTIME_ENV)
    assert [node.host for node in init.create_engine().nodes()] == ["far"]


def run_locally(function):
    trialhead.init(num_cpus=2, num_gpus=2, resources={"licence": 1}, runtime_env=RUNTIME_ENV)
    function()


@pytest.fixture(scope="module", params=["local", "ray", "slurm"])
def driver(request):
    if request.param == "local":
        yield run_locally
        return
    is_ray = request.param == "ray"
    with Sandbox() if is_ray else slurm_cluster.Sandbox() as sandbox:
        sandbox.call(start_cluster if is_ray else start_allocation)
        yield sandbox.call


def open_bench():
    return contextlib.closing(Bench(init.create_engine()))


def on_every_engine(test):
    @functools.wraps(test)
    def outside(driver, tmp_path):
        def body():
            with open_bench() as bench:
                test(bench, *[tmp_path] * ("tmp_path" in inspect.signature(test).parameters))

        driver(body)

    del outside.__wrapped__  # Or pytest would take `bench` for a fixture.
    return outside


def hold_with_a_detached_child(link, path):
    """The lock is free only when both processes have gone. Pids mean nothing from another node."""
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "600"], pass_fds=[file.fileno()], start_new_session=True)
        link.call("holding")


def is_held(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@on_every_engine
def test_a_request_that_can_never_fit_is_refused_with_the_numbers(bench):
    bench.engine.check(request({"CPU": 2.0, "GPU": 2.0, "licence": 1.0}), "the setting")
    for bundles, facts in [
        ([{"CPU": 3.0}], ("CPU", 3, 2)),
        ([{"GPU": 1.0}] * 3, ("GPU", 3, 2)),
        ([{"dongle": 1.0}], ("dongle", 1, 0)),
    ]:
        with pytest.raises(InfeasibleRequestError, match="the setting") as refusal:
            bench.engine.check(request(*bundles), "the setting")
        assert (refusal.value.resource, refusal.value.asked, refusal.value.present) == facts


@on_every_engine
def test_what_a_waiting_trial_keeps_counts_against_its_gang(bench):
    kept = bench.granted(1, request({"licence": 1.0}))
    with pytest.raises(InfeasibleRequestError, match="holds 1 licence"):
        bench.engine.check(request({"licence": 1.0}), "the setting", kept)


@on_every_engine
def test_a_request_waits_until_another_is_released(bench):
    slots = bench.granted(1, request(BOTH_CPUS))
    assert bench.engine.reserve(1, request(BOTH_CPUS)) == slots
    assert bench.answer(2, request(CPU)) == Wait("resources", "1 CPU (0 CPU free)")
    bench.engine.release(1)
    assert bench.granted(2, request(CPU)) == (Slot(slots[0].node, CPU),)


@on_every_engine
def test_a_gang_that_does_not_fit_yet_takes_nothing(bench):
    bench.granted(1, request(CPU))
    assert isinstance(bench.answer(2, request(CPU, CPU)), Wait)
    bench.granted(3, request(CPU))
    bench.engine.release(1)
    bench.engine.release(3)
    assert len(bench.granted(2, request(CPU, CPU))) == 2


@on_every_engine
def test_a_request_that_is_withdrawn_leaves_no_claim(bench):
    for key in range(1, 6):
        bench.engine.reserve(key, request(CPU, {"GPU": 1.0}))
    for key in range(1, 6):
        bench.engine.release(key)
    (slot,) = bench.granted(6, request({"CPU": 2.0, "GPU": 2.0}))
    assert sorted(slot.gpu_ids) == ["0", "1"]


@on_every_engine
def test_halves_of_a_gpu_share_it_two_by_two(bench):
    half = request({"GPU": 0.5})
    assert sorted(bench.granted(key, half)[0].gpu_ids for key in range(4)) == [("0",)] * 2 + [("1",)] * 2
    assert isinstance(bench.answer(4, half), Wait)


@on_every_engine
def test_an_elastic_request_gets_as_many_bundles_as_fit(bench):
    with patient(
        "_engines.allocators.ray.allocator", "PLACING_S"
    ):  # After that time, it would ask for fewer.
        assert len(bench.granted(1, request(CPU, CPU, CPU, at_least=1))) == 2


@on_every_engine
def test_a_bundle_may_ask_for_nothing(bench):
    assert [slot.resources for slot in bench.granted(1, request({}, CPU))] == [{}, CPU]


@on_every_engine
def test_a_job_lends_its_cpus_keeps_the_rest_and_gets_them_back(bench):
    bench.granted(1, request({"CPU": 2.0, "licence": 1.0}))
    bench.engine.lend(1)
    bench.granted(2, request(BOTH_CPUS))
    assert isinstance(bench.answer(3, request({"licence": 1.0})), Wait)
    assert not bench.engine.reclaim(1)
    bench.engine.release(2)
    bench.until(lambda: bench.engine.reclaim(1))
    assert isinstance(bench.answer(4, request(CPU)), Wait)
    bench.engine.release(3)
    bench.engine.release(1)
    bench.granted(4, request(CPU))


@on_every_engine
def test_each_worker_is_a_fresh_process_with_the_runs_environment(bench):
    def visit(link, argument):
        sys.visits = getattr(sys, "visits", 0) + 1
        return os.getpid(), sys.visits, os.environ["GREETING"]

    for worker in range(3):
        bench.start(worker, visit)
    pids, visits, greetings = zip(*map(bench.value_of, range(3)), strict=True)
    assert (len(set(pids)), set(visits), set(greetings)) == (3, {1}, {"héllo"})


@on_every_engine
def test_messages_of_any_size_arrive_in_order_and_calls_are_answered(bench):
    sent = [b"", os.urandom(3_000_000), *range(300)]

    def echo(link, count):
        for _ in range(count):
            link.tell(link.next_notice())
        return link.call("question")

    bench.start(1, echo, len(sent))
    assert bench.engine.phase(1)
    for message in sent:
        bench.engine.send(1, 0, message)
    call_id, question = bench.heard(1, len(sent) + 1)
    bench.engine.send(1, call_id, f"answer to {question}")
    assert bench.value_of(1) == "answer to question"
    assert [message for _, message in bench.messages[1][: len(sent)]] == sent


@on_every_engine
def test_a_large_payload_arrives_whole(bench):
    data = np.arange(5_000_000)
    bench.start(1, lambda link, argument: bool((data == np.arange(5_000_000)).all()))
    assert bench.value_of(1) is True


@on_every_engine
def test_all_output_comes_before_the_exit_and_its_status(bench):
    def shout(link, argument):
        sys.stdout.write("o" * 500_000)
        sys.stdout.flush()
        os.write(2, b"last words \xff")
        os._exit(7)

    bench.start(1, shout)
    assert (bench.exit_of(1).code, bench.exit_of(1).signalled_by_us) == (7, False)
    assert (bench.output[1, "stdout"], bench.output[1, "stderr"]) == (b"o" * 500_000, b"last words \xff")


@on_every_engine
def test_our_kill_is_told_from_anothers(bench):
    bench.start(1, lambda link, argument: os.kill(os.getpid(), signal.SIGKILL))
    bench.start(2, lambda link, argument: link.call("waiting"))
    bench.heard(2)
    bench.engine.signal(2, signal.SIGKILL)
    assert [(e.code, e.signalled_by_us) for e in map(bench.exit_of, (1, 2))] == [(-9, False), (-9, True)]
    bench.engine.signal(2, signal.SIGKILL)  # Words to the dead do no harm.
    bench.engine.send(2, 0, "hello?")
    bench.start(3, lambda link, argument: "alive")
    assert bench.value_of(3) == "alive"


@on_every_engine
def test_a_worker_can_be_killed_before_it_has_started(bench):
    bench.start(1, lambda link, argument: time.sleep(600))
    bench.engine.signal(1, signal.SIGKILL)
    assert bench.exit_of(1).signalled_by_us


@on_every_engine
def test_a_workers_descendants_are_gone_by_its_exit(bench, tmp_path):
    bench.start(1, hold_with_a_detached_child, tmp_path / "lock")
    call_id, _ = bench.heard(1)
    assert is_held(tmp_path / "lock")
    bench.engine.send(1, call_id, "go")
    bench.exit_of(1)
    assert not is_held(tmp_path / "lock")


@on_every_engine
def test_memory_is_read_for_each_worker(bench):
    def grow(link, argument):
        ballast = b"x" * 80_000_000
        link.call(len(ballast))

    bench.start(1, grow)
    bench.heard(1)
    bench.until(lambda: any(sum(p.size for p in r.workers.get(1, ())) > 80e6 for r in bench.readings))
    assert bench.readings[-1].node in {node.id for node in bench.engine.nodes()}
    assert bench.readings[-1].limit > 80e6


@on_every_engine
def test_closing_leaves_no_worker_and_no_reservation(bench, tmp_path):
    everything = request({"CPU": 2.0, "GPU": 2.0, "licence": 1.0})
    bench.granted(1, everything)
    bench.start(1, hold_with_a_detached_child, tmp_path / "lock")
    bench.heard(1)
    bench.close()
    assert not is_held(tmp_path / "lock")
    with open_bench() as next_run:
        next_run.granted(1, everything)
        next_run.start(1, lambda link, argument: "a new worker 1")
        assert next_run.value_of(1) == "a new worker 1"
