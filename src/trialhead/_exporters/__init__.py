"""The files that other tools read: views of the journal, written in batches off the loop."""

from trialhead._exporters.exporter import FORMATS, Exporter

__all__ = ["FORMATS", "Exporter"]
