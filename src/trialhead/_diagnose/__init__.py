"""Explains a run. Each rule is a pure function: (run, facts, now) -> findings."""

from trialhead._diagnose.facts import Facts, LostCheckpoint, gather
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.registry import RULES, Rule, diagnose

__all__ = ["RULES", "Facts", "Finding", "LostCheckpoint", "Rule", "diagnose", "gather"]
