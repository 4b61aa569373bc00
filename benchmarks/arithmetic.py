"""The FLOPs that a result needs, and this machine's peak rate of matmuls."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from instep.devices.contract import DTYPES
from instep.devices.cpu.accelerator import Cpu


def necessary_operations(config: Any, rows: Iterable[tuple[Sequence[int], Sequence[int]]], *, outputs: int) -> int:
    """The FLOPs of a forward pass of a Llama-like model. Backward needs twice as many.

    Each row is its tokens and the positions that are read. A prefix that rows share counts once, what follows the
    last of those does not count, and the last layer needs only keys and values where nothing is read.
    """
    tokens: dict[tuple[int, int], int] = {}
    seen: dict[int, int] = {}
    read: set[int] = set()
    for ids, positions in rows:
        path = [-1]
        for token in ids[: max(positions) + 1]:
            path.append(tokens.setdefault((path[-1], int(token)), len(tokens)))
            seen[path[-1]] = len(path) - 1
        read.update(path[position + 1] for position in positions)

    hidden_size = config.hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys_and_values = 2 * hidden_size * config.num_key_value_heads * config.head_dim
    rest_of_layer = {
        token: hidden_size * (2 * queries + 3 * config.intermediate_size) + 2 * queries * n for token, n in seen.items()
    }
    layers = config.num_hidden_layers
    multiply_adds = layers * keys_and_values * len(seen) + (layers - 1) * sum(rest_of_layer.values())
    return 2 * (multiply_adds + sum(rest_of_layer[token] + hidden_size * outputs for token in read))


def matmul_rate(seconds: float = 1.0) -> float:
    """FLOP/s on a 512 x 576 by 576 x 1,536 matmul in the default precision, with all threads.

    It is the faster of torch's kernel and instep's, each in the best of ten spells, with everything in the cache.
    """
    cpu = Cpu()
    x, weight = (torch.randn(rows, 576).to(DTYPES[cpu.fastest_precision()]) for rows in (512, 1536))
    rates = []
    for matmul in (torch.mm, cpu.layer_kernels().matmul) * 10:
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < seconds / 20:
            matmul(x, weight.T)
            count += 1
        rates.append(count * 2 * 512 * weight.numel() / (time.perf_counter() - began))
    return max(rates)
