"""The user's code: packed for the workers, frozen for the length of a run, and given a version."""
