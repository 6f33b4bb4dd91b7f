"""Which failures count as one, and which keys are blamed for them."""

import random
import re

import pytest

from tests.diagnose.reading import problems
from tests.support.scripted_run import ScriptedRun, failure_of
from trialhead._history.reader import open_run
from trialhead._model import events as ev
from trialhead._model.resources import Node
from trialhead._present.why import why


def findings_of(folder, configs, error_of):
    run = ScriptedRun(folder)
    for config in configs:
        if error := error_of(config):
            run.fail(run.start(run.submit(config)), failure_of(error))
        else:
            run.trial(config, {"loss": config["lr"]})
    run.close()
    return [it for it in problems(why(open_run(folder))) if it.code == "trial-error"]


def drawn(seed, count=200):
    rng = random.Random(seed)
    return [
        {"lr": 10 ** rng.uniform(-5, -1), "bs": rng.choice([32, 128, 512]), "noise": rng.random()}
        | {"model": rng.choice([{"act": "relu"}, {"act": "gelu"}])}
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "truth", ["bs == 512 and lr > 0.01", "lr > 0.01", "bs >= 128 and act == 'gelu' and lr < 0.001"]
)
def test_the_condition_that_is_blamed_holds_for_exactly_the_trials_that_failed(tmp_path, seed, truth):
    def holds(condition, config):
        return eval(condition, {}, config | config["model"])

    (finding,) = findings_of(tmp_path, drawn(seed), lambda it: holds(truth, it) and ValueError("diverged"))

    blamed = finding.facts["shared"]
    assert set(re.findall("lr|bs|act|noise", blamed)) == set(re.findall("lr|bs|act", truth))
    code = re.sub(r"(?<=\w)=", "==", blamed.replace("model/", ""))
    assert [holds(code, it) for it in drawn(seed)] == [holds(truth, it) for it in drawn(seed)]
    assert f"keep {blamed} out of" in finding.fix


@pytest.mark.parametrize("seed", range(4))
def test_several_choices_are_blamed_together_and_a_bound_that_adds_nothing_is_not(tmp_path, seed):
    rng = random.Random(seed)
    configs = [it | {"opt": rng.choice(["sgd", "lion", "adam", "rms"])} for it in drawn(seed, 120)]
    (finding,) = findings_of(
        tmp_path, configs, lambda it: it["opt"] in ("sgd", "lion") and it["lr"] < 1e-3 and ValueError()
    )
    assert re.fullmatch(r"lr <= \S+ and opt='lion'\|'sgd'", finding.facts["shared"])


def test_a_range_in_which_many_finished_is_not_advised_against(tmp_path):
    rng = random.Random(0)
    (finding,) = findings_of(
        tmp_path, drawn(0), lambda it: it["lr"] > 0.01 > rng.random() - 0.5 and OSError()
    )
    assert re.fullmatch(r"lr >= \S+", finding.facts["shared"]) and "out of param_space" not in finding.fix


@pytest.mark.parametrize("keys", [("swish", "mish"), (3, 5)])
def test_two_messages_from_one_line_are_counted_apart(tmp_path, keys):
    configs = [{"lr": 0.1 * number, "act": act} for number, act in enumerate([*keys, keys[0], 0, 0] * 4)]
    first, second = findings_of(tmp_path, configs, lambda it: it["act"] and KeyError(it["act"]))
    assert first.summary == f"8 of 20 trials failed: KeyError: {keys[0]!r}"
    assert second.summary == f"4 of 20 trials failed: KeyError: {keys[1]!r}"
    assert [it.facts["shared"] for it in (first, second)] == [f"act={key!r}" for key in keys]


def test_messages_that_differ_in_a_number_are_one_finding_which_says_so(tmp_path):
    (finding,) = findings_of(tmp_path, drawn(0, 9), lambda it: ValueError(f"loss is {it['lr']}"))
    assert finding.summary.endswith("(and 8 other messages)")
    assert any(text.startswith("The messages differ:\n1 trial: ValueError") for text in finding.evidence)


@pytest.mark.parametrize(("scarce", "free"), [("licence", "0 licence"), ("memory", "0 bytes of memory")])
def test_a_wait_names_only_who_holds_what_is_scarce(tmp_path, scarce, free):
    run = ScriptedRun(tmp_path)
    run.emit(ev.NodesChanged, (Node("n", "host", {"CPU": 8.0, scarce: 1.0}),))
    bundles = [{"CPU": 1.0}, {"CPU": 1.0, scarce: 1.0}, {"CPU": 1.0}]
    running = [run.start(run.submit(bundle=bundle)) for bundle in bundles]
    assert run.view.waiting_for(run.submit(bundle=bundles[1])).endswith(
        f"({free} free); held by {running[1].id}"
    )
    run.close()
