"""The training step: partition a global batch, accumulate micro-batches, agree, reduce, update."""
