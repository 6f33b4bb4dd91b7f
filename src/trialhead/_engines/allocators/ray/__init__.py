"""Slots on a Ray cluster, held as placement groups."""
