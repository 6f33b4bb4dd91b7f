"""Seeded schedules through the real runtime and journal, with failures and a driver killed at any event.

TRIALHEAD_SCHEDULES=5000 runs more of them.
"""

import contextlib
import math
import os
import random

import pytest

from tests.core.simulation import STEPS, Killed, SimulatedEngine, World
from trialhead import train, tune
from trialhead._core import fold
from trialhead._core.pool import Pool
from trialhead._core.state import RunState
from trialhead._driver import loop as driver
from trialhead._driver.run import Run
from trialhead._journal import JournalWriter, read_journal
from trialhead._model import events as ev
from trialhead._setup import init
from trialhead._storage import open_storage
from trialhead.tune import schedulers
from trialhead.tune.search import BasicVariantGenerator, Repeater

SCHEDULES = int(os.environ.get("TRIALHEAD_SCHEDULES", "300"))
BATCH = 50
REQUESTS = [{"cpu": 1}, {"cpu": 0.7}, {"cpu": 3}, {"gpu": 0.5}, {"cpu": 1, "gpu": 2}, {"memory": 6e8}]


def objective(config):
    raise AssertionError("Simulated workers never run this.")


def a_sweep(rng, folder):
    scheduler = rng.choice(
        [
            lambda: None,
            lambda: schedulers.ASHAScheduler(max_t=STEPS, reduction_factor=2),
            lambda: schedulers.HyperBandScheduler(max_t=4, reduction_factor=2),
            lambda: schedulers.PopulationBasedTraining(
                "training_iteration", perturbation_interval=2, hyperparam_mutations={"x": tune.uniform(0, 1)}
            ),
        ]
    )()
    searcher = Repeater(BasicVariantGenerator(), 2) if scheduler is None and rng.random() < 0.5 else None
    trainable = tune.with_resources(objective, lambda config: REQUESTS[config["request"]])
    tuner = tune.Tuner(
        trainable,
        param_space={"x": tune.uniform(0, 1), "request": tune.randint(0, rng.choice([1, len(REQUESTS)]))},
        tune_config=tune.TuneConfig(
            *(rng.choice(["min", "max"]), "score", searcher, scheduler),
            *(rng.randint(1, 7), rng.choice([None, None, 1, 3])),
            reuse_actors=rng.random() < 0.3,
            seed=rng.randrange(1000),
        ),
        run_config=tune.RunConfig(
            *(folder.name, folder.parent, None, tune.FailureConfig(rng.choice([0, 2, -1]))),
            tune.CheckpointConfig(
                rng.choice([None, 1, 2]),
                rng.choice([None, "score"]),
                keep_best_trials=rng.choice([None, None, 1, 2]),
            ),
            verbose=0,
        ),
    )
    return tuner.fit, lambda: tune.Tuner.restore(folder, trainable).fit()


def a_training(rng, folder):
    trainer = train.DataParallelTrainer(
        objective,
        scaling_config=train.ScalingConfig(num_workers=rng.randint(1, 4), placement_strategy="SPREAD"),
        run_config=train.RunConfig(
            *(folder.name, folder.parent, None, train.FailureConfig(rng.choice([3, -1]))),
            train.CheckpointConfig(rng.choice([None, 1]), *rng.choice([(), ("score",), ("score", "min")])),
            logging_config=train.LoggingConfig("ERROR"),
        ),
    )
    return trainer.fit, trainer.fit


@contextlib.contextmanager
def driver_killed_after(events):
    """From that event on nothing is written, not even what was buffered. Yields the live runs."""
    runs, left = [], [events]
    record, store = Run.record, JournalWriter._store

    def record_or_die(run, event):
        runs[:] = [run]
        left[0] -= bool(run.state.drivers)
        if left[0] < 0:
            raise Killed
        record(run, event)
        if isinstance(event, ev.DriverStarted) or (left[0] == 0 and events % 2):
            run.journal.flush()  # Half of the kills cut between a fact and the decision that follows it.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "record", record_or_die)
        patch.setattr(JournalWriter, "_store", lambda journal: store(journal) if left[0] >= 0 else None)
        patch.setattr(JournalWriter, "sync", lambda journal: journal._store() if left[0] >= 0 else 1 / 0)
        patch.setattr(driver.Driver, "_stop", _unless_dead(driver.Driver._stop, left))
        yield runs


def _unless_dead(stop, left):
    return lambda *arguments: stop(*arguments) if left[0] >= 0 else None


def check_journal(world, live):
    state, reported = RunState(), set()
    for event in read_journal(open_storage(world.folder)):
        if isinstance(event, ev.AttemptStarted):
            job = state.jobs[event.job]
            assert not job.ended and job.live is None, "A finished job ran again, or a live one twice."
        elif isinstance(event, ev.Reported):
            reported.add((event.job, event.iteration))
        elif isinstance(event, ev.CheckpointDeleting):
            capped = event.reason.kind == "keep_best_trials"
            needed = {
                job.resume_from for job in state.jobs.values() if not (capped and job.status == "TERMINATED")
            }
            assert event.checkpoint not in needed and event.reason.message
        fold.apply(state, event)
        taken = (slot for job in state.live.values() for slot in job.live.slots)
        assert not Pool(state.nodes, taken).is_overdrawn()
        assert len(state.live) <= (state.spec.max_concurrent or len(state.live))

    assert repr(state) == repr(live), "Replay must give the live state."  # NaN equals nothing.
    assert world.acknowledged <= reported
    assert len(state.jobs) == state.spec.planned_jobs and all(job.ended for job in state.jobs.values())
    committed = {c.path for c in state.checkpoints.values() if c.committed_at}
    present = {c.path for c in state.checkpoints.values() if c.state == "present"}
    on_disk = {str(path.relative_to(world.folder)) for path in world.folder.rglob("checkpoint_*")}
    assert world.checkpoints <= committed and on_disk == present
    assert all(c.state in ("present", "deleted") for c in state.checkpoints.values())


def check_retention(run):
    """Whatever "best" would give had nothing been deleted is still there, and so is a way back from NaN."""
    state, spec = run.state, run.state.spec
    saved = [c for c in state.checkpoints.values() if c.committed_at]
    finite = [c for c in saved if math.isfinite(c.metrics()["score"])]
    pick = spec.objective and {"min": min, "max": max}[spec.objective.mode]

    def keeps_the_best(checkpoints):
        scores = [(c.metrics()["score"], c.state) for c in checkpoints]
        return not scores or (pick(score for score, _ in scores), "present") in scores

    capped = {c.job for c in saved if c.reason and c.reason.kind == "keep_best_trials"}
    for job in state.jobs.keys() - capped:
        own = [c for c in finite if c.job == job]
        assert all(c.state == "present" for c in own[-1:]), "The last finite checkpoint is gone."
        assert not pick or keeps_the_best(own), "A trial's best checkpoint is gone."
    assert not spec.retention.score or keeps_the_best(finite), "The run's best checkpoint is gone."
    if state.kind == "tune" and (best := tune.ExperimentAnalysis._of(run.view).best_trial):
        assert best.trial_id not in capped, "The best trial lost checkpoints."
    if keep := spec.retention.keep_best_trials:
        unneeded = (c for c in saved if c.state == "present" and not c.borrowers)
        holders = {c.job for c in unneeded if state.jobs[c.job].status == "TERMINATED"}
        assert len(holders) <= keep * (2 if spec.retention.score else 1)


def run_schedule(seed, folder, monkeypatch):
    rng = random.Random(seed)
    world = World(rng, folder)
    monkeypatch.setattr(init, "create_engine", lambda: SimulatedEngine(world))
    go, go_on = rng.choice([a_sweep, a_sweep, a_training])(rng, folder)
    for lifetime in (*(rng.randrange(80) for _ in range(rng.randrange(4))), 10**9):
        with driver_killed_after(lifetime) as runs:
            try:
                go()
            except Killed:
                go = go_on
                continue
            except train.WorkerGroupError:
                pass
            except (train.ControllerError, driver.TrialheadError) as error:
                assert "failed to start 3 times" in str(error)
                return
        check_journal(world, runs[0].state)
        check_retention(runs[0])
        return


@pytest.mark.parametrize("first_seed", range(0, SCHEDULES, BATCH))
def test_no_schedule_oversubscribes_loses_anything_or_replays_differently(tmp_path, monkeypatch, first_seed):
    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    for seed in range(first_seed, first_seed + BATCH):
        print("seed", seed)
        run_schedule(seed, tmp_path / str(seed), monkeypatch)
