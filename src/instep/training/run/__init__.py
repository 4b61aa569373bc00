"""A run's folder: its record, metrics and trackers, and resuming or branching from it."""
