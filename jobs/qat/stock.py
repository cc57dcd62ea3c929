"""llama-quantize's own files: the one that training starts from, and those that the result is compared with."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import LlamaFileType
from torch import Tensor

from jobs.qat.gguf import codecs, container
from jobs.qat.gguf.container import Gguf, Spec, tensor_bytes, value
from jobs.qat.gguf.layout import Layout
from jobs.qat.gguf.types import BY_NAME, F32, TensorType
from jobs.qat.models import Teacher
from jobs.qat.plan import Plan, uniform_specs
from jobs.qat.runtime import Interpreter, LlamaCppError, call_worker
from jobs.qat.settings import STOCK_FORMATS
from jobs.qat.start import write_start
from jobs.qat.training.prices import choose_types
from shared.errors import OutsideError
from shared.logs import logger

# Others of about their size are better, so beating these would say little.
_SUPERSEDED = ("q4_0", "q4_1", "q5_0", "q5_1", "bf16", "f32")


def file_type(name: str) -> int:
    return int(LlamaFileType["ALL_F32" if name == "f32" else f"MOSTLY_{name.upper()}"])


def total_bytes(specs: dict[str, Spec]) -> int:
    return sum(map(tensor_bytes, specs.values()))


@dataclass
class Stock:
    """Quantises the teacher as llama-quantize does."""

    llama_cpp: Callable[[], Interpreter]  # waits until it is compiled
    teacher: Teacher
    layout: Layout
    cache: Path
    statistics: dict[str, Tensor] = field(default_factory=dict)
    _neighbours: "AsyncResult[dict[str, Gguf]] | None" = None

    @property
    def python(self) -> Path:
        python = self.llama_cpp()
        if isinstance(python, str):
            raise OutsideError(f"ggml fits the scales of this file, and {python}.")
        return python

    @cached_property
    def base(self) -> Gguf:
        """The teacher's file, with nothing rounded."""
        dtypes = {self.teacher.stored_dtype(slot) for slot in self.layout.slots.values() if slot.role == "matrix"}
        kind = next((kind for kind, dtype in codecs.FLOATS.items() if dtypes == {dtype}), F32)
        specs, path = uniform_specs(self.layout, kind), self.cache / "base.gguf"
        write_start(Plan([], self.layout, self.layout.metadata, specs, frozenset(), frozenset()), self.teacher, path)
        return container.read(path)

    def _quantize(
        self, names: list[str], output: Path | None, types: dict[str, TensorType] | None = None
    ) -> dict[str, dict[str, str]]:
        keys = {name: f"imatrix/{name}" for name in self.layout.slots}
        imatrix = {name: self.statistics[key] for name, key in keys.items() if key in self.statistics}
        for name in self.layout.slots if types else ():  # llama-imatrix leaves the tables out
            if f"hessian/{name}" in self.statistics:
                energy = self.statistics[f"hessian/{name}"].diagonal()
                imatrix[name] = 1 + energy / energy.mean().clamp_min(1e-30)
        # The least bits need an entry for every matrix, also for those that no token is measured at.
        for name, slot in self.layout.slots.items():
            if imatrix and slot.role == "other" and len(slot.shape) == 2:
                imatrix[name] = torch.ones(slot.shape[-1])
        request = {
            "file_types": {name: file_type(name) for name in names},
            "output": str(output or ""),
            "types": {name: kind.id for name, kind in (types or {}).items()},
        }
        with tempfile.TemporaryDirectory(dir=self.cache) as folder:
            arrays: dict[str, Any] = {name: means.numpy() for name, means in imatrix.items()}
            np.savez(Path(folder, "imatrix.npz"), **arrays)
            try:
                return call_worker(self.python, "quantize", self.base.path, request, Path(folder))
            except LlamaCppError as error:
                raise OutsideError(str(error)) from error

    def _file(self, name: str, types: dict[str, TensorType] | None = None) -> Gguf:
        logger.info("ggml fits the scales" if types else f"llama-quantize writes {name.upper()}")
        path = self.cache / f"{'chosen' if types else name}.gguf"
        self._quantize([name], path, types)
        return container.read(path)

    def write_start(self, plan: Plan, name: str | None, path: Path) -> None:
        """Write ggml's rounding with the plan's metadata, in the format `name` or in the types that suit the budget."""
        types = None
        if plan.budget:
            slots = [slot for slot in self.layout.slots.values() if slot.role in ("matrix", "table")]
            room = plan.budget - container.file_bytes(plan.metadata, plan.specs)
            room += total_bytes({slot.name: plan.specs[slot.name] for slot in slots})
            chosen = choose_types(slots, self.statistics, plan.fresh, room)
            types = {tensor: chosen.get(tensor, spec.type) for tensor, spec in plan.specs.items()}
            # general.file_type only labels a file.
            commonest = Counter(kind.name.lower() for kind in chosen.values()).most_common(1)[0][0]
            name = commonest if commonest in STOCK_FORMATS else f"{commonest}_m"
        file = self._file("q8_0" if types else str(name), types)
        metadata = plan.metadata | {"general.file_type": value(file_type(str(name)))}
        specs = {tensor: Spec(file.tensors[tensor].type, spec.shape) for tensor, spec in plan.specs.items()}
        container.write(path, metadata, specs, lambda tensor: [file.tensors[tensor].data])
        file.path.unlink()

    def start_neighbours(self, size: int, stack: ExitStack) -> None:
        """Write `neighbours` on the CPU while a GPU trains."""
        self._neighbours = stack.enter_context(ThreadPool(1)).apply_async(self._write_neighbours, [size])

    def neighbours(self, size: int) -> dict[str, Gguf]:
        """The files whose tensors take just fewer and just more than `size` bytes; one, where that is all."""
        return self._neighbours.get() if self._neighbours else self._write_neighbours(size)

    def _write_neighbours(self, size: int) -> dict[str, Gguf]:
        sizes = {}
        for name, types in self._quantize([name for name in STOCK_FORMATS if name not in _SUPERSEDED], None).items():
            kinds = {tensor: BY_NAME[kind.lower()] for tensor, kind in types.items()}
            specs = {tensor: Spec(kinds.get(tensor, kind), shape) for tensor, (kind, shape) in self.base.specs.items()}
            sizes[name] = total_bytes(specs)
        below = max((name for name in sizes if sizes[name] <= size), key=sizes.__getitem__, default=None)
        above = min((name for name in sizes if sizes[name] >= size), key=sizes.__getitem__, default=None)
        return {name: self._file(name) for name in dict.fromkeys([below, above]) if name}


def interpolate(points: list[tuple[float, float]], size: float) -> float:
    """The KL at `size`, from one or two (bytes, KL). It falls by a factor with each bit, so its logarithm is linear."""
    (low, low_kl), (high, high_kl) = points[0], points[-1]
    if low == high:
        return min(low_kl, high_kl)
    share = (size - low) / (high - low)
    return math.exp((1 - share) * math.log(max(low_kl, 1e-12)) + share * math.log(max(high_kl, 1e-12)))
