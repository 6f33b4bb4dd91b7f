"""Seeded schedules of the real driver, which is killed at any event and steered by a user."""

import math
import random
from statistics import fmean

import pytest

from tests.core.simulation import STEPS, Killed, MemoryStorage, Simulation
from tests.core.test_schedules import check_journal
from tests.core.test_steering_schedules import SteeredLauncher, User, objective
from trialhead import tune
from trialhead._history.leaderboard import Leaderboard
from trialhead._present.runs import best_of
from trialhead._storage import open_storage
from trialhead.tune import schedulers
from trialhead.tune._sweep.fit import fit
from trialhead.tune.search import BasicVariantGenerator, ConcurrencyLimiter


def run_schedule(seed, root, filesystem):
    rng = random.Random(seed)
    simulation = Simulation(rng, open_storage(root, filesystem).child("run"))
    simulation.faults, user = 0, User(simulation) if rng.random() < 0.4 else None
    max_t = rng.choice([None, 4])
    scheduler = max_t and rng.choice([schedulers.HyperBandScheduler, schedulers.ASHAScheduler])(max_t=max_t)
    searcher = rng.choice([None, ConcurrencyLimiter(BasicVariantGenerator(), 2)])
    confirm = tune.Confirm(rng.randint(1, 3), rng.randint(2, 3))
    kept = tune.CheckpointConfig(keep_best_trials=1)
    tuner = tune.Tuner(
        objective,
        param_space={"x": tune.uniform(0, 1), "given": 0, "seed": 0},
        tune_config=tune.TuneConfig("max", "score", searcher, scheduler, 3, confirm=confirm),
        run_config=tune.RunConfig("run", root, filesystem, tune.FailureConfig(-1), kept, verbose=0),
    )
    for lifetime in (*(rng.randrange(150) for _ in range(rng.randrange(4))), 10**9):
        environment = simulation.environment(lifetime)
        if user:
            simulation.launcher, simulation.run = SteeredLauncher(simulation, user), None
        try:
            run = fit(tuner._sweep, environment)
            break
        except Killed:
            tuner = tune.Tuner.restore(f"{root}/run", objective, storage_filesystem=filesystem)
    state = check_journal(simulation)
    if state.steering and any(it.action == "stop" for it in state.steering.log):
        assert state.confirmation is None or state.confirmation.verdict is not None
        return False
    return check(run, state, confirm, max_t or STEPS)


def check(run, state, confirm, length):
    """Works the winner out from the reports alone. Returns whether there is one."""
    reruns = {}
    for job in state.jobs.values():
        if job.config["seed"]:
            assert {it.seed for it in job.attempts} == {job.config["seed"]}
            assert job.row_count == length, "A leader's run was stopped early."
            reruns.setdefault(job.config["x"], {})[job.config["seed"]] = job.last.report.metrics["score"]
    assert all(len(it) == confirm.seeds for it in reruns.values())
    assert len({tuple(it) for it in reruns.values()}) <= 1, "The leaders had different seeds."
    searched = [it for it in state.jobs.values() if not it.config["seed"] and it.last]
    scored = [it for it in searched if math.isfinite(it.last.report.metrics["score"])]
    leaders = sorted(scored, key=lambda it: -it.last.report.metrics["score"])[: confirm.top]
    assert {it.config["x"] for it in leaders} <= reruns.keys()
    finite = {x: list(filter(math.isfinite, scores.values())) for x, scores in reruns.items()}
    if not any(finite.values()):
        return False
    best = tune.ResultGrid(run).get_best_result()
    trial, values = best.metrics["trial_id"], finite[best.config["x"]]
    assert (len(values), fmean(values)) == pytest.approx(
        max((len(it), fmean(it)) for it in finite.values() if it)
    )
    assert best.config["seed"] and state.jobs[trial].checkpoints, "The winner has no checkpoint."
    assert Leaderboard(run).best().id == trial
    assert best_of(run, run.spec.objective) == (trial, pytest.approx(fmean(values)))
    assert [it.id for it in state.jobs.values() if it.checkpoints] == [trial]
    return True


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_winner_is_the_same_for_all_whenever_the_driver_is_killed(on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("trialhead._driver.run.REMOTE_INBOX_EVERY_S", 0.3)
    winners = 0
    for seed in range(on_disk, 30, 2):
        print("seed", seed)
        root, filesystem = (tmp_path / str(seed), None) if on_disk else ("bucket", MemoryStorage())
        winners += run_schedule(seed, root, filesystem)
    assert winners >= 6


def test_a_time_budget_covers_the_confirmation_and_a_restore_runs_what_it_cut_off():
    def within(budget_s, confirm):
        files = MemoryStorage()
        simulation = Simulation(random.Random(0), open_storage("bucket", files).child("run"))
        simulation.faults = simulation.diverges = 0
        config = tune.TuneConfig("max", "score", num_samples=-1, time_budget_s=budget_s, confirm=confirm)
        space, stored = {"x": tune.uniform(0, 1)}, tune.RunConfig("run", "bucket", files, verbose=0)
        tuner = tune.Tuner(objective, param_space=space, tune_config=config, run_config=stored)
        state = fit(tuner._sweep, simulation.environment(10**9)).state
        assert state.elapsed_s() < budget_s + 0.03  # Simulated seconds.
        return state, simulation, files

    state, _, _ = within(0.15, tune.Confirm(2, 2))
    assert "kept to confirm" in state.search_ended.message
    assert [it.n for it in state.confirmation.verdict] == [2, 2]

    state, simulation, files = within(0.1, many := tune.Confirm(2, 20))
    assert all(it.n < 20 and not it.failed for it in state.confirmation.verdict)
    tuner = tune.Tuner.restore("bucket/run", objective, storage_filesystem=files, confirm=many)
    state = fit(tuner._sweep, simulation.environment(10**9)).state
    assert [(it.n, it.failed) for it in state.confirmation.verdict] == [(20, 0)] * 2
