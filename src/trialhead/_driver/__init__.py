"""Drives a run: one loop that admits jobs, records what happens, and carries out a policy's decisions."""
