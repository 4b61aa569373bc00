"""Find the device and join the other ranks."""

import os
from datetime import timedelta

import torch.distributed as dist

from instep.devices.registry import find_accelerator
from instep.distributed.world import World
from instep.units import parse_bytes


def start(device: str = "auto", *, timeout: float = 1800.0, max_memory: int | str | None = None) -> World:
    accelerator = find_accelerator(device)
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    selected = accelerator.select(local_rank, local_size)
    if max_memory is not None:
        accelerator.cap_memory(parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory)
    owns = size > 1 and not dist.is_initialized()
    limit = timedelta(seconds=timeout)
    if owns:
        path = os.environ.get("INSTEP_STORE_FILE")
        store = dist.FileStore(path, size) if path else None
        backend = "gloo" if accelerator.backend == "instep" else accelerator.backend
        dist.init_process_group(backend, rank=rank, world_size=size, store=store, timeout=limit)
    host = dist.new_group(backend="gloo", timeout=limit) if dist.is_initialized() else None
    return World(accelerator, selected, local_rank, local_size, host, owns)
