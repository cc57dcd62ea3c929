"""A model's metadata and tensor layout, from llama.cpp's converter.

The converter never sees a weight. It gets stand-ins whose values are their own row numbers, and then their column
numbers, so its output shows where it puts each row and column. That takes one block of each kind, and works for any
architecture whose tensors it only renames, splits and reorders.
"""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from jobs.qat.gguf import container
from jobs.qat.gguf.layout import Layout, Role, Slot, Transform, row_width
from jobs.qat.gguf.rotation import EMBEDDING, HEAD
from jobs.qat.skeleton import build_skeleton, head_name, layers_name
from shared.engines.gguf.export import add_metadata, converter_for
from shared.errors import InputError
from shared.files import temporary_folder
from shared.model.loading import ModelSource

# Numbers are given in this unit, so that they outlast 1 + x and -exp(x) in fp32.
_UNIT = 2**-17
_TRANSFORMS: dict[float, Transform] = {1.0: "plus_one", -1.0: "minus_exp"}  # by what each makes of 0
_GATES = ("ssm_alpha.weight", "ssm_beta.weight")  # a few rows that steer a recurrence

Shapes = dict[str, tuple[int, ...]]


def find_layout(source: ModelSource, with_vocabulary: bool = True) -> Layout:
    skeleton = build_skeleton(source.config, torch.device("cpu"))
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    if source.config.tie_word_embeddings:
        del shapes[head_name(skeleton)]
    blocks: dict[int, Shapes] = {}
    prefix = f"{layers_name(skeleton)}."
    for name in filter(lambda name: name.startswith(prefix), shapes):
        layer, _, parameter = name.removeprefix(prefix).partition(".")
        blocks.setdefault(int(layer), {})[parameter] = shapes[name]
    like = {layer: next(first for first in blocks if blocks[first] == block) for layer, block in blocks.items()}
    repeats = tuple(f"{prefix}{layer}." for layer, first in like.items() if layer != first)

    with converter_for(source, type(skeleton).__name__, [], torch.float32) as model, temporary_folder() as folder:
        probed = {name: shape for name, shape in shapes.items() if not name.startswith(repeats)}
        found, constants = _Probe(model, skeleton, probed).run()
        add_metadata(model, source, with_vocabulary)
        model.gguf_writer.write_header_to_file(folder / "header.gguf")
        model.gguf_writer.write_kv_data_to_file()
        model.gguf_writer.close()
        metadata = container.read(folder / "header.gguf").metadata

    slots = []
    for name in shapes:
        number, _, parameter = name.removeprefix(prefix).partition(".")
        if not name.startswith(prefix):
            slots += found[name]
            continue
        for slot in found[f"{prefix}{like[int(number)]}.{parameter}"]:
            own_name = slot.name.replace(f"blk.{like[int(number)]}.", f"blk.{number}.")
            slots.append(replace(slot, name=own_name, parameter=parameter, layer=int(number)))
    return Layout(metadata, {slot.name: slot for slot in slots}, constants)


class _Probe:
    """Runs the converter on stand-ins for these parameters."""

    def __init__(self, model: Any, skeleton: Any, shapes: Shapes) -> None:
        self.model, self.skeleton, self.shapes = model, skeleton, shapes
        counts = (math.prod(shape) // row_width(shape) for shape in shapes.values())
        self.starts = list(itertools.accumulate(counts, initial=1))  # the number of each parameter's first row
        self.first_rows: dict[str, Tensor] = {}  # of each tensor of the file, from the column numbers
        self.slots: dict[str, list[Slot]] = {name: [] for name in shapes}
        self.constants: dict[str, Tensor] = {}

    def run(self) -> tuple[dict[str, list[Slot]], dict[str, Tensor]]:
        """Each parameter's slots, and the tensors that come from none."""
        columns, rows = {}, {}
        for (name, shape), (start, end) in zip(self.shapes.items(), itertools.pairwise(self.starts), strict=True):
            columns[name] = (torch.arange(row_width(shape)) * _UNIT).expand(shape)
            numbers = torch.arange(start, end) * _UNIT
            rows[name] = numbers.view(*shape[:-1], 1).expand(shape) if len(shape) > 1 else numbers.view(shape)
        self._convert(columns, lambda name, data: self.first_rows.update({name: data[(0,) * (data.ndim - 1)].clone()}))
        self._convert(rows, self._add_slot)
        for (name, slots), (start, end) in zip(self.slots.items(), itertools.pairwise(self.starts), strict=True):
            placed = [torch.arange(end - start) if slot.rows is None else slot.rows for slot in slots]
            if not placed or not torch.equal(torch.cat(placed).sort().values, torch.arange(end - start)):
                self._refuse(name)
        return self.slots, self.constants

    def _convert(self, tensors: dict[str, Tensor], receive: Callable[[str, Tensor], None]) -> None:
        saved = revert_weight_conversion(self.skeleton, tensors)  # the names and shapes of a checkpoint
        named = (self.model.filter_tensors((name, lambda tensor=tensor: tensor)) for name, tensor in saved.items())
        self.model.model_tensors = dict(filter(None, named))
        self.model.gguf_writer.add_tensor = lambda name, data, **_: receive(name, torch.from_numpy(data))
        self.model.prepare_tensors()

    def _add_slot(self, name: str, data: Tensor) -> None:
        first_row = self.first_rows[name]
        if torch.equal(data[(0,) * (data.ndim - 1)], first_row):
            self.constants[name] = data.clone()
            return
        transform = _TRANSFORMS.get(first_row[0].item())

        def numbers(values: Tensor) -> Tensor:
            if transform:
                values = values - 1 if transform == "plus_one" else (-values).log()
            if not (values / _UNIT - (values / _UNIT).round()).abs().max() < 0.1:
                self._refuse(name)
            return (values / _UNIT).round().long()

        index = bisect.bisect_right(self.starts, int(numbers(data[(0,) * data.ndim]))) - 1
        parameter, shape = list(self.shapes.items())[min(index, len(self.shapes) - 1)]
        if data.numel() % row_width(shape):
            self._refuse(name)
        by_row = data.reshape(-1, row_width(shape))
        rows, columns = numbers(by_row[:, 0]) - self.starts[index], numbers(first_row[: row_width(shape)])
        in_order = torch.arange(row_width(shape))
        if not torch.equal(by_row[:, 0], by_row[:, -1]) or not torch.equal(columns.sort().values, in_order):
            self._refuse(name)
        is_whole = torch.equal(rows, torch.arange(self.starts[index + 1] - self.starts[index]))
        moved = None if is_whole else rows, None if torch.equal(columns, in_order) else columns
        role = self._role(name, data.ndim)
        self.slots[parameter].append(Slot(name, tuple(data.shape), parameter, shape, None, role, *moved, transform))

    def _role(self, name: str, dimensions: int) -> Role:
        if name in (EMBEDDING, HEAD):
            return "table"
        if dimensions == 1:
            return "norm" if name.endswith("norm.weight") else "other"
        layer = int(name.split(".")[1]) if name.startswith("blk.") else None
        is_exact = layer is None or self.model._tensor_requires_f32(name, layer, dimensions) or name.endswith(_GATES)
        return "other" if is_exact else "matrix"

    def _refuse(self, name: str) -> NoReturn:
        raise InputError(
            f"llama.cpp's converter drops, joins or rescales {name} of this {self.skeleton.config.model_type} model, "
            "which qat cannot follow. Choose another model."
        )
