"""Workers on this machine: a warm template process forks one for each attempt."""
