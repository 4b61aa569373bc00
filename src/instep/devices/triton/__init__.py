"""Triton kernels, for NVIDIA's, AMD's and Intel's GPUs. Importing any module here needs Triton."""
