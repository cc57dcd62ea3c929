"""An update made ready while the engine serves, in the memory of its gradients, so that the pause is one copy."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from jobs.live.apollo import Apollo
from shared.rounding import StochasticRounding

_WEIGHTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  # on a CPU, what stays in its cache


@dataclass
class Patch:
    """Applied, it holds the old values in place of the new, and so is its own undo."""

    pieces: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # rows in the engine's memory, and their values
    applied: int = 0

    def apply(self) -> None:
        for piece in self.pieces[self.applied :]:
            _swap(*piece)
            self.applied += 1

    def undo(self) -> None:
        for piece in reversed(self.pieces[: self.applied]):
            _swap(*piece)
            self.applied -= 1


def _swap(served: Tensor, held: Tensor) -> None:
    old = served.clone()
    served.copy_(held)
    held.copy_(old)


@torch.no_grad()
def make_patch(parameters: dict[str, torch.nn.Parameter], optimizer: Apollo, seed: int) -> Patch:
    """Takes the gradients over. No weight is written."""
    optimizer.begin_step()
    device = next(iter(parameters.values())).device
    size = max(_WEIGHTS_AT_ONCE[device.type], *(math.prod(each.shape[1:]) for each in parameters.values()))
    patch, rounding = Patch(), StochasticRounding(size, seed * 1_000_003 + int(optimizer.state["steps"]), device)
    for name, parameter in parameters.items():
        if (gradient := parameter.grad) is None:
            continue
        parameter.grad, update, rows = None, optimizer.update(name, gradient), size // math.prod(parameter.shape[1:])
        tensors = parameter.detach(), gradient, update.direction, update.factor.expand_as(gradient)
        for served, held, direction, factor in zip(*(each.split(rows) for each in tensors), strict=True):
            new = served.to(torch.float32, copy=True).addcmul_(direction, factor, value=-1)
            if served.dtype == torch.bfloat16:
                rounding(new, out=held)
            else:
                held.copy_(new)
            patch.pieces.append((served, held))
    return patch
