"""Running a job's `train_rank` once on each GPU of each node."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shared.cluster.nodes import followers
from shared.cluster.settings import ClusterSettings
from shared.cluster.supervisor import run_ranks
from shared.device import Compute
from shared.errors import InputError
from shared.models import ModelSource
from shared.run import Run


def check_gpus(settings: ClusterSettings, compute: Compute) -> None:
    """A dry run may plan for another machine."""
    count, available = settings.gpus, torch.cuda.device_count() if compute.device.type == "cuda" else 0
    if count > max(1, available) and settings.device != "cpu" and not settings.dry_run:
        raise InputError(
            f"--gpus is {count}, and torch sees {available}. Ask for fewer, or add --device cpu to try CPU processes."
        )


def _is_weights(path: Path, source: ModelSource) -> bool:
    """Whether the ranks read this input themselves."""
    return path.is_absolute() and (path.parent == source.folder or path.suffix == ".gguf")


def on_each_rank(
    train_rank: Callable[..., None], run: Run, source: ModelSource, compute: Compute, *arguments: Any
) -> None:
    """Call `train_rank(settings, run, source, compute, *arguments)`, and raise the first failure here.

    It must have that name in the job's module. The arguments travel as JSON, and results through the run folder.
    """
    settings = run.settings
    assert isinstance(settings, ClusterSettings)
    if settings.ranks == 1:
        return train_rank(settings, run, source, compute, *arguments)
    # The tiny model lies in this machine's temporary folder.
    model = shutil.copytree(source.folder, run.cache / "smoke", dirs_exist_ok=True) if settings.smoke else source.folder
    (marker := run.cache / f"seen-{secrets.token_hex(8)}").touch()
    order = {
        "job": run.job,
        "settings": settings.recorded(),
        "folder": str(run.folder.absolute()),
        "marker": str(marker.absolute()),
        "model": [source.name, str(model.absolute()), None if settings.smoke else source.revision],
        "files": {name: mark for name, mark in run.inputs.items() if _is_weights(Path(name), source)},
        "device": compute.device.type,
        "dtype": "bf16" if compute.dtype == torch.bfloat16 else "fp32",
        "arguments": arguments,
    }
    others = followers.get()
    run_ranks(settings, train_rank.__module__, order, others.gather() if others else [])
