"""Following the advice about a searcher's warm-up cures the finding."""

import time

import pytest

import trialhead
from tests.diagnose.reading import pasted, problems, says, the
from tests.diagnose.test_search_findings import LOWEST_LOSS, bowl, optuna, sweep
from trialhead import tune
from trialhead.tune.search import Repeater
from trialhead.tune.search.auto import AutoSearch


@pytest.mark.parametrize(("repeat", "cpus"), [(2, 1), (1, 32)])
def test_it_counts_repeats_and_the_trials_that_would_run_at_once(tmp_path, repeat, cpus):
    def findings(name, **settings):
        searcher, space = Repeater(optuna(3), repeat), {"x": tune.uniform(0, 1)}
        return sweep(tmp_path / name, bowl, space, search_alg=searcher, **settings, **LOWEST_LOSS).why()

    trialhead.init(num_cpus=cpus)
    finding = the(findings("short", num_samples=3 * repeat), "search-not-learning")
    says(
        finding, "never left its warm-up", "3 results (6 trials, as Repeater" if repeat > 1 else "3 results,"
    )
    cure = pasted(finding, TuneConfig=dict)
    assert cure["num_samples"] % repeat == 0
    assert ("max_concurrent_trials" in cure) == (cpus > 1)
    assert not problems(findings("cured", **cure))


def test_configs_that_a_warm_start_guided_are_not_called_blind(tmp_path):
    def trainable(config):
        (tmp_path / f"started-{tune.get_context().get_trial_id()}").touch()
        while len(list(tmp_path.glob("started-*"))) < 6:
            time.sleep(0.02)
        return bowl(config)

    trialhead.init(num_cpus=6)
    searcher = AutoSearch(warm_start=[({"x": x / 8}, bowl({"x": x / 8})) for x in range(8)])
    space = {"x": tune.uniform(0, 1)}
    assert not problems(
        sweep(tmp_path, trainable, space, search_alg=searcher, num_samples=6, **LOWEST_LOSS).why()
    )
