"""The parts of a live run that every gang uses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trialhead._driver.console import Console
from trialhead._driver.launches import Launches
from trialhead._driver.ledger import Ledger
from trialhead._driver.memory import MemoryGuard
from trialhead._driver.nesting import Nesting
from trialhead._driver.policy import Policy
from trialhead._driver.run import Run
from trialhead._driver.workers import Workers
from trialhead._engines.settings import EngineSettings

if TYPE_CHECKING:
    from trialhead._driver.gang import Gang


class Services:
    def __init__(
        self, run: Run, workers: Workers, policy: Policy, console: Console, settings: EngineSettings
    ) -> None:
        self.run, self.workers, self.policy = run, workers, policy
        self.console, self.settings = console, settings
        self.gangs: dict[str, Gang] = {}  # By job.
        self.ledger = Ledger(run)
        self.launches = Launches(run)
        self.memory = MemoryGuard(run, workers, self.gangs)
        self.nesting = Nesting(run, workers, self.gangs)
