"""Freed pages stay for the next layer, but only up to a bound."""

import platform

import pytest
import torch

from instep.devices import host_memory
from tests.ranks import Pool

MB = 1 << 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is glibc's")
def test_a_few_freed_pages_are_kept_and_many_are_returned():
    def kept(size):
        before = host_memory.resident_bytes()
        torch.ones(size, dtype=torch.uint8)
        host_memory.limit_freed_pages()
        return host_memory.resident_bytes() - before

    def look():
        host_memory.keep_freed_pages()
        host_memory.return_freed_pages()
        return kept(60 * MB), kept(200 * MB)

    with Pool(1, device=None) as pool:
        [(few, many)] = pool.run(look)
    assert few > 50 * MB and few + many < 20 * MB
