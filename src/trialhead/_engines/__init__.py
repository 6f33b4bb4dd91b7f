"""Engines start, watch and stop processes. The runtime sees one small protocol, in `protocol`."""
