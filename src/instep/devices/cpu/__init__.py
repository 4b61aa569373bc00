"""The CPU, with its compiled kernels."""
