"""The memory that `--dry-run` reports."""

from collections.abc import Callable

import torch

from shared.device import Compute
from shared.files import human_bytes
from shared.report import Report

_GPU = Compute(torch.device("cuda"), torch.bfloat16)


def add_memory(report: Report, needed: Callable[[Compute], float], compute: Compute) -> None:
    """The peak of one process, mapped files aside. A run is often planned on a machine without its GPUs."""
    report.metrics["memory_bytes"] = here = int(needed(compute))
    note = f"That needs about {human_bytes(here)} of memory on each device"
    if compute.device.type == "cpu":
        report.metrics["gpu_memory_bytes"] = there = int(needed(_GPU))
        note += f", and would need {human_bytes(there)} on each GPU in bf16"
    report.notes.append(f"{note}.")
