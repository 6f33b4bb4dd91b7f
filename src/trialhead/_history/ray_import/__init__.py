"""Reads a folder that Ray Tune or Ray Train wrote, by turning its JSON and text files into our events.

Nothing is written, and nothing that a pickle names is imported or run.
"""

from trialhead._history.ray_import.view import holds_ray_run, is_ray_folder, open_ray_folder

__all__ = ["holds_ray_run", "is_ray_folder", "open_ray_folder"]
