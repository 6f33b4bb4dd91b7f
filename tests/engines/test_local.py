"""What only the local engine has to get right."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.engines.bench import Bench
from tests.support.polling import wait_until
from trialhead._engines.create import engine_for
from trialhead._engines.settings import EngineSettings


class RaisesAtFirstExit(Bench):
    def on_exit(self, worker, exit):
        super().on_exit(worker, exit)
        if len(self.exits) == 1:
            raise RuntimeError("the run is over")


@pytest.mark.parametrize("victim", ["workers", "template"])
def test_an_error_at_one_exit_does_not_lose_those_that_came_with_it(victim):
    with contextlib.closing(RaisesAtFirstExit(engine_for(EngineSettings()))) as bench:
        for worker in (1, 2):
            bench.start(worker, lambda link, argument: link.call(os.getpid()))
        pids = [bench.heard(worker)[1] for worker in (1, 2)]
        doomed = pids if victim == "workers" else [psutil.Process(pids[0]).ppid()]
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: victim == "template" or not any(map(psutil.pid_exists, pids)))

        with pytest.raises(RuntimeError, match="the run is over"):
            bench.until(lambda: bench.exits)

        assert bench.exit_of(1) and bench.exit_of(2)
