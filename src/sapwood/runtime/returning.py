"""Makes the C allocator give memory back at once, while a sharded model runs on the CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
LARGE, GLIBC_MOST = 256 * 1024, 32 * 1024 * 1024


@contextmanager
def returning_memory(device: torch.device) -> Iterator[None]:
    """Gathered weights come and go among lasting allocations, and in a heap their holes would outgrow the model."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGE)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_THRESHOLD, GLIBC_MOST)  # where glibc's own threshold rises to
