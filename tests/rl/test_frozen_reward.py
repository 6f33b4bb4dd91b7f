"""A reward function's module is frozen, and is in the code's version, like a trainable's."""

import sys

from tests.rl import tiny

REWARD = """
from pathlib import Path

def reward(*arguments, **keywords):
    Path(__file__).with_name("its_prize.py").write_text("PRIZE = 2.0")
    import its_prize

    return its_prize.PRIZE
"""


def test_an_edit_during_training_does_not_change_the_reward(fit, tmp_path, monkeypatch, request):
    (tmp_path / "its_reward.py").write_text(REWARD)
    (tmp_path / "its_prize.py").write_text("PRIZE = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("its_reward"))
    import its_reward

    result = fit(reward=its_reward.reward, algorithm=tiny.algorithm(steps=1))
    assert result.metrics["reward"] == 1.0
    assert {"its_reward.py", "its_prize.py"} <= result.provenance.files.keys()
