"""Runs episodes with a generator, on the learners or on rollout workers."""
