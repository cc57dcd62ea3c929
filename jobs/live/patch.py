"""An update as the XOR of old and new weights, computed in the gradients' memory while the engine still serves.

Applying it takes one pass over the weights, which keeps the pause short. Applying it again undoes it bit for bit.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from jobs.live import kernels
from jobs.live.apollo import WEIGHTS_AT_ONCE, Apollo
from shared.model.tuning import Tuned, compiled
from shared.training.rounding import RoundingNoise, round_stochastically

_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


@dataclass
class Patch:
    flips: dict[torch.nn.Parameter, Tensor] = field(default_factory=dict)  # old XOR new, as integers
    chunks: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # rows of the served weights and of `flips`
    applied: int = 0  # how many chunks, so that an interrupted write can be undone

    @contextmanager
    def previewed(self) -> Iterator[None]:
        """Give the trainer's parameters the new weights, in the memory of the flips. The engine's stay as they are."""
        served = {parameter: parameter.data for parameter in self.flips}
        for parameter, flips in self.flips.items():
            parameter.data = flips.bitwise_xor_(served[parameter].view(flips.dtype)).view(parameter.dtype)
        try:
            yield
        finally:
            for parameter, flips in self.flips.items():
                parameter.data = served[parameter]
                flips.bitwise_xor_(served[parameter].view(flips.dtype))

    def apply(self) -> None:
        for served, flips in self.chunks[self.applied :]:
            served.bitwise_xor_(flips)
            self.applied += 1

    def undo(self) -> None:
        for served, flips in reversed(self.chunks[: self.applied]):
            served.bitwise_xor_(flips)
            self.applied -= 1


def _flips(weight: Tensor, direction: Tensor, factor: Tensor, noise: Tensor) -> Tensor:
    """The bits in which `weight` differs from itself less `direction` x `factor`."""
    new = weight.to(torch.float32, copy=True).addcmul_(direction.float(), factor, value=-1)
    if weight.dtype == torch.bfloat16:
        new = round_stochastically(new, noise)
    return new.view(_BITS[weight.dtype]).bitwise_xor_(weight.view(_BITS[weight.dtype]))


_FLIPS = Tuned("fused optimiser", _flips, compiled(_flips))
_FLIPS_IN_C = Tuned("fused optimiser", _flips, kernels.flips)


@torch.no_grad()
def make_patch(parameters: dict[str, torch.nn.Parameter], optimizer: Apollo) -> Patch:
    """Take an optimiser step into a patch. It uses up the gradients, and writes no weight."""
    optimizer.state["steps"] += 1
    device = next(iter(parameters.values())).device
    size = max(WEIGHTS_AT_ONCE[device.type], *(math.prod(each.shape[1:]) for each in parameters.values()))
    noise = RoundingNoise(size, optimizer.seed * 1_000_003 + optimizer.steps, device)
    patch = Patch()
    for name, parameter in parameters.items():
        gradient = parameter.grad
        if gradient is None:
            continue
        parameter.grad = None
        directions, factors = optimizer.update(name, gradient)
        bits = _BITS[parameter.dtype]
        flips = _FLIPS_IN_C.anywhere if optimizer.compile and kernels.takes(parameter, directions) else _FLIPS
        rows = size // math.prod(parameter.shape[1:])
        tensors = parameter.detach(), gradient.view(bits), directions, factors.expand_as(gradient)
        for served, out, direction, factor in zip(*(each.split(rows) for each in tensors), strict=True):
            patch.chunks.append((served.view(bits), out.copy_(flips(served, direction, factor, noise.like(served)))))
        patch.flips[parameter] = gradient.view(bits)
    return patch
