"""One machine, with no server: a warm template process forks a worker for each attempt."""
