"""Without `confirm`, `why` says when the lead is within the noise, and only then."""

import math
import random
import re
from statistics import median

import pytest

from tests.diagnose.simulated import Simulated

SHAPES = {
    "decay": lambda x, step: x + 1 / step,
    "overfit": lambda x, step: x + (step - 7) ** 2 / 50,
    "steps": lambda x, step: x + 0.5 ** (step // 3),
    "plateau": lambda x, step: x + max(0, 5 - step),
    "slow wave": lambda x, step: x + math.exp(-step) + math.cos(step / 3),
}


def finding(configs, loss, steps=12, outcome="finished"):
    run = Simulated(metric="loss", mode="min")
    for config in configs:
        job = run.start(run.submit(config))
        for step in range(1, steps + 1):
            run.report(job, {"loss": loss(config["x"], step)})
        run.finish(job)
    found = run.why(outcome)
    assert "check-failed" not in {it.code for it in found}
    return next((it for it in found if it.code == "lead-within-noise"), None)


def spaced(gap, count=10):
    return [{"x": 1 + gap * n} for n in range(count)]


def with_noise(shape, seed):
    rng = random.Random(seed)
    return lambda x, step: shape(x, step) + rng.gauss(0, 0.05)


@pytest.mark.parametrize("shape", SHAPES)
def test_smooth_curves_show_no_noise_however_close_the_race(shape):
    assert finding(spaced(1e-6), SHAPES[shape]) is None


def test_it_is_said_of_close_races_and_not_of_clear_leads():
    close = [finding(spaced(0.002), with_noise(SHAPES["decay"], seed)) for seed in range(15)]
    clear = [finding(spaced(0.4), with_noise(SHAPES["decay"], seed)) for seed in range(15)]

    assert sum(map(bool, close)) > 10 and not any(clear)
    found = list(filter(None, close))
    assert all(it.severity == "info" and "goes up and down" in it.evidence[0] for it in found)
    assert median(it.facts["noise"] for it in found) == pytest.approx(0.05, rel=0.3)
    for it in found:
        lead, margin = map(float, re.search(r"leads by (\S+), .* configs (\S+) apart", it.summary).groups())
        assert lead <= margin == pytest.approx(2 * it.facts["noise"], rel=1e-3)


def test_repeats_show_the_noise_of_trials_that_report_once():
    configs = [{**it, "seed": seed} for it in spaced(0.002, 4) for seed in range(3)]
    found = finding(configs, with_noise(SHAPES["decay"], 0), steps=1)

    assert "12 trials repeat 4 configs" in found.evidence[0]
    assert finding(configs, SHAPES["decay"], steps=1) is None
    assert finding(spaced(0.002), with_noise(SHAPES["decay"], 0), steps=1) is None, "It has seen no noise."


def test_a_short_or_live_sweep_is_left_alone():
    assert finding(spaced(0.002, 7), with_noise(SHAPES["decay"], 0)) is None
    assert finding(spaced(0.002), with_noise(SHAPES["decay"], 0), outcome="running") is None
