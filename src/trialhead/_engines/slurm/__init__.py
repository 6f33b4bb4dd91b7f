"""What the Slurm allocator and transport share: Slurm's commands, its words, and the job that we are in."""
