"""The compile check can fail: it sees a kernel overflow shared memory, and counts how often one is compiled."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def square(matrix, output, DEPTH: tl.constexpr):
    places = tl.arange(0, 32)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    tile = tl.load(matrix + places)
    tl.store(output + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :], tl.dot(tile, tl.trans(tile)))


def launch(depth):
    square[(1,)](torch.empty(32, depth, dtype=torch.float16), torch.empty(32, 32), depth, num_warps=8)


def test_each_specialisation_counts_once(compiled):
    for depth in (32, 32, 64):
        launch(depth)
    assert len(compiled) == 2


def test_too_much_shared_memory_is_seen(compiled):
    launch(32)
    with pytest.raises(AssertionError, match="bytes of shared memory"):
        launch(4096)
