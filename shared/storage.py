"""Tensors on disk: checkpoints, and mapped scratch space that the kernel may page out."""

import itertools
import json
import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shared import console
from shared.files import atomic, remove

CHECKPOINT_FORMAT = "1"
_PIECE_BYTES = 2**31


def scratch_tensor(folder: Path, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor backed by a nameless file in `folder`, which goes away with it."""
    count = math.prod(shape)
    size = max(count, 1) * dtype.itemsize
    with tempfile.TemporaryFile(dir=folder) as file:
        # With the space reserved, a full disk is an error here rather than a SIGBUS later.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)[:count].view(shape)


def save_checkpoint(path: Path, tensors: dict[str, Tensor], **notes: Any) -> None:
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        save_file(on_cpu, partial, {"format": CHECKPOINT_FORMAT, "notes": json.dumps(notes)})


def save_pieces(stem: Path, tensors: Mapping[str, Tensor]) -> None:
    """As STEM-0.safetensors and so on, because a file's tensors pass through host memory together."""
    pieces: dict[int, dict[str, Tensor]] = {}
    size = 0
    for name, tensor in tensors.items():
        pieces.setdefault(size // _PIECE_BYTES, {})[name] = tensor
        size += tensor.nbytes
    for number, piece in enumerate(pieces.values()):
        save_checkpoint(Path(f"{stem}-{number}.safetensors"), piece, last=number == len(pieces) - 1)


def load_pieces(stem: Path) -> dict[str, Tensor] | None:
    """None unless all of them are whole."""
    tensors: dict[str, Tensor] = {}
    for number in itertools.count():
        if not (saved := load_checkpoint(Path(f"{stem}-{number}.safetensors"))):
            return None
        tensors |= saved[0]
        if saved[1]["last"]:
            break
    return tensors


def load_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """The mapped tensors and the notes, or None when that work has to be done (again)."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, json.loads(file.metadata()["notes"])
    except SafetensorError as error:
        console.warn(f"{path} is damaged ({error}); doing that part again.")
        return None


def discard_if_cut_off(folder: Path) -> None:
    """For a model that a run has saved. A machine that loses power can leave a file short after it has its name."""
    try:
        for path in folder.glob("*.json"):
            json.loads(path.read_bytes())
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt"):
                pass
    except (ValueError, SafetensorError):
        console.warn(f"{path} is damaged; doing that part again.")
        remove(folder)
