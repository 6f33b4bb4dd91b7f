import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.support.gangs import fit
from trialhead import train


def test_the_result_has_the_whole_config_and_the_run_stores_neither_data_nor_secrets(tmp_path):
    settings = {"optimizer": {"lr": np.float32(0.5), "betas": (0.9, 0.99)}, "layers": [8, 4]}
    config = {**settings, "rows": np.arange(10**5), "hub": {"hf_token": "sesame"}}
    run_config = train.RunConfig("run", tmp_path)

    result = train.DataParallelTrainer(lambda c: 1, train_loop_config=config, run_config=run_config).fit()

    assert result.config == config and "sesame" not in repr(result)
    stored = train.Result.from_path(result.path).config
    assert repr(stored.pop("rows")).startswith("<ndarray of (100000,)")
    assert repr(stored.pop("hub")) == "{'hf_token': <hidden>}"
    assert stored == settings
    files = [path.read_bytes() for path in Path(result.path).rglob("*") if path.is_file()]
    assert sum(map(len, files)) < 10**5 and not any(b"sesame" in content for content in files)


def test_a_resumed_run_does_not_give_the_earlier_return_value(tmp_path):
    assert fit(tmp_path, lambda: 5).return_value == 5 and fit(tmp_path, lambda: None).return_value is None


def test_errors_survive_pickling(tmp_path):
    with pytest.raises(train.WorkerGroupError) as raised:
        fit(tmp_path, lambda: 1 / 0, workers=1)
    preempted = train.PreemptionError(train.PreemptionInfo(None, {"node": [1]}), drain_timed_out=True)

    errors = [raised.value, preempted, train.ControllerError(KeyError("a"))]
    copies = pickle.loads(pickle.dumps(errors))

    assert list(map(str, copies)) == list(map(str, errors))
    assert isinstance(copies[0].worker_failures[0], ZeroDivisionError) and copies[1].drain_timed_out
