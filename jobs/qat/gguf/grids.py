"""The types whose weights each lie on a grid: value = scale x code - offset, with one scale for a run of weights.

The byte layouts are those of ggml-quants.c.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from jobs.qat.gguf.types import BY_NAME, OLD_Q2_0, PQ2_0, Q2_0, TQ2_0, TensorType


class Plane(NamedTuple):
    """Some bits of each code. A run of bytes gives the lowest field of all its bytes, then the next, and so on."""

    start: int
    bits: int
    run: int


@dataclass(frozen=True)
class Grid:
    planes: tuple[Plane, ...]  # the lowest bits first
    lowest: int
    highest: int
    scale_at: int = 0  # the byte of a block's fp16 scale; that of its offset follows
    # From blocks [..., bytes] to what each sub-block multiplies the scale by, and the offset if there is one.
    multipliers: Callable[[Tensor], tuple[Tensor, ...]] = lambda blocks: (torch.ones_like(blocks[..., :1]),)
    levels: tuple[int, ...] = ()  # the codes, where they are not evenly spaced

    def nearest(self, x: Tensor) -> Tensor:
        """The codes nearest to `x`, which is in units of the scale."""
        if not self.levels:
            return x.round().clamp_(self.lowest, self.highest)
        levels, midpoints = level_tables(self.levels, x.device)
        return levels[torch.bucketize(x.contiguous(), midpoints)]


@cache
def level_tables(levels: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    table = torch.tensor(levels, dtype=torch.float32, device=device)
    return table, (table[1:] + table[:-1]) / 2


def read_fields(blocks: Tensor, plane: Plane, count: int) -> Tensor:
    """The plane's `count` fields in each of the blocks [..., bytes]."""
    runs = blocks[..., plane.start :][..., : count * plane.bits // 8].contiguous().unflatten(-1, (-1, plane.run))
    return torch.stack([runs >> shift & 2**plane.bits - 1 for shift in range(0, 8, plane.bits)], -2).flatten(-3)


def write_fields(blocks: Tensor, plane: Plane, fields: Tensor) -> None:
    parts = (fields & 2**plane.bits - 1).unflatten(-1, (-1, 8 // plane.bits, plane.run)).unbind(-2)
    runs = torch.zeros_like(parts[0])
    for number, part in enumerate(parts):
        runs |= part << number * plane.bits
    blocks[..., plane.start :][..., : runs.shape[-2] * plane.run] = runs.flatten(-2)


def _added_minimum(blocks: Tensor) -> tuple[Tensor, ...]:
    ones = torch.ones_like(blocks[..., :1], dtype=torch.int8)
    return ones, -ones


def _q2_k(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks[..., :16] & 15, blocks[..., :16] >> 4


def _q4_k(blocks: Tensor) -> tuple[Tensor, ...]:
    scales, minima, rest = blocks[..., 4:16].split(4, -1)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1),
        torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], -1),
    )


def _six_bits(low: Plane, high: Plane, count: int) -> Callable[[Tensor], tuple[Tensor, ...]]:
    return lambda blocks: ((read_fields(blocks, low, count) | read_fields(blocks, high, count) << 4).char() - 32,)


_TERNARY = Grid((Plane(2, 2, 1),), -1, 1)  # the fourth code, +2, is read and never written
_IQ4_XS_SCALES = _six_bits(Plane(4, 4, 1), Plane(2, 2, 1), 8)
_Q3_K_SCALES = _six_bits(Plane(96, 4, 8), Plane(104, 2, 4), 16)
GRIDS: dict[TensorType, Grid] = {
    Q2_0: _TERNARY,
    PQ2_0: _TERNARY,
    OLD_Q2_0: _TERNARY,
    TQ2_0: Grid((Plane(0, 2, 32),), -1, 1, 64),
    BY_NAME["q4_0"]: Grid((Plane(2, 4, 16),), -8, 7),
    BY_NAME["q4_1"]: Grid((Plane(4, 4, 16),), 0, 15, 0, _added_minimum),
    BY_NAME["q5_0"]: Grid((Plane(6, 4, 16), Plane(2, 1, 1)), -16, 15),
    BY_NAME["q5_1"]: Grid((Plane(8, 4, 16), Plane(4, 1, 1)), 0, 31, 0, _added_minimum),
    BY_NAME["q8_0"]: Grid((Plane(2, 8, 32),), -127, 127),  # its fields are signed
    BY_NAME["iq4_nl"]: Grid((Plane(2, 4, 16),), -127, 113, levels=IQ4_NL.kvalues),
    BY_NAME["iq4_xs"]: Grid((Plane(8, 4, 16),), -127, 113, 0, _IQ4_XS_SCALES, IQ4_NL.kvalues),
    BY_NAME["q2_k"]: Grid((Plane(16, 2, 32),), 0, 3, 80, _q2_k),
    BY_NAME["q3_k"]: Grid((Plane(32, 2, 32), Plane(0, 1, 32)), -4, 3, 108, _Q3_K_SCALES),
    BY_NAME["q4_k"]: Grid((Plane(16, 4, 32),), 0, 15, 0, _q4_k),
    BY_NAME["q5_k"]: Grid((Plane(48, 4, 32), Plane(16, 1, 32)), 0, 31, 0, _q4_k),
    BY_NAME["q6_k"]: Grid(
        (Plane(0, 4, 64), Plane(128, 2, 32)), -32, 31, 208, lambda blocks: (blocks[..., 192:208].char(),)
    ),
}
