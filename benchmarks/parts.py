"""Where the steps of a run spend their time. torch's profiler does not see the compiled kernels."""

import time
from collections import Counter
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep.devices.cpu.native import Native
from instep.training.loop import Loop

PARTS = {"multiply": "matmuls", "attend": "attention"}


def watch_steps() -> Counter[str]:
    """Seconds by part, which grow as the steps run."""
    seconds: Counter[str] = Counter(dict.fromkeys((*PARTS.values(), "other kernels", "AdamW"), 0.0))
    run_kernel, take_step = Native.run, Loop._take_step
    stepping = False

    def timed_kernel(native: Native, name: str, *args: Any) -> None:
        began = time.perf_counter()
        run_kernel(native, name, *args)
        if stepping:
            seconds[PARTS.get(name.split("_")[0], "other kernels")] += time.perf_counter() - began

    def noted_step(*args: Any) -> Any:
        nonlocal stepping
        stepping = True
        return take_step(*args)

    def read_the_clock(sign: int) -> None:
        if stepping:
            seconds["AdamW"] += sign * time.perf_counter()

    Native.run, Loop._take_step = timed_kernel, noted_step
    register_optimizer_step_pre_hook(lambda *_: read_the_clock(-1))
    register_optimizer_step_post_hook(lambda *_: read_the_clock(+1))
    return seconds
