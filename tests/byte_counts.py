"""The bytes that this process reads from files and hashes, as Linux and the hash functions see them."""

import hashlib
import os
import re
import zlib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class MappedReads(TorchDispatchMode):
    """Counts the bytes of mapped files that this thread's operators read.

    The page tables can't tell: Linux maps up to 2 MB around a page that is touched.
    """

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.is_cpu)
            self.nbytes += sum(tensor.nbytes for tensor in tensors if _is_mapped(tensor))
        return function(*args, **(kwargs or {}))


def _is_mapped(tensor):
    """Of files in bf16. A checkpoint's tensors can't be resized either, once they have been read into."""
    return tensor.dtype == torch.bfloat16 and not tensor.untyped_storage().resizable()


@contextmanager
def counting_bytes():
    """Gives a function for the totals so far: `read` by system calls, and `hashed`."""
    hashed, crc32, file_digest = [], zlib.crc32, hashlib.file_digest

    def counted_crc32(data, *start):
        hashed.append(memoryview(data).nbytes)
        return crc32(data, *start)

    def counted_digest(file, kind):
        hashed.append(os.fstat(file.fileno()).st_size)
        return file_digest(file, kind)

    def totals():
        read = int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
        return Counter(read=read, hashed=sum(hashed))

    with mock.patch("zlib.crc32", counted_crc32), mock.patch("hashlib.file_digest", counted_digest):
        yield totals
