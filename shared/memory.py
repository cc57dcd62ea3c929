"""Memory: how much there is, freeing it, and steering glibc's allocator. Other C libraries are left alone."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

_FAST_BINS, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = 1, -1, -3, -4


def _call(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL(None), function)(*arguments)


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Within a container's limit, if there is one."""
    room = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no limit reads "max"
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())["anon"]
        room = min(room, int((cgroup / "memory.max").read_text()) - int(used))
    return room


def free_memory() -> None:
    """Between stages, of which the next needs what the last one held."""
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """By default each large tensor gets fresh pages from the kernel, whose faults can take a third of a step."""
    # Small lasting blocks between the tensors would keep the freed space from being used again. They come from
    # glibc's fast bins, and from oneDNN, which caches a kernel for every shape that it meets.
    _call("mallopt", _FAST_BINS, 0)
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    _call("mallopt", _MMAP_MAX, 0)
    _call("mallopt", _TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _call("mallopt", _MMAP_MAX, 65536)
        _call("mallopt", _TRIM_THRESHOLD, 2**26)
        # Any mallopt ends glibc's own tuning of this threshold, so it is left where that tuning would end.
        _call("mallopt", _MMAP_THRESHOLD, 2**25)
        return_freed_memory()
