"""Checkpoints that load on any number of ranks, strategy and device."""
