"""Where each transformers parameter goes in a GGUF file, and how it is rearranged on the way."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from jobs.qat.gguf.container import Value
from jobs.qat.gguf.rotation import Rotation

FINAL_NORM = "output_norm.weight"

Role = Literal["matrix", "table", "norm", "other"]
Transform = Literal["plus_one", "minus_exp"] | None


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor of the file, and the rows of a parameter that it holds. Each entry of a vector counts as a row."""

    name: str
    shape: tuple[int, ...]
    parameter: str  # within its block, or within the model where `layer` is None
    parameter_shape: tuple[int, ...]
    layer: int | None
    role: Role
    rows: Tensor | None = None  # file row i is the parameter's row rows[i]
    columns: Tensor | None = None
    transform: Transform = None
    rotation: Rotation | None = None

    @property
    def width(self) -> int:
        return row_width(self.parameter_shape)

    @property
    def experts(self) -> int:
        """0 for a matrix that every token passes."""
        return self.shape[0] if len(self.shape) == 3 else 0

    def to(self, device: torch.device) -> "Slot":
        rows, columns = (None if index is None else index.to(device) for index in (self.rows, self.columns))
        return replace(self, rows=rows, columns=columns)

    def rotated_by(self, rotation: Rotation | None) -> "Slot":
        if rotation is None or self.name not in rotation.names:
            return self
        return replace(self, rotation=rotation, columns=None if rotation.gdn_v_grouped else self.columns)

    def own_outputs(self, y: Tensor) -> Tensor:
        """Select this tensor's rows from the last axis of the parameter's output. All experts have the same."""
        return y if self.rows is None else y.index_select(-1, self.rows[: self.shape[-2]])

    def inputs_to_file(self, x: Tensor) -> Tensor:
        """Move the last axis into the file's basis. The map is orthogonal, so it serves weights and inputs alike."""
        if self.columns is not None:
            x = x.index_select(-1, self.columns)
        return self.rotation.fold(x) if self.rotation else x

    def to_file(self, rows: Tensor) -> Tensor:
        """The stored values of rows [rows, width] that are in the file's order already."""
        if self.transform:
            rows = rows + 1 if self.transform == "plus_one" else -rows.exp()
        return self.inputs_to_file(rows)

    def from_file(self, stored: Tensor) -> Tensor:
        rows = stored.reshape(-1, self.width)
        if self.rotation:
            rows = self.rotation.unfold(rows)
        if self.columns is not None:
            rows = rows.index_select(-1, self.columns.argsort())
        if self.transform:
            rows = rows - 1 if self.transform == "plus_one" else (-rows).log()
        return rows


@dataclass(frozen=True)
class Layout:
    """What llama.cpp's converter would write for a model."""

    metadata: dict[str, Value]
    slots: dict[str, Slot]  # in the order of the parameters; a tied head is left out
    constants: dict[str, Tensor]  # tensors that follow from the config, such as RoPE factors

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"].data)


def row_width(shape: tuple[int, ...]) -> int:
    return shape[-1] if len(shape) > 1 else 1


def join_rows(slots: list[Slot], parts: list[Tensor]) -> Tensor:
    """A parameter, from the rows of each of its slots."""
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    order = [slot.rows for slot in slots if slot.rows is not None]
    return (rows.index_select(0, torch.cat(order).argsort()) if order else rows).view(slots[0].parameter_shape)
