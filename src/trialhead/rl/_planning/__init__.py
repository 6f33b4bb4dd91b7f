"""Whether a run fits its devices, and with which settings."""
