"""Engines give a run its slots, and start, watch and stop the processes in them.

An engine is an allocator and a launcher (`protocol.py`). `create.py` puts each kind together:

    one machine       allocators.shared + launchers.fork
    a Ray cluster     allocators.ray       + launchers.agent, over transports.ray
    Slurm             allocators.slurm     + launchers.agent, over transports.slurm (`create_slurm.py`)
    inside a trial    nested: both are the outer run's
"""
