"""APOLLO (Zhu et al., 2024, arXiv 2412.05270): scale the raw gradient by what Adam does to a random projection of it.

For a gradient G [n, m] with n >= m, and a random P [m, rank], let R = G P and N = Adam's step for R. Row j of G is
scaled by |N_j| / |R_j|; APOLLO-Mini has rank 1, and one such factor for the whole matrix. The scaled gradient's norm
may grow by 1% a step. As in apollo-torch 1.0.3, and unlike the paper, the bias correction is part of the learning rate.

The paper's P is Gaussian. A CountSketch (Charikar et al., 2002) estimates norms as well, with one addition for each
weight in place of `rank` products: its row i has a random sign in column i mod rank, and zeros elsewhere.
"""

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from jobs.live.settings import LiveSettings
from shared.model.tuning import Tuned, compiled

WEIGHTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  # upcast to fp32 together; on a CPU, what stays in its cache
_BETAS, _EPSILON = (0.9, 0.999), 1e-6
_REDRAW_EVERY = 200
_GROWTH_LIMIT = 1.01
_MINI_SCALE = 128


class Apollo:
    def __init__(self, parameters: Mapping[str, Tensor], settings: LiveSettings) -> None:
        self.lr, self.seed = settings.lr, settings.seed
        self._mini, self._is_gaussian = settings.optimizer == "apollo-mini", settings.projection == "gaussian"
        self._rank = 1 if self._mini else settings.rank
        self.state = {"steps": torch.zeros((), dtype=torch.int64)}
        for name, parameter in parameters.items():
            shape = (max(parameter.shape), self._rank) if self._projects(parameter) else parameter.shape
            for key, size in (("mean", shape), ("square", shape), ("norm", ())):
                self.state[f"{name}/{key}"] = torch.zeros(size, device=parameter.device)
        self.nbytes = sum(tensor.nbytes for tensor in self.state.values())

    @property
    def steps(self) -> int:
        return int(self.state["steps"])

    def _projects(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and min(tensor.shape) > self._rank

    def projection(self, name: str, width: int, device: torch.device) -> Tensor:
        """P [width, rank], or a sketch's signs [width]. It is drawn anew from its seed, and so is no state."""
        seed = zlib.crc32(f"{self.seed} {name} {(self.steps - 1) // _REDRAW_EVERY}".encode())
        generator = torch.Generator(device).manual_seed(seed)
        if self._is_gaussian:
            return torch.randn(width, self._rank, generator=generator, device=device) / math.sqrt(self._rank)
        return 2.0 * torch.randint(2, (width,), generator=generator, device=device) - 1

    def _adam(self, name: str, gradient: Tensor) -> Tensor:
        """Update the two moments, and return Adam's step without bias correction, in the shape of `gradient`."""
        exp_avg, exp_avg_sq = self.state[f"{name}/mean"], self.state[f"{name}/square"]
        exp_avg.lerp_(gradient, 1 - _BETAS[0])
        exp_avg_sq.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        denominator = exp_avg_sq.rsqrt().reciprocal_().add_(_EPSILON)  # on some CPUs, sqrt is several times slower
        return torch.div(exp_avg, denominator, out=denominator)

    def update(self, name: str, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return a direction in the shape of `gradient`, and a factor that broadcasts to it.

        The new weight is the old one less their product, which the caller takes in chunks. Small tensors get Adam.
        """
        step_size = self.lr * math.sqrt(1 - _BETAS[1] ** self.steps) / (1 - _BETAS[0] ** self.steps)
        if not self._projects(gradient):
            direction = self._adam(name, gradient.float())
            return direction, direction.new_full((), step_size)
        tall = gradient.shape[0] >= gradient.shape[1]
        channels = gradient if tall else gradient.T  # [n, m]
        projection = self.projection(name, channels.shape[1], gradient.device)
        chunks = channels.split(max(1, WEIGHTS_AT_ONCE[channels.device.type] // channels.shape[1]))
        parts = zip(*(_PROJECT[tall](chunk, projection, self._rank) for chunk in chunks), strict=True)
        projected, channel_norms = map(torch.cat, parts)
        dim = (0, 1) if self._mini else 1
        scale = self._adam(name, projected).norm(dim=dim) / (projected.norm(dim=dim) + 1e-8)
        norm = (scale * channel_norms).norm()
        previous = self.state[f"{name}/norm"]
        # After a gradient of zero, the limit would hold the tensor still for good.
        shrink = torch.where((previous > 0) & (norm > _GROWTH_LIMIT * previous), _GROWTH_LIMIT * previous / norm, 1)
        previous.copy_(norm * shrink)
        factor = scale * shrink * step_size * math.sqrt(_MINI_SCALE if self._mini else 1)
        return gradient, factor.reshape(-1, 1) if tall else factor.reshape(1, -1)


def _project(channels: Tensor, projection: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """`channels` [n, m] times P, and the channels' norms [n], in fp32."""
    upcast = channels.to(torch.float32, copy=True)
    if projection.ndim == 2:
        projected = upcast @ projection
    else:
        whole = upcast.shape[1] // rank * rank
        projected = upcast.mul_(projection)[:, :whole].unflatten(1, (-1, rank)).sum(1)
        if whole < upcast.shape[1]:
            projected[:, : upcast.shape[1] - whole] += upcast[:, whole:]
    return projected, upcast.square_().sum(1).sqrt_()


# One for each layout of the channels, so that both are compared with the plain code.
_PROJECT = [Tuned("fused optimiser", _project, compiled(_project)) for _ in range(2)]
