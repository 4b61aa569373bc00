"""The memory model: what a job needs under each strategy, and how large a micro-batch may be."""
