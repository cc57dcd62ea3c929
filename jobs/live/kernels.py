"""Builds and calls kernels.c, which fuses the optimiser's step on a CPU as torch.compile does on a GPU.

On a CPU, torch.compile would take 20 s and leave the rounding's bit operations slow.
"""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_OPTIONS = ("-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "kernels.so")
        subprocess.run([os.environ.get("CC", "cc"), *_OPTIONS, source, "-o", built], check=True, capture_output=True)
        return ctypes.CDLL(str(built))


def takes(*matrices: Tensor) -> bool:
    return all(x.is_cpu and x.dtype == torch.bfloat16 and x.ndim == 2 and x.is_contiguous() for x in matrices)


def _call(name: str, *arguments: Tensor | int) -> None:
    as_c = (ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else ctypes.c_long(x) for x in arguments)
    getattr(_library(), name)(*as_c)


def sketch_norms(
    gradient: Tensor, signs: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, dim: int, adam: tuple[float, ...]
) -> Tensor:
    """As `apollo._norms`, for a sketch. `adam` has the two betas and epsilon."""
    (channels, rank), norms = exp_avg.shape, torch.empty(len(exp_avg), 3)
    matrix = gradient, gradient.stride(0), channels, len(signs)
    name = "norms_of_rows" if dim else "norms_of_columns"
    _call(name, *matrix, signs, rank, exp_avg, exp_avg_sq, torch.tensor(adam), norms)
    return norms


def flips(weight: Tensor, direction: Tensor, factor: Tensor, noise: Tensor) -> Tensor:
    """As `patch._flips`, in the memory of `direction`."""
    _call("flips", weight, direction, *weight.shape, factor, *factor.stride(), noise)
    return direction.view(torch.int16)
