"""NVIDIA and AMD GPUs, and the devices that present themselves as CUDA."""
