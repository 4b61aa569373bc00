"""Language models: load, forward, sample, save."""
