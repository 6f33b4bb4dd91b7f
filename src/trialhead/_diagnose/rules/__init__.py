"""One rule a file. A rule stays silent until it has enough data, and says how much it had."""
