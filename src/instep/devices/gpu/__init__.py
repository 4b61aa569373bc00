"""What GPUs of any vendor share: the choice of a Triton kernel after its trial. These modules import without Triton."""
