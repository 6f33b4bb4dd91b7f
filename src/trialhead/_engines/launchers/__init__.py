"""Launchers start, signal and watch workers. See `protocol.Launcher`."""
