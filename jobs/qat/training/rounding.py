"""Round one matrix to a grid, so that the weights not yet rounded absorb each error.

An error E in the weights costs about trace(G E H E^T), where H is the second moment of the matrix's inputs and G the
Fisher matrix of its outputs. Errors are fed back along the row and down the column, as in YAQA (Tseng et al., 2025).
With G = I this is GPTQ (Frantar et al., 2022). Weights on one anti-diagonal do not affect each other, so they are
rounded together, first by tiles and then within each tile. On a GPU, the steps within tiles are replayed as a graph.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from jobs.qat.gguf import codecs
from jobs.qat.gguf.codecs import Quantised
from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.grids import GRIDS
from jobs.qat.gguf.types import TensorType
from shared.model.devices import tf32
from shared.model.graphs import captured
from shared.model.tuning import Tuned, is_tuned

_TILE, _GRAPH_TILE, _LEAST_STRIP = 32, 128, 256  # a larger tile takes more arithmetic, and fewer launches


class Matrix(NamedTuple):
    """A weight [out, in] to be rounded to the grid of `start`, whose scales stay. Ternary scales are fitted on the way.

    H [in, in] and G [out, out] must be positive definite. Without G, there may be an H for each of several experts,
    whose rows follow each other.
    """

    weight: Tensor
    input_hessian: Tensor
    output_fisher: Tensor | None
    start: Packed


# A matrix's rounding in progress. It yields each anti-diagonal of tiles, and is sent what _round_within_tiles gives.
Tiles = tuple[Tensor, ...]
Sweep = Generator[Tiles, Tiles, Packed]


def add_outer_products(total: Tensor, x: Tensor, weights: Tensor | None = None) -> None:
    """Add the sum of weights x x^T over `x` [tokens, width], but only to the upper triangle: see `symmetric`."""
    weighted, step = x if weights is None else x * weights, max(_LEAST_STRIP, x.shape[1] // 8)
    with tf32(x.device):  # its rounding averages out over the tokens, far below the damping
        for start in range(0, x.shape[1], step):
            total[start : start + step, start:].addmm_(x[:, start : start + step].T, weighted[:, start:])


def symmetric(upper: Tensor) -> Tensor:
    return upper.triu_().add_(upper.triu(1).mT)


def damped(matrix: Tensor, share: float | Tensor, factor: float = 1) -> Tensor:
    """Add a share of the diagonal's mean to it, and multiply it by `factor`."""
    matrix = matrix.clone()
    diagonal = matrix.diagonal(0, -2, -1)
    diagonal.add_((share * diagonal.mean(-1, keepdim=True)).clamp_min(1e-20)).mul_(factor)
    return matrix


def damped_hessian(input_hessian: Tensor, tokens: Tensor | None = None) -> Tensor:
    """Damped more where it comes from few `tokens`, or the errors would go to directions that those happen to lack."""
    ratio = input_hessian.new_zeros(1) if tokens is None else input_hessian.shape[-1] / tokens.clamp_min(1)
    return damped(input_hessian, torch.minimum(ratio, ratio.square()).clamp_min(0.03), 1.1)


def damped_fisher(output_fisher: Tensor) -> Tensor:
    """A few tokens dominate the gradients, so the diagonal counts for more."""
    return damped(output_fisher, 0.01, 1.5)


def round_with_feedback(matrices: Sequence[Matrix]) -> list[Packed]:
    """Round the matrices side by side: the tiles of all that have one type go through their steps together."""
    sweeps, rounded = [_sweep(*matrix) for matrix in matrices], {}
    results: dict[int, Any] = dict.fromkeys(range(len(sweeps)))
    while results:
        waiting: dict[TensorType, dict[int, Tiles]] = defaultdict(dict)
        for number, result in results.items():
            try:
                tiles = sweeps[number].send(result)
                waiting[matrices[number].start.type][number] = tiles
            except StopIteration as end:
                rounded[number] = end.value
        results = {}
        for kind, own in waiting.items():
            stacks = (torch.cat(parts) if len(own) > 1 else parts[0] for parts in zip(*own.values(), strict=True))
            sizes = [len(tiles[0]) for tiles in own.values()]
            parts = (each.split(sizes) for each in _tuned_within_tiles(*stacks, kind=kind))
            results |= dict(zip(own, zip(*parts, strict=True), strict=True))
    return [rounded[number] for number in range(len(sweeps))]


def _sweep(weight: Tensor, input_hessian: Tensor, output_fisher: Tensor | None, start: Packed) -> Sweep:
    kind, (_, scales, offsets) = start.type, codecs.unpack(start)
    groups, tile = scales.shape[1], kind.group if kind.ternary else _TILE
    if not kind.ternary and is_tuned(weight.device):
        tile = math.gcd(_GRAPH_TILE, weight.shape[1])
    if offsets is not None:
        weight = (weight.unflatten(1, (groups, -1)) + offsets).flatten(1)

    # What matters most goes first, while the most weights are left to absorb its error. A ternary group stays whole.
    energy = (
        input_hessian.diagonal(0, -2, -1).reshape(-1, weight.shape[1]).sum(0).view(groups if kind.ternary else 1, -1)
    )
    order = energy.sum(1).argsort(descending=True, stable=True)
    columns = (order[:, None] * energy.shape[1] + energy[order].argsort(dim=1, descending=True, stable=True)).flatten()
    along = _feedback(input_hessian[..., columns, :][..., columns])
    steps = scales[..., 0].index_select(1, columns // (len(columns) // groups))
    weight = weight.index_select(1, columns)
    if output_fisher is None:
        codes, steps = _round_columns(weight, steps, along, tile, kind)
    else:
        rows = output_fisher.diagonal().argsort(descending=True, stable=True)
        down = _feedback(output_fisher[rows][:, rows])
        rounded = yield from _round_tiles(weight[rows], steps[rows], down, along, tile, kind.ternary)
        codes, steps = (each[rows.argsort()] for each in rounded)

    codes = codes.index_select(1, columns.argsort())
    if not kind.ternary:
        return codecs.with_codes(start, codes)
    fitted = Quantised(codes.view(len(codes), groups, -1), steps[:, ::tile][:, order.argsort(), None])
    return replace(start, data=codecs.pack_ternary(fitted, kind).data)


def _feedback(matrix: Tensor) -> Tensor:
    """Unit upper-triangular F: an error e at i is best offset by taking e * F[i, j] from each later j."""
    upper = torch.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1)
    identity = torch.eye(upper.shape[-1], device=upper.device)
    inverse: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return (inverse / inverse.diagonal(0, -2, -1)[..., None]).contiguous()


def _ternary_scales(groups: Tensor) -> Tensor:
    return codecs.fit_ternary(groups).scales.half().float()


def _reciprocal(steps: Tensor) -> Tensor:
    return torch.where(steps != 0, 1 / steps, 0)


def _round_columns(weight: Tensor, steps: Tensor, along: Tensor, tile: int, kind: TensorType) -> tuple[Tensor, Tensor]:
    """Codes and steps by feedback along the rows alone."""
    along = along.view(-1, *along.shape[-2:])
    # As [experts, in, out], in which a column of weights is contiguous.
    work, steps = (each.unflatten(0, (len(along), -1)).mT.contiguous() for each in (weight, steps))
    for start in range(0, work.shape[1], tile):
        own, end = slice(start, start + tile), start + tile
        work[:, own], errors, fitted = _tuned_within_strip(work[:, own], steps[:, own], along[:, own, own], kind=kind)
        if kind.ternary:
            steps[:, own] = fitted
        work[:, end:].baddbmm_(along[:, own, end:].mT, errors, alpha=-1)
    return work.mT.flatten(0, 1), steps.mT.flatten(0, 1)


def _round_within_strip(work: Tensor, steps: Tensor, along: Tensor, *, kind: TensorType) -> Tiles:
    """The codes of a few columns [experts, in, out], each weight's error at the time of its rounding, and the steps."""
    steps = _ternary_scales(work.mT).mT.expand_as(work) if kind.ternary else steps
    inverse, codes, errors = _reciprocal(steps), torch.empty_like(work), torch.empty_like(work)
    for column in range(work.shape[1]):
        current = work[:, column] - (along[:, None, :column, column] @ errors[:, :column])[:, 0]
        codes[:, column] = GRIDS[kind].nearest(current * inverse[:, column])
        errors[:, column] = current - codes[:, column] * steps[:, column]
    return codes, errors, steps


def _round_tiles(
    weight: Tensor, steps: Tensor, down: Tensor, along: Tensor, tile: int, fits_scales: bool
) -> Generator[Tiles, Tiles, tuple[Tensor, Tensor]]:
    """Codes and steps by feedback on both sides. Columns are mirrored here, which makes each anti-diagonal a view."""
    rows, spare = len(weight), -len(weight) % tile
    work, steps = (pad(each.flip(1), (0, 0, 0, spare)) for each in (weight, steps))
    down, along = pad(down, (0, spare, 0, spare)), along.flip(0, 1)
    height, width = len(work) // tile, work.shape[1] // tile

    def tiles(matrix: Tensor, offset: int = 0) -> Tensor:
        return matrix.view(-1, tile, matrix.shape[1] // tile, tile).diagonal(offset, 0, 2).permute(2, 0, 1)

    carried = torch.zeros_like(work)  # the errors so far, already spread along their rows
    for offset in range(width - 1, -height, -1):
        count, top, left = len(tiles(work, offset)), max(0, -offset), max(0, offset)
        i, j, bottom, right = slice(top, top + count), slice(left, left + count), top + count, left + count
        above = down[: bottom * tile].unflatten(1, (-1, tile)).permute(1, 2, 0)[i]
        owed = above @ carried[: bottom * tile].unflatten(1, (-1, tile)).transpose(0, 1)[j]
        codes, errors, fitted = yield tiles(work, offset) - owed, tiles(steps, offset), tiles(down)[i], tiles(along)[j]
        if fits_scales:
            tiles(steps, offset).copy_(fitted)
        tiles(work, offset).copy_(codes)
        spread = errors @ along.unflatten(0, (-1, tile))[j, :, : right * tile]
        carried.unflatten(0, (-1, tile))[i, :, : right * tile] += spread
    return work[:rows].flip(1), steps[:rows].flip(1)


def _round_within_tiles(work: Tensor, steps: Tensor, down: Tensor, along: Tensor, *, kind: TensorType) -> Tiles:
    """The codes of a stack of tiles, each weight's error at the time of its rounding, and the steps. Uses up `work`."""
    steps, nearest = _ternary_scales(work).expand_as(work) if kind.ternary else steps, GRIDS[kind].nearest
    work, steps, down, along = (each.contiguous() for each in (work, steps, down, along))
    size, inverse = work.shape[1], _reciprocal(steps)
    latents = torch.empty_like(work)
    for offset in range(size - 1, -size, -1):
        current = latents.diagonal(offset, 1, 2).copy_(work.diagonal(offset, 1, 2))
        codes = nearest(current * inverse.diagonal(offset, 1, 2))
        error = torch.addcmul(current, codes, steps.diagonal(offset, 1, 2), value=-1)
        row, column, count = max(0, -offset), max(0, offset), size - abs(offset)
        work.baddbmm_((down.narrow(1, row, count) * error[..., None]).mT, along.narrow(1, column, count), alpha=-1)
    codes = nearest(latents * inverse)
    return codes, latents - codes * steps, steps


_tuned_within_tiles = Tuned("captured rounding", _round_within_tiles, captured(_round_within_tiles))
_tuned_within_strip = Tuned("captured rounding", _round_within_strip, captured(_round_within_strip))
