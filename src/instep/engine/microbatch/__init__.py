"""Gradient accumulation: local batches, their micro-batches, and retries when memory runs out."""
