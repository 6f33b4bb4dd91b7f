"""The files that other tools read: views of the journal, written in batches off the loop."""

from trialhead._exporters.file_views import FORMATS, FileViews

__all__ = ["FORMATS", "FileViews"]
