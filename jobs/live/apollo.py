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
from functools import partial

import torch
from torch import Tensor

from jobs.live import kernels
from jobs.live.settings import LiveSettings
from shared.model.tuning import Tuned, compiled

WEIGHTS_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}  # upcast to fp32 together; on a CPU, what stays in its cache
_BETAS, _EPSILON = (0.9, 0.999), 1e-6
_REDRAW_EVERY = 200
_GROWTH_LIMIT = 1.01
_MINI_SCALE = 128


class Apollo:
    def __init__(self, parameters: Mapping[str, Tensor], settings: LiveSettings) -> None:
        self.lr, self.seed, self.compile = settings.lr, settings.seed, settings.compile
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

    def update(self, name: str, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return a direction in the shape of `gradient`, and a factor that broadcasts to it.

        The new weight is the old one less their product, which the caller takes in chunks. Small tensors get Adam.
        """
        step_size = self.lr * math.sqrt(1 - _BETAS[1] ** self.steps) / (1 - _BETAS[0] ** self.steps)
        exp_avg, exp_avg_sq, last_norm = (self.state[f"{name}/{key}"] for key in ("mean", "square", "norm"))
        if not self._projects(gradient):
            direction = _adam(gradient.float(), exp_avg, exp_avg_sq)
            return direction, direction.new_full((), step_size)
        dim = int(gradient.shape[0] >= gradient.shape[1])  # along a channel
        projection = self.projection(name, gradient.shape[dim], gradient.device)
        in_c = self.compile and not self._is_gaussian and kernels.takes(gradient)
        measure = _NORMS_IN_C[dim].anywhere if in_c else _NORMS[dim]
        channels = max(1, WEIGHTS_AT_ONCE[gradient.device.type] // len(projection))
        chunks = zip(
            gradient.split(channels, 1 - dim), exp_avg.split(channels), exp_avg_sq.split(channels), strict=True
        )
        norms = torch.cat([measure(chunk, projection, *moments, dim) for chunk, *moments in chunks])
        adam_norms, projected_norms, _ = norms.norm(dim=0) if self._mini else norms.T
        scale = adam_norms / (projected_norms + 1e-8)
        norm = (scale * norms[:, 2]).norm()
        # After a gradient of zero, the limit would hold the tensor still for good.
        shrink = torch.where((last_norm > 0) & (norm > _GROWTH_LIMIT * last_norm), _GROWTH_LIMIT * last_norm / norm, 1)
        last_norm.copy_(norm * shrink)
        factor = scale * (shrink * (step_size * math.sqrt(_MINI_SCALE if self._mini else 1)))
        return gradient, factor.reshape(-1, 1) if dim else factor.reshape(1, -1)


def _adam(gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
    """Update the two moments, and return Adam's step without bias correction."""
    exp_avg.lerp_(gradient, 1 - _BETAS[0])
    exp_avg_sq.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
    return exp_avg / exp_avg_sq.sqrt().add_(_EPSILON)


def _norms(gradient: Tensor, projection: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, dim: int) -> Tensor:
    """Project the channels, which lie along `dim`, and update their moments [n, rank].

    Returns [n, 3]: the norms of each channel's Adam step, of its projection, and of itself.
    """
    channels, rank = (gradient if dim else gradient.T).to(torch.float32, copy=True), exp_avg.shape[1]
    if projection.ndim == 2:
        projected = channels @ projection
    else:
        whole = len(projection) // rank * rank
        projected = channels.mul_(projection)[:, :whole].unflatten(1, (-1, rank)).sum(1)
        projected[:, : len(projection) - whole] += channels[:, whole:]
    step = _adam(projected, exp_avg, exp_avg_sq)
    return torch.stack([step.norm(dim=1), projected.norm(dim=1), channels.square_().sum(1).sqrt_()], 1)


# One for each layout of the channels, so that both are compared with the plain code.
_NORMS = [Tuned("fused optimiser", _norms, compiled(_norms)) for _ in range(2)]
_NORMS_IN_C = [
    Tuned("fused optimiser", _norms, partial(kernels.sketch_norms, adam=(*_BETAS, _EPSILON))) for _ in range(2)
]
