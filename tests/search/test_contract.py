"""What every built-in searcher promises."""

import math
import statistics

import pytest

from tests.search.driving import SEARCHERS, SPACE, Sweep, loss_of
from trialhead.tune.search.sample import uniform

pytestmark = pytest.mark.filterwarnings("error:.*(can't place|doesn't learn).*")
every_searcher = pytest.mark.parametrize("name", SEARCHERS)
SLOW = ("ax", "hebo")
LINE = {"x": uniform(0, 1)}


def reaching_the_model(name):
    """Each model-based suggestion of these takes a second or more."""
    return 5 if name in SLOW else 13


@every_searcher
def test_suggestions_are_plain_values_within_the_space_also_after_a_restore(name):
    sweep = Sweep(SEARCHERS[name]())
    assert sweep.took_space
    assert sweep.searcher.replayable
    assert (sweep.searcher.metric, sweep.searcher.mode) == ("loss", "min")
    sweep.run(reaching_the_model(name))
    restored, more = sweep.restored(), 1 if name in SLOW else 4
    assert restored.searcher.warmup() == sweep.searcher.warmup()
    assert restored.run(more) == sweep.run(more)
    for config in sweep.configs:
        assert type(config["x"]) is float
        assert 0 <= config["x"] <= 1
        assert 1e-4 <= config["opt"]["lr"] <= 1
        assert config["opt"]["name"] in ("sgd", "adam")
        assert config["opt"]["fixed"] == 7
        assert [type(size) for size in config["sizes"]] == [int, int]
        assert 1 <= config["sizes"][0] <= 64
        assert config["sizes"][1] in (0, 5, 10)
        assert config["drop"] in (0.1, 0.2, 0.3, 0.4, 0.5)
        assert config["decay"] == round(config["decay"], 3)
        assert config["shape"] in SPACE["shape"].categories


@every_searcher
def test_the_seed_of_the_run_decides_the_configs(name):
    first, same, other = (Sweep(SEARCHERS[name](), LINE, seed).run(3) for seed in (1, 1, 2))
    assert first == same != other


@every_searcher
def test_trials_that_were_live_at_a_restore_can_still_end(name):
    sweep = Sweep(SEARCHERS[name](), LINE)
    live = [sweep.start() for _ in range(3)]
    sweep.finish(live.pop(1))
    restored = sweep.restored()
    for each in (sweep, restored):
        for trial_id in live:
            each.finish(trial_id)
        each.run(2)
    assert restored.configs == sweep.configs
    assert restored.searcher.warmup() == sweep.searcher.warmup()


@every_searcher
def test_failed_and_unusable_results_do_not_stop_the_search(name):
    sweep = Sweep(SEARCHERS[name](), LINE)
    for result, error in [(None, True), ({"loss": 0.1}, True), (None, False), ({"other": 1}, False)]:
        sweep.tell("on_trial_complete", sweep.start(), result, error)
    for value in (math.nan, math.inf):
        sweep.finish(sweep.start(), lambda config, value=value: value)
    count = reaching_the_model(name) - 2
    assert sweep.restored().run(count) == sweep.run(count)


@pytest.mark.parametrize("name", [name for name in SEARCHERS if name != "repeated"])
def test_starting_points_come_first_and_missing_keys_are_filled_in(name):
    points = [{"x": 0.125, "opt": {"name": "adam"}}, {"x": 0.75}]
    sweep = Sweep(SEARCHERS[name](points_to_evaluate=points))
    sweep.run(1)
    first, second, third = sweep.restored().run(2)
    assert (first["x"], first["opt"]["name"], second["x"]) == (0.125, "adam", 0.75)
    assert [first, second, third] == sweep.run(2)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    "name", [name for name in SEARCHERS if name not in ("random", "limited", "repeated")]
)
def test_it_moves_toward_what_the_mode_calls_better(name, mode):
    count, last = (6, 1) if name in SLOW else (240, 60) if name == "nevergrad" else (40, 20)
    configs = Sweep(SEARCHERS[name](), LINE, mode=mode).run(count, lambda config: config["x"])
    middle = statistics.median(config["x"] for config in configs[-last:])
    assert middle < 0.3 if mode == "min" else middle > 0.7


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("name", ["auto", "bohb", "optuna", "hyperopt", "nevergrad"])
def test_nan_and_either_infinity_count_as_the_worst_result(name, mode):
    def search(bad):
        sweep = Sweep(SEARCHERS[name](), LINE, mode=mode)
        return sweep.run(36, lambda config: bad if config["x"] > 0.8 else sign * loss_of(config))

    sign = 1 if mode == "min" else -1
    worst = search(sign * math.inf)
    assert search(math.nan) == search(-sign * math.inf) == worst
    assert 0 < sum(config["x"] > 0.8 for config in worst) < 12


@every_searcher
def test_saved_state_lets_a_new_searcher_go_on(name, tmp_path):
    sweep = Sweep(SEARCHERS[name](), LINE)
    sweep.run(3)
    sweep.searcher.save_to_dir(str(tmp_path))
    twin = Sweep(SEARCHERS[name](), LINE)
    twin.searcher.restore_from_dir(str(tmp_path))
    twin.configs = list(sweep.configs)
    assert twin.run(2) == sweep.run(2)
    assert not twin.searcher.replayable
