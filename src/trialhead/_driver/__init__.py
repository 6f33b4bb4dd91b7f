"""All of a live run's I/O. The only clock, and the only writer of the journal."""
