"""A run as text and tables for people: progress, summaries, findings and timelines."""
