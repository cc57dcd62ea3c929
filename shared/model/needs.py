"""A dry run's estimate of memory, disk and time, and its checks against the pod's limits and the free disk."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from shared.config.settings import JobSettings
from shared.model.devices import Compute, available_memory
from shared.run.report import Check, Report, human_bytes

# What Python, torch and transformers hold before any model does; on a GPU, the context and its workspaces.
LIBRARY_BYTES = {"cpu": 0.42e9, "cuda": 1e9}
_GPU_HOST_BYTES = 8e9  # the GPU libraries, the compiler and pinned buffers
# Each is a slow and a fast case: of one CPU thread, and from an A100 at a fifth of its peak to an H100 at two fifths.
_FLOPS = {"cpu": (15e9, 100e9), "cuda": (60e12, 400e12)}
_BYTES_A_SECOND = {"cpu": (3e9, 15e9), "cuda": (0.4e12, 2e12)}
_START_SECONDS = {"cpu": (90, 10), "cuda": (600, 60)}  # loading, compiling and saving


@dataclass(frozen=True)
class Needs:
    """A run's peak bytes, and the work of each of its devices."""

    memory: float  # on each device
    host: float  # of host memory for each GPU, mapped files and libraries aside
    disk: float  # in the run folder
    flops: float
    decoding: float = 0  # the bytes of weights that decoding reads, one token after another

    def hours(self, device: str) -> list[float]:
        """The least and the most."""
        workers = torch.get_num_threads() if device == "cpu" else 1
        cases = zip(_FLOPS[device], _BYTES_A_SECOND[device], _START_SECONDS[device], strict=True)
        seconds = [start + (self.flops / flops + self.decoding / speed) / workers for flops, speed, start in cases]
        return [round(each / 3600, 3) for each in sorted(seconds)]


def active_parameters(model: Any) -> float:
    """The weights that one token passes through: of stacked experts, only those chosen for it."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
    return sum(each.numel() * (chosen / len(each) if chosen and each.ndim == 3 else 1) for each in model.parameters())


def _span(hours: list[float]) -> str:
    scale, unit = (60, "minutes") if hours[1] < 2 else (1, "hours")
    return " to ".join(f"{float(f'{scale * each:.2g}'):,g}" for each in hours) + f" {unit}"


def add_needs(report: Report, needs_on: Callable[[Compute], Needs], compute: Compute, download: float) -> None:
    """Add the needs on this device to the report, and on a CPU also those on a GPU. `download` is in bytes."""
    on_cpu = compute.device.type == "cpu"
    here, on_gpu = needs_on(compute), needs_on(Compute(torch.device("cuda"), torch.bfloat16) if on_cpu else compute)
    figures = {"memory_bytes": here.memory, "disk_bytes": here.disk + download, "download_bytes": download}
    figures |= {"host_bytes": _GPU_HOST_BYTES + on_gpu.host, "gpu_memory_bytes": on_gpu.memory}
    figures["gpu_disk_bytes"] = on_gpu.disk + download
    report.metrics |= {name: int(size) for name, size in figures.items()}
    report.metrics |= {"hours": here.hours(compute.device.type), "gpu_hours": on_gpu.hours("cuda")}
    size = {name.removesuffix("_bytes"): human_bytes(report.metrics[name]) for name in figures}
    lines = ["An estimate" + (f", whose disk includes {size['download']} to download:" if download else ":")]
    if on_cpu:
        lines.append(f"on this CPU: {size['memory']} of memory, {size['disk']} of disk, {_span(here.hours('cpu'))}")
    lines.append(
        f"on GPUs: {size['gpu_memory']} on each, {size['host']} of host memory for each, {size['gpu_disk']} of disk, "
        f"{_span(on_gpu.hours('cuda'))}"
    )
    report.notes.append("\n  ".join(lines))


def _nearest(path: str) -> Path:
    folder = Path(path).expanduser().absolute()
    return next(each for each in (folder, *folder.parents) if each.exists())


def check_needs(report: Report, settings: JobSettings, compute: Compute) -> None:
    """Check the estimate against what is here. A machine without a GPU may only be planning, so it gets a note."""
    needs, has_gpu = report.metrics, compute.device.type == "cuda"
    prefix, limit = "gpu_" * (has_gpu or settings.for_gpu), os.environ.get("STROP_MEMORY_LIMIT")
    memory = needs["host_bytes" if prefix else "memory_bytes"] * getattr(settings, "gpus", 1)
    out, cache = _nearest(settings.out or "runs"), _nearest(HF_HUB_CACHE)
    disks = {out: needs[f"{prefix}disk_bytes"]}
    if needs["download_bytes"] and cache.stat().st_dev != out.stat().st_dev:
        disks = {out: disks[out] - needs["download_bytes"], cache: needs["download_bytes"]}
    disk = max(disks, key=lambda folder: disks[folder] - shutil.disk_usage(folder).free)

    def compare(needed: float, room: float, what: str) -> tuple[float, float, str]:
        return needed / 1e9, room / 1e9, f"GB of {what}, by the estimate"

    host = (int(limit), "host memory, against the pod's limit") if limit else (available_memory(), "host memory")
    checks = [
        Check.at_most("fits_memory", *compare(memory, *host)),
        Check.at_most("fits_disk", *compare(disks[disk], shutil.disk_usage(disk).free, f"disk in {disk}")),
    ]
    if has_gpu:
        total = torch.cuda.get_device_properties(compute.device).total_memory
        checks.append(Check.at_most("fits_gpu", *compare(needs["memory_bytes"], total, "GPU memory")))
    for check in checks:
        if check.status == "passed" or prefix or limit:
            report.checks.append(check)
        else:
            report.notes.append(
                f"This machine is too small: {check.value:.3g} {check.detail}; it has {check.limit:.3g}."
            )
