"""Portable operators that run on any device. A device may replace them with kernels of its own."""
