"""Greedy coordinate descent on the codes of a ternary matrix: single flips, each of which lowers the cost.

The cost is that of rounding.py: trace(G E H E^T) for an error E. Flips finish what rounding began. They also suit
a trained student, where rounding afresh throws its training away and gradient steps flip no code, or flip by noise.
"""

from torch import Tensor

from jobs.qat.gguf.codecs import Quantised
from shared.model.devices import tf32

_ROUNDS = 32  # each flips at most one code in a row
_INSIDE = 0.499


def descend(start: Quantised, wanted: Tensor, input_hessian: Tensor, output_fisher: Tensor) -> Tensor:
    """Latents that round to the new codes. Each lies as near to a threshold as its code is to being worth a flip."""
    codes, scales = start.codes.float().flatten(1).clone(), start.scales.expand(start.codes.shape).flatten(1)
    with tf32(codes.device):
        slope = output_fisher @ (codes * scales - wanted) @ input_hessian
    curvature = output_fisher.diagonal()[:, None] * input_hessian.diagonal() * scales.square()
    for _ in range(_ROUNDS):
        pull = -slope * scales
        moves = (codes + pull.sign()).clamp_(-1, 1).sub_(codes)
        gains, columns = (2 * pull - curvature * moves).mul_(moves).max(1)
        rows = gains.argsort(descending=True, stable=True)[: int((gains > 0).sum())]
        if not len(rows):
            break
        columns = columns[rows]
        changes = moves[rows, columns] * scales[rows, columns]
        # Flips interfere with each other, so only the leading ones that gain the most together are made.
        between = changes[:, None] * changes * output_fisher[rows][:, rows] * input_hessian[columns][:, columns]
        count = int((gains[rows] - 2 * between.tril(-1).sum(1)).cumsum(0).argmax()) + 1
        rows, columns, changes = rows[:count], columns[:count], changes[:count]
        codes[rows, columns] += moves[rows, columns]
        slope.addmm_(output_fisher[:, rows], changes[:, None] * input_hessian[columns])
    lean = (-slope * scales / curvature).nan_to_num(0, 0, 0).clamp(-_INSIDE, _INSIDE)
    return (codes + lean).view(start.codes.shape)
