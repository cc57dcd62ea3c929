"""A student's tensors as parameters that an optimiser can move.

Codes get their gradients by the straight-through estimator (Bengio et al., 2013).
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from jobs.qat.gguf import codecs
from jobs.qat.gguf.codecs import Quantised
from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.grids import GRIDS, Grid
from jobs.qat.gguf.layout import Slot
from jobs.qat.models import Student
from shared.model.devices import upload
from shared.training.distributed import all_reduce_sum

_LATENT_MARGIN = 0.5  # keeps a latent within one code's width of a threshold, so that it can always come back


class _StraightThrough(torch.autograd.Function):
    """Rounds to a code going forward, and passes the gradient back as if it had not."""

    @staticmethod
    def forward(ctx: object, latent: Tensor, grid: Grid) -> Tensor:
        return grid.nearest(latent)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Trainable:
    """Scales and norm gains, and the codes of those matrices that are given latents.

    Each block's scale and each gain is trained as the logarithm of a factor, and latents in units of their scale, so
    one learning rate for each suits every model. Codes without latents stay packed.
    """

    def __init__(self, student: Student, slots: Iterable[Slot], latents: dict[str, Tensor] | None = None) -> None:
        self._student = student
        self._start = {slot.name: student.tensors[slot.name] for slot in slots}
        self.factors = {}
        for name, packed in self._start.items():
            blocks = len(packed.data), packed.shape[-1] // packed.type.group, 1
            shape = blocks if packed.type in GRIDS else packed.shape
            self.factors[name] = torch.zeros(shape, device=student.compute.device, requires_grad=True)
        self.latents = {name: latent.float().requires_grad_() for name, latent in (latents or {}).items()}

    def _packed_start(self, name: str) -> Packed:
        return replace(self._start[name], data=upload(self._start[name].data, self._student.compute.device))

    def _weight(self, name: str) -> Tensor:
        packed, factors = self._packed_start(name), self.factors[name].exp()
        if packed.type not in GRIDS:
            return codecs.decode(packed) * factors
        codes, scales, offsets = codecs.unpack(packed)
        if name in self.latents:
            codes = _StraightThrough.apply(self.latents[name], GRIDS[packed.type])
        factors = factors.repeat_interleave(scales.shape[1] // factors.shape[1], 1)
        return Quantised(codes, scales * factors, None if offsets is None else offsets * factors).weight()

    @property
    def overrides(self) -> dict[str, Callable[[], Tensor]]:
        return {name: lambda name=name: self._weight(name) for name in self.factors}  # type: ignore[misc]

    def optimizer(self, lr: float, code_lr: float) -> torch.optim.Optimizer:
        groups = [
            {"params": list(self.factors.values()), "peak_lr": lr},
            {"params": list(self.latents.values()), "peak_lr": code_lr},
        ]
        # Gradients here can be as small as 1e-10, where Adam's usual epsilon would stall it.
        return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)

    def step(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        """Apply the gradients of all ranks at this share of the peak learning rates."""
        gradients = []
        for each in (*self.factors.values(), *self.latents.values()):
            if each.grad is None:  # a rank without answer tokens skips the head, and all must sum the same tensors
                each.grad = torch.zeros_like(each)
            gradients.append(each.grad)
        all_reduce_sum(*gradients)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate
        optimizer.step()
        optimizer.zero_grad()
        for name, latent in self.latents.items():
            grid = GRIDS[self._start[name].type]
            latent.detach().clamp_(grid.lowest - _LATENT_MARGIN, grid.highest + _LATENT_MARGIN)

    @torch.no_grad()
    def packed(self) -> dict[str, Tensor]:
        """The present state as the bytes of each tensor."""
        data = {}
        for name, factors in self.factors.items():
            packed = self._packed_start(name)
            if name in self.latents:
                packed = codecs.with_codes(packed, GRIDS[packed.type].nearest(self.latents[name]))
            if packed.type in GRIDS:
                data[name] = codecs.rescaled(packed, factors.exp()).data
            else:
                data[name] = codecs.encode(self._weight(name), packed.type).data
        return data


def schedule(step: int, steps: int) -> float:
    """A short warm-up, then a straight line down to zero."""
    return min((step + 1) / max(1, steps // 20), 1 - step / steps)
