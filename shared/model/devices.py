"""Devices: choosing one and its precision, and measuring and freeing its memory."""

import ctypes
import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

from shared.errors import InputError
from shared.logs import logger
from shared.model.tuning import enable_tuning, is_tuned

_LEAST_OVERLAPPED, _LARGEST_PINNED = 2**20, 2**29  # bytes; torch never gives pinned memory back
_FAST_BINS, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = 1, -1, -3, -4


@dataclass(frozen=True)
class Compute:
    """A device, and the precision to compute in."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def exact(self) -> "Compute":
        """The same device in fp32, for figures that go into a report."""
        return replace(self, dtype=torch.float32)

    def __str__(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        if self.device.type == "cuda":
            return (
                f"{torch.cuda.get_device_name(self.device)}, {precision}{'' if is_tuned(self.device) else ', untuned'}"
            )
        return f"CPU with {torch.get_num_threads()} threads, {precision}"


def choose_compute(device: str, dtype: str, tuned: bool = True) -> Compute:
    """Resolve --device and --dtype, and apply --compile. ROCm builds of torch call their GPUs `cuda` too."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and Path("/dev/kfd" if torch.version.hip else "/dev/nvidiactl").exists():
            logger.warning(f"There is a GPU that torch {torch.__version__} cannot use, so this runs on the CPU.")
    chosen = torch.device(re.sub("^rocm", "cuda", device))
    if chosen.type == "cuda":
        if (chosen.index or 0) >= torch.cuda.device_count():
            raise InputError(
                f"--device {device}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
                "Check the driver and the container's GPU access, or use --device cpu."
            )
        torch.cuda.set_device(chosen.index or 0)
        # cuBLAS repeats its results only with a fixed workspace, and resuming relies on that.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # cuDNN plans its attention anew for each shape, and every batch and every decoded token has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    enable_tuning("cuda" if tuned and chosen.type == "cuda" else None)
    use_bf16 = _has_bf16(chosen) if dtype == "auto" else dtype == "bf16"
    return Compute(chosen, torch.bfloat16 if use_bf16 else torch.float32)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the device. The host does not wait for a GPU, which copies a large one beside its computing."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.nbytes > _LARGEST_PINNED:
        return tensor.to(device)
    if tensor.nbytes < _LEAST_OVERLAPPED:
        return tensor.pin_memory().to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


@contextmanager
def tf32(device: torch.device) -> Iterator[None]:
    """Let a tuned GPU round the factors of fp32 products to 11 bits, for its tensor cores. The sums stay in fp32."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    matmul.allow_tf32 = before or is_tuned(device)
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _call(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL(None), function)(*arguments)


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The bytes of host memory that are free, within the container's limit if there is one."""
    room = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no limit reads "max"
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())["anon"]
        room = min(room, int((cgroup / "memory.max").read_text()) - int(used))
    return room


def free_memory() -> None:
    """Give back the host and GPU memory that is no longer in use. For use between stages."""
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def limit_kernel_caches() -> None:
    """oneDNN would keep a kernel for every shape that it meets. It reads these limits at its first product."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Make glibc reuse freed memory within the block. Faults on fresh pages can take a third of a CPU's step."""
    if device.type != "cpu":  # beside a GPU it would only keep every checkpoint's copy in the pod's memory
        yield
        return
    # Small lasting blocks between the tensors would keep the freed space from being used again. They come from
    # glibc's fast bins, and from oneDNN.
    _call("mallopt", _FAST_BINS, 0)
    limit_kernel_caches()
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
