"""One global batch: deal it, size micro-batches, accumulate, agree, reduce, update."""
