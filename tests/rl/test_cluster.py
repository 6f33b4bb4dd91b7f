"""On Ray, with the learners on one node and the rollout worker on another."""

import os
import signal
import socket

import pytest

import trialhead
from tests.rl import tiny
from tests.support.ray_cluster import ADDRESS, Sandbox
from trialhead import rl, train
from trialhead._history import open_run
from trialhead._model.errors import PlacementTimeoutError


def start(cluster):
    cluster.start_head("--num-cpus=2", "--labels=role=learn")
    cluster.add_node("far", "--num-cpus=1", "--labels=role=sample")
    cluster.wait_for_nodes()


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        sandbox.call(start)
        yield sandbox


def fit_on_ray(model, folder, generator=None, **options):
    trialhead.init(ADDRESS, **options)
    try:
        rl.RLTrainer(
            model,
            tiny.copy_rows()[0],
            reward=tiny.copy_reward(),
            algorithm=tiny.algorithm(),
            learners=tiny.workers(2, label_selector={"role": "learn"}),
            rollouts=tiny.workers(1, label_selector={"role": "sample"}),
            checkpoint_every=1,
            generator=generator,
            run_config=train.RunConfig("ray", folder, failure_config=train.FailureConfig(max_failures=1)),
        ).fit()
    finally:
        trialhead.shutdown()


def test_two_nodes_train_as_one_process_does_through_a_kill(sandbox, fit, model_folder, tmp_path):
    def fit_and_kill():
        def die_once(model, version, requests):
            if version == 2 and not (tmp_path / "died on").exists():
                (tmp_path / "died on").write_text(socket.gethostname())
                os.kill(os.getpid(), signal.SIGKILL)

        fit_on_ray(model_folder, tmp_path, tiny.watched(die_once))

    sandbox.call(fit_and_kill)
    assert (tmp_path / "died on").read_text() == "far"
    assert len(open_run(tmp_path / "ray").state.jobs["train"].attempts) == 2
    tiny.assert_same_training(train.Result.from_path(tmp_path / "ray"), fit(), model_folder)


def test_learners_hold_nothing_while_the_rollout_workers_node_is_taken(sandbox, model_folder, tmp_path):
    def wait_in_vain():
        import ray

        ray.init(ADDRESS, ignore_reinit_error=True)
        taken = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"role": "sample"}])
        assert taken.wait(120)
        before = ray.util.placement_group_table()
        with pytest.raises(PlacementTimeoutError):
            fit_on_ray(model_folder, tmp_path, placement_timeout_s=2)
        ray.init(ADDRESS, ignore_reinit_error=True)
        ours = [group for name, group in ray.util.placement_group_table().items() if name not in before]
        assert {len(group["bundles"]) for group in ours} == {3}
        assert not any(node for group in ours for node in group["bundles_to_node_id"].values())
        ray.util.remove_placement_group(taken)

    sandbox.call(wait_in_vain)
    assert not open_run(tmp_path / "ray").state.jobs["train"].attempts
