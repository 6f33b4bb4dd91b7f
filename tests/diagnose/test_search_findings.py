"""Why every trial is the same, and why the search doesn't improve."""

import math
import random
import time

import pytest

import trialhead
from tests.diagnose.reading import codes, findings_in, pasted, problems, says, the
from tests.support.sweeps import sweep
from trialhead import tune

QUIET = {"verbose": 0, "seed": 0}
LOWEST_LOSS = {"metric": "loss", "mode": "min", **QUIET}


def bowl(config):
    return {"loss": (config["x"] - 0.4) ** 2}


def test_a_space_of_constants_is_named_with_a_distribution_to_paste(tmp_path):
    space = {"x": random.Random(1).random(), "layers": 2}
    finding = the(sweep(tmp_path, bowl, space, num_samples=6, **LOWEST_LOSS).why(), "identical-configs")
    assert finding.severity == "warning"
    says(finding, "All 6 trials have the same config", "looks drawn at random")
    space |= eval("{" + finding.fix.splitlines()[-1] + "}")
    assert not problems(sweep(tmp_path / "fixed", bowl, space, num_samples=6, **LOWEST_LOSS).why())


def test_a_list_where_a_choice_was_meant_is_named(tmp_path):
    findings = sweep(tmp_path, lambda config: {"loss": 1}, {"size": [16, 32]}, num_samples=3, **QUIET).why()
    says(the(findings, "identical-configs"), "plain list", "'size': tune.choice([16, 32])")


def test_a_space_that_is_smaller_than_the_sample_is_counted(tmp_path):
    findings = sweep(tmp_path, bowl, {"x": tune.choice([1, 2])}, num_samples=6, **LOWEST_LOSS).why()
    finding = the(findings, "identical-configs")
    assert finding.severity == "warning"
    says(finding, "6 trials had only 2 distinct configs", "at most 2", "same results")


def test_a_repeated_grid_is_a_fault_only_where_the_repeats_are_equal(tmp_path):
    space = {"x": tune.grid_search([1, 2])}
    finding = the(sweep(tmp_path, bowl, space, num_samples=3, **LOWEST_LOSS).why(), "identical-configs")
    assert finding.severity == "warning"
    once = pasted(finding, TuneConfig=tune.TuneConfig).num_samples
    assert not problems(sweep(tmp_path / "fixed", bowl, space, num_samples=once, **LOWEST_LOSS).why())
    noisy = sweep(
        tmp_path / "noisy", lambda c: {"loss": c["x"] + random.random()}, space, num_samples=3, **LOWEST_LOSS
    )
    assert not problems(noisy.why())


@pytest.mark.parametrize("settings", [LOWEST_LOSS, QUIET], ids=["with a metric", "without"])
def test_a_config_that_is_never_read_is_named(tmp_path, settings):
    space = {"model": {"lr": tune.uniform(0, 1)}}
    finding = the(
        sweep(tmp_path, lambda c: {"loss": 1}, space, num_samples=6, **settings).why(), "identical-results"
    )
    assert finding.severity == "warning"
    says(finding, "6 different configs gave the same result: loss=1", "config['model']['lr']")


def test_a_metric_that_is_stuck_while_others_move_is_told_apart(tmp_path):
    results = sweep(
        tmp_path,
        lambda c: {"loss": 0.69, "norm": c["x"]},
        {"x": tune.uniform(0, 1)},
        num_samples=4,
        **LOWEST_LOSS,
    )
    says(the(results.why(), "identical-results"), "Other metrics do differ: norm")


@pytest.mark.parametrize(("mode", "severity"), [("min", "warning"), ("max", "info")])
def test_many_equal_results_are_a_fault_unless_they_are_the_best(tmp_path, mode, severity):
    space = {"x": tune.grid_search(range(10))}
    results = sweep(tmp_path, lambda c: {"m": min(c["x"], 1)}, space, metric="m", mode=mode, **QUIET)
    assert the(results.why(), "identical-results").severity == severity


def test_one_key_without_effect_is_named(tmp_path):
    space = {"x": tune.grid_search([0.1, 0.3, 0.9]), "decay": tune.grid_search([0, 1])}
    says(the(sweep(tmp_path, bowl, space, **LOWEST_LOSS).why(), "identical-results"), "decay had no effect")


def test_three_equal_results_are_too_few_to_say(tmp_path):
    results = sweep(tmp_path, lambda c: {"loss": 1}, {"x": tune.uniform(0, 1)}, num_samples=3, **LOWEST_LOSS)
    assert "identical-results" not in codes(results.why())
    says(the(results.why(), "too-little-data"), "3 finished", "4 for identical-results", "10 for optimum-at")


def test_one_nan_trial_is_counted_without_alarm(tmp_path):
    space = {"loss": tune.grid_search([math.nan, 0.5, 0.2])}
    finding = the(
        sweep(tmp_path, lambda config: {"loss": config["loss"]}, space, **LOWEST_LOSS).why(),
        "search-not-learning",
    )
    assert (finding.severity, finding.facts["nan_trials"]) == ("info", 1)
    says(finding, "NaN in 1 of 3 trials")


def test_nan_in_every_trial_is_an_error(tmp_path):
    results = sweep(tmp_path, lambda c: {"loss": math.nan}, {"x": tune.grid_search([1, 2, 3])}, **LOWEST_LOSS)
    finding = the(results.why(), "search-not-learning")
    assert finding.severity == "error"
    says(finding, "NaN in all 3 trials")


def test_divergence_is_traced_to_the_key_that_causes_it(tmp_path):
    def trainable(config):
        tune.report({"loss": 2.0})
        tune.report({"loss": math.inf if config["lr"] > 4 else config["lr"] + config["x"]})

    space = {"lr": tune.grid_search(range(1, 9)), "x": tune.uniform(0, 1)}
    finding = the(sweep(tmp_path, trainable, space, **LOWEST_LOSS).why(), "search-not-learning")
    assert finding.severity == "warning"
    says(finding, "infinite in 4 of 8 trials", "had 2 at iteration 1", "Keep lr >= 5 out")


def test_a_misspelt_metric_comes_with_the_spelling_that_works(tmp_path):
    def trainable(config):
        return {"val_los": config["x"]}

    space = {"x": tune.uniform(0, 1)}
    with pytest.raises(ValueError, match="val_loss"):
        sweep(tmp_path, trainable, space, metric="val_loss", mode="min", **QUIET)
    finding = the(findings_in(tmp_path), "search-not-learning")
    metric = pasted(finding, TuneConfig=dict)["metric"]
    assert not problems(sweep(tmp_path / "fixed", trainable, space, metric=metric, mode="min", **QUIET).why())


@pytest.mark.parametrize(("report", "clue"), [(None, "without a report"), ({"loss": "0.3"}, "not a number")])
def test_trials_that_give_no_number_are_an_error(tmp_path, report, clue):
    finding = the(sweep(tmp_path, lambda config: report, **LOWEST_LOSS).why(), "search-not-learning")
    assert finding.severity == "error"
    says(finding, clue)


def test_a_reversed_mode_is_noticed_only_where_name_and_curves_agree(tmp_path):
    def trainable(config):
        for step in range(1, 4):
            tune.report({"val_loss": config["x"] / step, "neg_loss": -config["x"] / step})

    def why(name, metric, mode):
        space = {"x": tune.uniform(1, 2)}
        return sweep(
            tmp_path / name, trainable, space, num_samples=3, metric=metric, mode=mode, **QUIET
        ).why()

    finding = the(why("wrong", "val_loss", "max"), "search-not-learning")
    assert not problems(why("fixed", **pasted(finding, TuneConfig=dict)))
    assert not problems(why("negated", "neg_loss", "max"))


def optuna(startup):
    from optuna.samplers import TPESampler

    from trialhead.tune.search.optuna import OptunaSearch

    return OptunaSearch(sampler=TPESampler(n_startup_trials=startup, seed=0))


def test_a_searcher_that_never_leaves_its_warm_up_asks_for_more_trials(tmp_path):
    settings = {"max_concurrent_trials": 1, **LOWEST_LOSS}
    space = {"x": tune.uniform(0, 1)}
    finding = the(
        sweep(tmp_path, bowl, space, search_alg=optuna(5), num_samples=4, **settings).why(),
        "search-not-learning",
    )
    assert finding.severity == "warning"
    says(finding, "OptunaSearch never left its warm-up", "after 5 results, and had 3")
    more = pasted(finding, TuneConfig=dict)
    assert not problems(
        sweep(tmp_path / "fixed", bowl, space, search_alg=optuna(5), **more, **settings).why()
    )


def test_too_many_trials_at_once_blind_a_searcher_until_the_limit_is_applied(tmp_path):
    def trainable(config):
        (tmp_path / f"started-{tune.get_context().get_trial_id()}").touch()
        while len(list(tmp_path.glob("started-*"))) < 8:
            time.sleep(0.02)
        return bowl(config)

    trialhead.init(num_cpus=8)
    space, settings = {"x": tune.uniform(0, 1)}, {"num_samples": 8, **LOWEST_LOSS}
    finding = the(
        sweep(tmp_path, trainable, space, search_alg=optuna(3), **settings).why(), "search-not-learning"
    )
    says(finding, "Too many trials ran at once", "8 of 8 configs", "Up to 8 trials")
    limit = pasted(finding, TuneConfig=dict)
    assert not problems(
        sweep(tmp_path / "fixed", trainable, space, search_alg=optuna(3), **limit, **settings).why()
    )


def test_a_searcher_that_gains_nothing_on_noise_is_remarked_on(tmp_path):
    def why(folder, loss):
        def trainable(config):
            return {"loss": loss(config["x"], int(tune.get_context().get_trial_name()))}

        numbers = iter(range(100))
        settings = {"num_samples": 32, "max_concurrent_trials": 1, **LOWEST_LOSS}
        settings["trial_name_creator"] = lambda trial: str(next(numbers))
        results = sweep(folder, trainable, {"x": tune.uniform(0, 1)}, search_alg=optuna(10), **settings)
        return [finding for finding in results.why() if finding.code == "search-not-learning"]

    [finding] = why(tmp_path, lambda x, number: number * 0.618 % 1)
    says(finding, "no better than its random ones", "22 guided trials")
    assert not why(tmp_path / "learns", lambda x, number: (x - 0.4) ** 2)


def test_a_searcher_that_finishes_early_is_named(tmp_path):
    class Three(tune.search.Searcher):
        given = 0

        def suggest(self, trial_id):
            self.given += 1
            return {"x": self.given} if self.given <= 3 else self.FINISHED

        def on_trial_complete(self, trial_id, result=None, error=False):
            pass

    results = sweep(tmp_path, bowl, search_alg=Three(), num_samples=10, **LOWEST_LOSS)
    assert [result.error for result in results] == [None] * 3
    findings = results.why()
    says(the(findings, "search-ended"), "3 of 10 trials ran", "Three finished")
    assert not problems(findings)


BEYOND = {
    "log, upper": (tune.loguniform(1e-5, 1e-3), lambda x: (math.log10(x) + 2.3) ** 2, "upper"),
    "log, lower": (tune.loguniform(1e-2, 1.0), lambda x: (math.log10(x) + 2.7) ** 2, "lower"),
    "linear": (tune.uniform(0, 1), lambda x: abs(x - 1.8), "upper"),
    "integer": (tune.randint(2, 20), lambda x: (x - 33) ** 2, "upper"),
}


@pytest.mark.parametrize("form", BEYOND)
def test_an_optimum_beyond_a_bound_is_found_in_the_widened_range(tmp_path, form):
    domain, loss, side = BEYOND[form]

    def trainable(config):
        return {"loss": loss(config["x"]) * (1 + 0.2 * (config["y"] - 0.5) ** 2)}

    space = {"x": domain, "y": tune.uniform(0, 1)}
    before = sweep(tmp_path, trainable, space, num_samples=20, **LOWEST_LOSS)
    [finding] = problems(before.why())
    assert (finding.code, finding.facts["key"], finding.facts["side"]) == ("optimum-at-boundary", "x", side)
    space["x"] = eval(finding.facts["range"])
    after = sweep(tmp_path / "fixed", trainable, space, num_samples=20, **LOWEST_LOSS)
    assert not problems(after.why())
    assert after.get_best_result().metrics["loss"] < before.get_best_result().metrics["loss"] / 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: (x - 0.85) ** 2,
        lambda x: -math.exp(-(((x - 0.8) / 0.1) ** 2)),
        lambda x: max(0.5 - x, 0) + random.random() / 50,
        lambda x: 1.1 - 1 / (1 + math.exp(-(x - 0.45) * 20)),
    ],
    ids=["near the bound", "narrow peak", "plateau", "saturation"],
)
def test_an_optimum_inside_the_range_raises_no_alarm(tmp_path, loss):
    results = sweep(
        tmp_path, lambda c: {"loss": loss(c["x"])}, {"x": tune.uniform(0, 1)}, num_samples=20, **LOWEST_LOSS
    )
    assert "optimum-at-boundary" not in codes(results.why())


def test_a_bound_of_zero_is_only_remarked_on(tmp_path):
    results = sweep(
        tmp_path, lambda c: {"loss": c["x"]}, {"x": tune.uniform(0, 1)}, num_samples=30, **LOWEST_LOSS
    )
    assert the(results.why(), "optimum-at-boundary").severity == "info"
