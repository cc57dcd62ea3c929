"""Stochastic rounding to bf16 (Gupta et al., 2015). Rounding to nearest would lose nine tenths of a small step."""

import torch
from torch import Tensor

_VALUES_AT_ONCE = _OFFSETS = 2**18


class RoundingNoise:
    """Uniform noise for the 16 bits that rounding drops, for up to `size` values at a time."""

    def __init__(self, size: int, seed: int, device: torch.device) -> None:
        # Drawing for every weight would take longer than all the rest. A random window on one draw is as fair.
        self._offsets = torch.Generator().manual_seed(seed)
        generator = torch.Generator(device).manual_seed(seed)
        self._noise = torch.randint(2**16, (size + _OFFSETS,), generator=generator, device=device, dtype=torch.int32)

    def like(self, values: Tensor) -> Tensor:
        start = int(torch.randint(_OFFSETS, (), generator=self._offsets))
        return self._noise[start : start + values.numel()].view_as(values)


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """fp32 `values`, which are overwritten, in bf16 and without bias."""
    return values.view(torch.int32).add_(noise).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


def to_bf16(tensor: Tensor, seed: int) -> Tensor:
    """Round a tensor stochastically. Values that bf16 holds exactly stay as they are."""
    out = torch.empty(tensor.shape, dtype=torch.bfloat16, device=tensor.device)
    noise = RoundingNoise(_VALUES_AT_ONCE, seed, tensor.device)
    chunks = tensor.detach().flatten().split(_VALUES_AT_ONCE)
    for values, part in zip(chunks, out.view(-1).split(_VALUES_AT_ONCE), strict=True):
        part.copy_(round_stochastically(values.to(torch.float32, copy=True), noise.like(values)))
    return out
