"""Checks a machine or a cluster before a run, with the engine and the workers that the run would use."""
