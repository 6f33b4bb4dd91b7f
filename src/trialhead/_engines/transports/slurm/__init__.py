"""Reaches an agent through the standard streams of an `srun`, one for each node.

Slurm passes output on by the line, and a site's prolog may print too. So each line is a mark, a letter for
its kind, and base64.
"""
