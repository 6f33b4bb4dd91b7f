"""The less usual ways to interrupt a sweep, and to leave a debugger."""

import signal
import sys

import pytest

from tests.support.polling import wait_until
from tests.support.sweeps import noted, run_script, start_script, wait_until_gone
from trialhead._history import open_run

SLEEPING = """
    def objective(config):
        if "stubborn" in sys.argv:
            signal.signal(signal.SIGTERM, lambda *_: note_down(config["log"], "asked to stop"))
        tune.report({"score": 1})
        note_down(config["log"], os.getpid())
        time.sleep(600)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    log = os.path.abspath("log")
    analysis = tune.run(objective, name="run", storage_path=".", config={"log": log})
    print("returned", analysis.trials[0].last_result["score"])
"""


def started(folder, *arguments, env=None):
    driver = start_script(folder, SLEEPING, *arguments, env=env)
    wait_until(lambda: noted(folder / "log"))
    return driver


@pytest.mark.parametrize(
    ("signum", "env", "ending"),
    [
        (signal.SIGINT, {}, "returned 1"),
        (signal.SIGUSR1, {}, "returned 1"),
        (signal.SIGINT, {"TUNE_DISABLE_SIGINT_HANDLER": "1"}, "KeyboardInterrupt"),
    ],
)
def test_tune_run_returns_what_it_has_unless_the_handler_is_off(tmp_path, signum, env, ending):
    driver = started(tmp_path, env=env)
    driver.send_signal(signum)
    output, _ = driver.communicate(timeout=120)

    assert output.splitlines()[-1] == ending and "Tuner.restore(" in output
    assert open_run(tmp_path / "run").outcome == "interrupted"
    wait_until_gone(noted(tmp_path / "log"))


def test_a_second_ctrl_c_does_not_wait_for_a_trial_that_will_not_stop(tmp_path):
    driver = started(tmp_path, "stubborn", env={"TUNE_FUNCTION_THREAD_TIMEOUT_S": "600"})
    driver.send_signal(signal.SIGINT)
    wait_until(lambda: "asked to stop" in noted(tmp_path / "log"))
    driver.send_signal(signal.SIGINT)
    output, _ = driver.communicate(timeout=120)

    assert output.splitlines()[-1] == "KeyboardInterrupt"
    wait_until_gone(noted(tmp_path / "log")[:1])
    assert open_run(tmp_path / "run").outcome == "interrupted"


def test_a_breakpoint_without_a_terminal_lets_the_trial_go_on(tmp_path):
    output = run_script(tmp_path, "print(sweep('.', lambda config: breakpoint() or 7)[0].metrics['_metric'])")
    assert "no terminal" in output and output.splitlines()[-1] == "7"


def test_quitting_the_debugger_fails_only_that_trial(tmp_path):
    import pexpect

    (tmp_path / "script.py").write_text(
        "from trialhead import tune\n"
        "def objective(config):\n"
        "    if config['x']:\n"
        "        breakpoint()\n"
        "    return 1\n"
        "space, config = {'x': tune.grid_search([1, 0])}, tune.RunConfig('r', '.')\n"
        "results = tune.Tuner(objective, param_space=space, run_config=config).fit()\n"
        "print('counts', results.num_errors, results.num_terminated)\n"
    )
    terminal = pexpect.spawn(sys.executable, ["script.py"], cwd=tmp_path, encoding="utf-8", timeout=120)
    terminal.expect(r"\(Pdb\) ")
    terminal.sendline("quit")
    terminal.expect("counts 1 1")
    terminal.expect(pexpect.EOF)
