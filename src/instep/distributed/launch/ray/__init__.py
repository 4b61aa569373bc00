"""Launching on a Ray cluster, through Ray Train."""
