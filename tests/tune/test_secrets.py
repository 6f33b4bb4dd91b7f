"""Trials get a config's secrets. Nothing stores or shows them, and a restore is handed them again."""

import dataclasses
import functools
import json
import os
import pickle
import sys
from argparse import Namespace
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.sweeps import note_down, noted, report_saved, sweep
from trialhead import train, tune
from trialhead._cli.app import run as command
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import PANELS
from trialhead._model.secrets import Secrets, hide_secrets
from trialhead._storage import open_storage
from trialhead.tune import TuneError
from trialhead.tune.logger import CSVLoggerCallback, JsonLoggerCallback, LoggerCallback, TBXLoggerCallback

KEY = "sk-Zq81NOTSHOWN77x"


@dataclasses.dataclass
class Client:
    host: str
    api_key: str


def leaks_in(folder):
    return [
        str(path)
        for path in folder.rglob("*")
        if "NOTSHOWN" in path.name or (path.is_file() and b"NOTSHOWN" in path.read_bytes())
    ]


@pytest.mark.parametrize(
    "key",
    [
        "api_key",
        "OPENAI_KEY",
        "password",
        "apiKey",
        "hf-token",
        "db.passwd",
        "AWS_SECRET_ACCESS_KEY",
        "token",
        *("PGPASSWORD", "db_pass", "github_pat", "hf_tokens", "Cookie"),
    ],
)
def test_these_keys_are_secret_at_any_depth(key):
    assert "NOTSHOWN" not in repr(hide_secrets({"a": [{"b": ({key: KEY},)}]}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("max_tokens", 512), ("pad_token", "</s>"), ("sort_key", "Xy7_9z"), ("TOKENIZER_PATH", "/a/b1c2")),
        *(("monkey", "aB3xK9pQ"), ("key", "val/mAP_50"), ("model_key", "ResNet50"), ("api_key", None)),
        *(("use_auth_token", True), ("api_key_file", "key.txt"), ("token_dropout", 0.1)),
        *(("token", "cls"), ("auth", "none"), ("credentials", "default"), ("s3_key", "data/train_2024.csv")),
        *(("lang_token", "__en__"), ("response_token", "### Response:"), ("model_token", "gpt-4o")),
        *(("first_pass", "greedy"), ("columns", ["token", "part_of_speech"]), ("tokens", "bytes")),
        *(("name", "sk-learn-random-forest-with-many-trees"), ("url", "https://my-long-organisation@host/a")),
        ("prompt", "Keep it secret: internationalisation. Bearer of-all-the-bad-news"),
    ],
)
def test_these_values_are_not_secret(key, value):
    assert hide_secrets({key: value}) == {key: value}


class Incomplete(dict):
    """Raises for a missing value, as Hydra's configs do."""

    def __getitem__(self, key):
        return super().__getitem__(key) or 1 / 0

    def items(self):
        return [(key, self[key]) for key in self]


@pytest.mark.parametrize(
    "value",
    [
        f"python serve.py --api-key {KEY} --port 1",
        f"wandb:\n  api_key: {KEY}\n",
        f"Bearer {KEY}",
        f"https://{KEY}@github.com/a/b.git",
        f"https://a.blob.core.windows.net/c?sv=2020&sig={KEY}",
        f"https://hooks.slack.com/services/T0/B0/{KEY}",
        "host=db password=NOTSHOWN1",
        f"-----BEGIN RSA PRIVATE KEY-----\nNOTSHOWN{'aB3' * 9}\n-----END RSA PRIVATE KEY-----",
        [("api_key", KEY)],
        {"name": "HF", "value": f"hf_NOTSHOWN{'aB' * 13}"},
        functools.partial(print, api_key=KEY),
        Incomplete(missing=None, api_key=KEY),
    ],
    ids=range(12),
)
def test_these_values_are_secret_under_any_key(value):
    assert "NOTSHOWN" not in repr(hide_secrets({"setting": value}))


def test_an_object_with_a_secret_keeps_its_other_fields():
    assert repr(hide_secrets(Namespace(lr=0.5, api_key=KEY))) == "Namespace(lr=0.5, api_key='<hidden>')"
    assert repr(hide_secrets(Namespace(lr=0.5, api_key="aB3"))) == "Namespace(<hidden>)"


@pytest.mark.parametrize("shown", [repr, json.dumps, quote, lambda text: text.split()[-1]])
def test_a_secret_is_hidden_when_it_is_escaped_or_split(shown):
    secrets, secret = Secrets(), f"p@ss/'\"é\n{KEY}"
    secrets.hide({"password": secret})
    assert secrets.redact(shown(secret)).strip("'\"") == "<hidden>"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([KEY, KEY[:5], "sk", "s", "\n", "x"]), max_size=8), st.integers(1, 9))
def test_output_is_redacted_alike_however_it_is_cut(pieces, size):
    secrets, text = Secrets(), "".join(pieces).encode()
    secrets.hide({"api_key": KEY})
    shown = held = b""
    for at in range(0, len(text), size):
        safe, held = secrets.split_off_partial(held + text[at : at + size])
        shown += safe
    assert shown + held == text.replace(KEY.encode(), b"<hidden>")


class Json(JsonLoggerCallback):
    pass


class Csv(CSVLoggerCallback):
    pass


class Board(TBXLoggerCallback):
    pass


@pytest.mark.parametrize("callbacks", [None, [Json(), Csv(), Board()]])
def test_trials_get_secrets_that_nothing_stores_or_shows(tmp_path, capfd, callbacks):
    def trainable(config, extra):
        note_down(
            tmp_path / "got", [config["llm"]["api_key"], config["url"], config["client"].api_key, extra]
        )
        print(config, extra, file=sys.stderr)
        os.write(1, config["hf_token"][:7].encode())
        tune.report({"loss": config["x"], **config["llm"]})
        os.write(1, config["hf_token"][7:].encode())
        if config["x"] == 2:
            raise PermissionError(f"refused {config['llm']['api_key']}")

    space = {
        "url": f"https://example.org/{KEY}",
        "x": tune.grid_search([1, 2]),
        "llm": {"api_key": KEY},
        "hf_token": tune.choice(["hf_NOTSHOWN1", "hf_NOTSHOWN2"]),
        "db": "postgres://me:NOTSHOWNpw@host/db",
        "client": Client("host", "client-NOTSHOWN"),
    }
    given = tune.with_parameters(
        lambda config, password: trainable(config, password), password="NOTSHOWN-one"
    )
    folder = tmp_path / "runs"
    results = sweep(folder, given, space, metric="loss", mode="min", callbacks=callbacks, log_to_file=True)

    assert noted(tmp_path / "got") == [[KEY, space["url"], "client-NOTSHOWN", "NOTSHOWN-one"]] * 2
    best = results.get_best_result()
    assert best.config["llm"]["api_key"] == KEY and isinstance(results.errors[0], PermissionError)
    print(best, best.config["llm"], results, results.errors[0], results.why())
    print(results.get_dataframe().to_csv(), best.metrics_dataframe.to_csv())
    (folder / "pickled").write_bytes(pickle.dumps((best, results)))
    for arguments in (["status", "--json"], ["why"], ["logs"], ["report", "-o", str(folder / "page.html")]):
        command([arguments[0], str(folder / "run"), *arguments[1:]])
    assert "NOTSHOWN" not in "".join(capfd.readouterr())
    assert not leaks_in(folder)


@pytest.mark.parametrize("searcher", [None, "auto"])
def test_a_restore_needs_the_secrets_again_and_takes_new_ones(tmp_path, searcher):
    def trainable(config):
        if not (tmp_path / "fixed").exists():
            raise RuntimeError("not yet")
        note_down(tmp_path / "got", [config["api_key"], config["header"]])
        return {"loss": config["x"]}

    def space(key):
        header = tune.sample_from(lambda config: f"Bearer {config['api_key']}")
        return {"x": tune.uniform(0, 1), "api_key": key, "header": header}

    runs = tmp_path / "runs"
    sweep(runs, trainable, space(KEY), metric="loss", mode="min", num_samples=2, search_alg=searcher)
    (tmp_path / "fixed").touch()
    with pytest.raises(TuneError, match=r"secret at param_space/api_key.*param_space=\.\.\."):
        tune.Tuner.restore(runs / "run", trainable, resume_errored=True).fit()

    new = "sk-rotated-NOTSHOWN"
    restored = tune.Tuner.restore(runs / "run", trainable, True, True, param_space=space(new), num_samples=3)
    assert not [it for it in restored.fit().why() if it.code.startswith("space")]
    assert noted(tmp_path / "got") == [[new, f"Bearer {new}"]] * 3
    assert not leaks_in(runs)


class Remembering(tune.search.Searcher):
    def __init__(self):
        super().__init__()
        self.seen = []

    def suggest(self, trial_id):
        return {"x": len(self.seen)}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.seen.append(result)

    def get_state(self):
        return self.seen

    def set_state(self, state):
        self.seen = state


def test_a_searcher_that_remembers_configs_is_saved_without_their_secrets(tmp_path):
    space, options = {"api_key": KEY}, {"metric": "loss", "mode": "min", "max_concurrent_trials": 1}
    sweep(tmp_path, lambda config: {"loss": 0}, space, search_alg=Remembering(), num_samples=3, **options)
    restored = tune.Tuner.restore(tmp_path / "run", lambda _: {"loss": 0}, param_space=space, num_samples=4)
    assert [result.config["x"] for result in restored.fit()] == [0, 1, 2, 3]
    assert not leaks_in(tmp_path)


def test_train_keeps_them_out_too(tmp_path, capfd):
    def loop(config):
        print(config, os.environ["HF_TOKEN"])
        report_saved({"loss": 1}, train.report)
        train.report({"quoted": config["client"].api_key})
        return config["password"]

    config = {"client": Client("host", KEY), "password": "NOTSHOWN-pw", "max_tokens": 7}
    environment = {"env_vars": {"HF_TOKEN": "hf_NOTSHOWN"}}
    run_config = train.RunConfig("run", tmp_path, worker_runtime_env=environment)
    result = train.DataParallelTrainer(loop, train_loop_config=config, run_config=run_config).fit()

    assert (
        result.return_value == "NOTSHOWN-pw" and train.Result.from_path(result.path).config["max_tokens"] == 7
    )
    assert "NOTSHOWN" not in "".join(capfd.readouterr()) and not leaks_in(tmp_path)


def test_a_logger_and_a_reporter_get_no_secret_but_another_callback_does(tmp_path):
    shown, used = [], []

    class Tracker(LoggerCallback):
        def log_trial_result(self, iteration, trial, result):
            shown.append(json.dumps([trial.config, result, trial.last_result, trial.evaluated_params]))

    class Reporter(tune.ProgressReporter):
        def should_report(self, trials, done=False):
            return done

        def report(self, trials, done, *info):
            shown.append(json.dumps(trials[0].config))

    class Notifier(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            used.append(trial.config["api_key"])

    space, callbacks = {"x": 1, "api_key": tune.choice([KEY])}, [Tracker(), Notifier()]
    sweep(
        tmp_path, lambda it: {"said": it["api_key"]}, space, callbacks=callbacks, progress_reporter=Reporter()
    )
    assert used == [KEY] and "NOTSHOWN" not in "".join(shown)
    assert json.loads(shown[0])[0] == json.loads(shown[-1]) == {"x": 1, "api_key": "<hidden>"}


def test_settings_passed_with_parameters_are_hidden_in_output_but_data_is_not(tmp_path, capfd):
    given = {"args": Namespace(llm={"api_key": KEY}), "data": {"token": "hippopotamus"}}
    sweep(tmp_path, tune.with_parameters(lambda config, args, data: print(args, data), **given))
    output = "".join(capfd.readouterr())
    assert "hippopotamus" in output and "NOTSHOWN" not in output and not leaks_in(tmp_path)


@pytest.mark.parametrize("holder", [Client, lambda host, key: f"postgres://me:{key}@{host}"])
def test_a_restore_that_changes_more_than_a_secret_relabels_no_result(tmp_path, holder):
    def trainable(config):
        assert config["x"] == 1 or (tmp_path / "fixed").exists()
        return {"saw_old": "old-host" in str(config["db"])}

    def space(host, key):
        return {"x": tune.grid_search([1, 2]), "db": holder(host, key)}

    sweep(tmp_path, trainable, space("old-host", KEY))
    (tmp_path / "fixed").touch()
    path, changed = tmp_path / "run", space("new-host", "sk-rotated-NOTSHOWN")
    results = tune.Tuner.restore(path, trainable, resume_errored=True, param_space=changed).fit()
    for grid in (results, tune.ResultGrid(tune.ExperimentAnalysis(path))):
        labels = [(it.metrics["saw_old"], "old-host" in str(it.config["db"])) for it in grid]
        assert labels == [(True, True), (False, False)]


def test_a_secret_that_format_1_stored_for_another_sweep_is_not_used():
    secrets = Secrets()
    first, second = (
        secrets.hide({"api_key": key, "password": KEY}, "param_space") for key in (KEY, KEY[::-1])
    )
    assert not secrets.has_value_of(second["api_key"]) and secrets.has_value_of(second["password"])
    secrets.give("param_space/api_key", KEY, first["api_key"])
    assert secrets.has_value_of(second["api_key"])


def test_a_folder_that_is_named_after_a_secret_is_not_shown(tmp_path):
    """As format 1 named a trial's folder after each searched value."""
    sweep(tmp_path, lambda config: report_saved({"loss": 1}), trial_dirname_creator=lambda trial: KEY)
    run = FollowedRun(open_storage(str(tmp_path / "run")))
    query = {"trial": next(iter(run.state.jobs))}
    assert KEY in str(PANELS["trial"](run, query))
    run.view.objects.secrets.hide({"api_key": KEY})
    assert KEY not in str([PANELS[name](run, query) for name in ("trial", "checkpoints", "findings")])


def test_a_stand_in_is_refused_as_a_config(tmp_path):
    path = sweep(tmp_path, lambda config: {"loss": 0}, {"api_key": KEY})[0].path
    with pytest.raises(ValueError, match="param_space needs a real value"):
        sweep(tmp_path, print, tune.Result.from_path(path).config, name="next")
