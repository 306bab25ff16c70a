"""Tunes the C allocator while a model runs on the CPU."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# From glibc's malloc.h, each with its default.
M_TRIM_THRESHOLD, DEFAULT_TRIM_THRESHOLD = -1, 128 * 1024
M_MMAP_MAX, DEFAULT_MMAP_MAX = -4, 65536
M_MMAP_THRESHOLD, HIGHEST_MMAP_THRESHOLD = -3, 32 * 1024 * 1024  # by default it rises to this as blocks are freed
LARGE = 256 * 1024  # bytes, from which a block is given back as soon as it is freed
# oneDNN keeps a kernel for each shape that it meets, and no two packs have the same length. By default it keeps 1,024.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
TRIM_EVERY = 16  # steps


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Does for the CPU what torch's caching allocator does for a GPU.

    glibc gives each large tensor fresh pages and returns them when it is freed, so every activation is
    paid for again in page faults. Within the block, freed memory stays in the heap, on huge pages.
    """
    with ExitStack() as stack:
        for name in KERNEL_CACHES.keys() - os.environ.keys() if device.type == "cpu" else ():
            os.environ[name] = KERNEL_CACHES[name]
            stack.callback(os.environ.pop, name, None)
        if _is_managed(device):
            stack.enter_context(_keeping_the_heap())
        yield


@contextmanager
def _keeping_the_heap() -> Iterator[None]:
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, DEFAULT_MMAP_MAX)
        libc.mallopt(M_TRIM_THRESHOLD, DEFAULT_TRIM_THRESHOLD)
        libc.malloc_trim(0)


@contextmanager
def returning_memory(device: torch.device) -> Iterator[None]:
    """For a sharded model, whose gathered weights would leave more holes in a heap than sharding saves."""
    if not _is_managed(device):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGE)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_THRESHOLD, HIGHEST_MMAP_THRESHOLD)


def trim_if_due(device: torch.device, step: int) -> None:
    """Now and then gives back the holes that small, lasting allocations have made too short for a tensor."""
    if step % TRIM_EVERY == 0 and _is_managed(device):
        ctypes.CDLL(None).malloc_trim(0)


def _is_managed(device: torch.device) -> bool:
    return device.type == "cpu" and platform.libc_ver()[0] == "glibc"


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Grows the heap's address range and marks it. Nothing is touched, so no memory is taken yet."""
    size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
