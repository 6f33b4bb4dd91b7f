"""Slots on Slurm's nodes: in the job that we are in (`allocation`), or in jobs that we ask for (`queue`)."""
