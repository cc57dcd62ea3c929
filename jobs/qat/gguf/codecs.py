"""Bytes to weights and back. Types with a grid decode in torch, so they stay packed on a GPU."""

import math
from dataclasses import replace
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.grids import GRIDS, Grid, level_tables, read_fields, write_fields
from jobs.qat.gguf.types import BF16, F16, F32, PTQ1_0, Q8_0, TQ1_0, TensorType
from shared.errors import InputError

FLOATS = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
# Base-3 blocks are runs of (bytes, digits a byte). A run gives digit 0 of all its bytes, then digit 1, and so on.
_BASE3_RUNS = {PTQ1_0: ((16, 5), (8, 5), (2, 4)), TQ1_0: ((32, 5), (16, 5), (4, 4))}


class Quantised(NamedTuple):
    """A matrix as codes times one scale for each group of weights along a row, less that group's offset."""

    codes: Tensor  # [rows, groups, group]
    scales: Tensor  # [rows, groups, 1]
    offsets: Tensor | None = None

    def weight(self) -> Tensor:
        scaled = self.codes.float() * self.scales
        return (scaled if self.offsets is None else scaled.sub_(self.offsets)).flatten(1)


def row_chunks(shape: tuple[int, ...], weights: int = 2**22) -> list[slice]:
    """Runs of rows small enough to decode at once, even from a large embedding. Experts' rows follow each other."""
    step = max(1, weights // shape[-1])
    return [slice(start, start + step) for start in range(0, math.prod(shape[:-1]), step)]


def _blocks(packed: Packed) -> Tensor:
    return packed.data.unflatten(1, (-1, packed.type.block_bytes))


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _set_half(blocks: Tensor, at: int, values: Tensor) -> None:
    blocks[..., at : at + 2] = values.detach().half().flatten().view(torch.uint8).view(len(blocks), -1, 2)


def _zero_field(kind: TensorType, grid: Grid) -> int:
    return 0 if kind == Q8_0 else -grid.lowest


def unpack(packed: Packed) -> Quantised:
    kind, blocks = packed.type, _blocks(packed)
    if kind in _BASE3_RUNS:
        runs = blocks[..., :-2].split([size for size, _ in _BASE3_RUNS[kind]], -1)
        digits = [
            (run.short() * 3**digit & 255) * 3 >> 8
            for run, (_, count) in zip(runs, _BASE3_RUNS[kind], strict=True)
            for digit in range(count)
        ]
        return Quantised(torch.cat(digits, -1).char() - 1, _half(blocks, kind.block_bytes - 2))
    grid = GRIDS[kind]
    fields = read_fields(blocks, grid.planes[0], kind.group)
    for plane in grid.planes[1:]:
        fields |= read_fields(blocks, plane, kind.group) << grid.planes[0].bits
    if grid.levels:
        codes = level_tables(grid.levels, fields.device)[0].index_select(0, fields.flatten().int())
    else:
        codes = fields.view(torch.int8) - _zero_field(kind, grid)
    scales = [
        (_half(blocks, grid.scale_at + 2 * number) * multipliers).view(len(blocks), -1, 1)
        for number, multipliers in enumerate(grid.multipliers(blocks))
    ]
    return Quantised(codes.view(*scales[0].shape[:2], -1), *scales)


def with_codes(packed: Packed, codes: Tensor) -> Packed:
    """The same scales with other codes."""
    kind, grid, blocks = packed.type, GRIDS[packed.type], _blocks(packed).clone()
    codes = codes.detach().reshape(len(blocks), -1, kind.group)
    if grid.levels:
        fields = torch.bucketize(codes.float(), level_tables(grid.levels, codes.device)[1]).byte()
    else:
        fields = (codes.char() + _zero_field(kind, grid)).view(torch.uint8)
    for plane in grid.planes:
        write_fields(blocks, plane, fields)
        fields = fields >> plane.bits
    return replace(packed, data=blocks.flatten(1))


def rescaled(packed: Packed, factors: Tensor) -> Packed:
    """The same codes, with each block's values multiplied by its factor [rows, blocks, 1]."""
    grid, blocks = GRIDS[packed.type], _blocks(packed).clone()
    for number in range(len(grid.multipliers(blocks[:1]))):
        at = grid.scale_at + 2 * number
        _set_half(blocks, at, _half(blocks, at) * factors)
    return replace(packed, data=blocks.flatten(1))


def pack_ternary(ternary: Quantised, kind: TensorType) -> Packed:
    rows, groups, _ = ternary.codes.shape
    blocks = ternary.codes.new_empty((rows, groups, kind.block_bytes), dtype=torch.uint8)
    _set_half(blocks, GRIDS[kind].scale_at, ternary.scales)
    return with_codes(Packed(kind, (rows, groups * kind.group), blocks.flatten(1)), ternary.codes)


def recode(packed: Packed, kind: TensorType) -> Packed | None:
    """The same values in another ternary type, or None where its groups cannot hold them."""
    if packed.type == kind:
        return packed
    rows, width = packed.shape
    if width % kind.group:
        return None
    codes, scales, _ = unpack(packed)
    if kind.group <= packed.type.group:
        scales = scales.repeat_interleave(packed.type.group // kind.group, 1)
    else:
        joined = scales.view(rows, width // kind.group, -1)
        scales = joined[..., :1]
        if not (joined == scales).all():
            return None
    return pack_ternary(Quantised(codes.reshape(rows, -1, kind.group), scales), kind)


def decode(packed: Packed) -> Tensor:
    """The weights in fp32, on the device that holds the bytes."""
    kind, data = packed.type, packed.data
    if kind in GRIDS or kind.ternary:
        weight = unpack(packed).weight()
    elif kind in FLOATS:
        weight = data.clone().view(FLOATS[kind]).float()
    else:
        try:
            values = gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType(kind.id))
        except NotImplementedError as error:
            raise InputError(f"{kind.name} tensors cannot be decoded. Requantise the student to Q8_0.") from error
        weight = torch.from_numpy(values).to(data.device)
    return weight.reshape(packed.shape)


def encode(weight: Tensor, kind: TensorType) -> Packed:
    """Store fp32 weights in a type that needs no llama.cpp. Ternary types get the best fit of each group by itself."""
    rows = weight.detach().reshape(-1, weight.shape[-1])
    if kind.ternary:
        data = pack_ternary(fit_ternary(rows.unflatten(1, (-1, kind.group))), kind).data
    elif kind in FLOATS:
        data = rows.to(FLOATS[kind], copy=True).contiguous().view(torch.uint8)
    else:
        data = torch.from_numpy(gguf.quantize(rows.cpu().numpy(), gguf.GGMLQuantizationType(kind.id)))
    return Packed(kind, tuple(weight.shape), data)


def fit_ternary(groups: Tensor) -> Quantised:
    """Least-squares codes and scales along the last axis, by alternating between the two."""
    size = groups.abs()
    scales = 1.5 * size.mean(-1, keepdim=True)
    for _ in range(3):
        kept = (size > scales / 2).float()
        scales = (size * kept).sum(-1, keepdim=True) / kept.sum(-1, keepdim=True).clamp_min(1)
    return Quantised(groups.sign() * (size > scales / 2), scales)
