"""Checked collectives: all-reduce, all-gather, broadcast, send and receive, and the `instep` backend."""

BACKEND = "instep"
"""Its name in torch.distributed."""
