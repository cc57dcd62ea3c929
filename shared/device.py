"""Choosing the device and the precision to compute in."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shared import console
from shared.errors import InputError

# What Python, torch and transformers hold before any model does; on a GPU, the context and its workspaces.
LIBRARY_BYTES = {"cpu": 0.42e9, "cuda": 1e9}


@dataclass(frozen=True)
class Compute:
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
            return f"{torch.cuda.get_device_name(self.device)}, {precision}"
        return f"CPU with {torch.get_num_threads()} threads, {precision}"


def choose_compute(device: str, dtype: str) -> Compute:
    """ROCm builds of torch call their GPUs `cuda` too, so one name serves both vendors."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and Path("/dev/kfd" if torch.version.hip else "/dev/nvidiactl").exists():
            console.warn(f"There is a GPU that torch {torch.__version__} cannot use, so this runs on the CPU.")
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
    use_bf16 = _has_bf16(chosen) if dtype == "auto" else dtype == "bf16"
    return Compute(chosen, torch.bfloat16 if use_bf16 else torch.float32)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
