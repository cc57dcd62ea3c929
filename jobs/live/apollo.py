"""APOLLO (arXiv 2412.05270): Adam's moments in a random projection say how to scale the raw gradient."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from jobs.live.settings import LiveSettings

WEIGHTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  # widened to fp32 together; on a CPU, what stays in its cache
_BETAS, _EPSILON = (0.9, 0.999), 1e-6
_REDRAW_EVERY = 200
_GROWTH_LIMIT = 1.01
_MINI_SCALE = 128


@dataclass(frozen=True)
class Update:
    """A tensor's new value is the old one less `direction` x `factor`. The product is left to be taken in parts."""

    direction: Tensor
    factor: Tensor  # broadcasts to it


class Apollo:
    def __init__(self, parameters: Mapping[str, Tensor], settings: LiveSettings) -> None:
        self._mini, self._lr, self._seed = settings.optimizer == "apollo-mini", settings.lr, settings.seed
        self._rank = 1 if self._mini else settings.rank
        self.state: dict[str, Tensor] = {"steps": torch.zeros((), dtype=torch.int64)}
        for name, parameter in parameters.items():
            shape = (max(parameter.shape), self._rank) if self._projects(parameter) else parameter.shape
            for key, size in (("mean", shape), ("square", shape), ("norm", ())):
                self.state[f"{name}/{key}"] = torch.zeros(size, device=parameter.device)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())

    def _projects(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and min(tensor.shape) > self._rank

    def projection(self, name: str, width: int, device: torch.device) -> Tensor:
        """Drawn again from its seed whenever it is needed, so it is no part of the state."""
        seed = zlib.crc32(f"{self._seed} {name} {(int(self.state['steps']) - 1) // _REDRAW_EVERY}".encode())
        generator = torch.Generator(device).manual_seed(seed)
        return torch.randn(width, self._rank, generator=generator, device=device) / math.sqrt(self._rank)

    def begin_step(self) -> None:
        self.state["steps"] += 1

    def _normalised(self, name: str, gradient: Tensor) -> Tensor:
        mean, square = self.state[f"{name}/mean"], self.state[f"{name}/square"]
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        return mean / square.sqrt().add_(_EPSILON)

    def update(self, name: str, gradient: Tensor) -> Update:
        step = int(self.state["steps"])
        rate = self._lr * math.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step)
        if not self._projects(gradient):
            direction = self._normalised(name, gradient.float())
            return Update(direction, direction.new_full((), rate))
        tall = gradient.shape[0] >= gradient.shape[1]
        channels = gradient if tall else gradient.T
        projection, parts, squares = self.projection(name, channels.shape[1], gradient.device), [], []
        pieces = channels.split(max(1, WEIGHTS_AT_ONCE[gradient.device.type] // channels.shape[1]))
        room = torch.empty_like(pieces[0], dtype=torch.float32)  # fresh memory for each would cost more than the sums
        for piece in pieces:
            part = room[: len(piece)].copy_(piece)
            parts.append(part @ projection)
            squares.append(part.square_().sum(1))
        projected = torch.cat(parts)
        across = (0, 1) if self._mini else 1
        scale = self._normalised(name, projected).norm(dim=across) / (projected.norm(dim=across) + 1e-8)
        norm, previous = (scale * torch.cat(squares).sqrt()).norm(), self.state[f"{name}/norm"]
        # After a gradient of zero, the limit would hold the tensor still for good.
        shrink = torch.where((previous > 0) & (norm > _GROWTH_LIMIT * previous), _GROWTH_LIMIT * previous / norm, 1)
        previous.copy_(norm * shrink)
        factor = scale * shrink * rate * math.sqrt(_MINI_SCALE if self._mini else 1)
        return Update(gradient, factor.reshape(-1, 1) if tall else factor.reshape(1, -1))
