"""One answer to "why?": what happened, the numbers that show it, and what to change."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from trialhead._model.specs import Severity
from trialhead._model.values import Values


class Finding(Struct, frozen=True):
    """Its texts quote users' names, values and errors as they are, so escape them for a page or terminal."""

    code: str
    severity: Severity
    summary: str  # One line.
    evidence: tuple[str, ...] = ()  # Sentences. The later lines of one are verbatim, such as a traceback.
    fix: str = ""  # A sentence. Its later lines, if any, are code to paste.
    trials: tuple[str, ...] = ()  # The ids of the trials that it is about. None, if it is about the run.
    facts: Values = {}  # The numbers and proposed settings, for programs.
    topic: str = ""  # Tells findings with one code apart, and stays the same while their numbers move.
    announced: bool = False  # The runtime says this as it happens, so live progress must not repeat it.

    def as_data(self) -> dict[str, Any]:
        """What `trialhead why --json` prints."""
        return {
            "code": self.code,
            "severity": self.severity,
            "summary": self.summary,
            "evidence": list(self.evidence),
            "fix": self.fix,
            "trials": list(self.trials),
            "facts": self.facts,
        }
