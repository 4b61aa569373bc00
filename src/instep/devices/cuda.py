"""NVIDIA's and AMD's GPUs, which torch both calls `cuda`."""

from instep.devices.contract import Accelerator


class Cuda(Accelerator):
    name = "cuda"
    device_type = "cuda"
    backend = "nccl"
    visibility_variables = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
