"""Ray's names for devices. Imports no torch, which the driver of a Ray job does without."""

RAY_RESOURCES = {"cuda": "GPU", "rocm": "GPU", "xpu": "GPU", "hpu": "HPU", "npu": "NPU", "mlu": "MLU"}
"""What Ray calls each kind of device that it counts."""

RAY_TRAIN_SETTINGS = {"TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1"}
"""A worker sees the cards of its host's other workers, which NCCL needs for direct transfers."""
