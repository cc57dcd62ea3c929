"""What each type would cost a matrix in KL, and the choice of types that costs least within a file's size."""

import heapq

import torch
from torch import Tensor

from jobs.qat.gguf.codecs import row_chunks
from jobs.qat.gguf.container import Spec, tensor_bytes
from jobs.qat.gguf.grids import GRIDS
from jobs.qat.gguf.layout import Slot
from jobs.qat.gguf.types import ERRORS, TensorType, candidates
from jobs.qat.network import Network
from jobs.qat.training.rounding import add_outer_products, damped, damped_fisher, damped_hessian, symmetric
from shared.model.devices import tf32
from shared.training.distributed import all_reduce_sum

# On a CPU, llama.cpp rounds a matrix's inputs to 8 bits, with one scale for as many as the type has in a block.
_LARGE_BLOCK, _INPUT_LEVELS = 256, 127


class Curvature:
    """Sums over tokens for one matrix with inputs x and gradients g at its outputs."""

    def __init__(self, slot: Slot, device: torch.device, two_sided: bool, priced: bool) -> None:
        self.slot = slot
        rows, width = slot.shape[-2] * two_sided, slot.width * priced
        self.fisher = torch.zeros(rows, rows, device=device)  # g g^T
        self.hessian = torch.zeros(slot.experts or 1, width, width, device=device)  # |g|^2 x x^T
        self.input_noise = torch.zeros(width // _LARGE_BLOCK, device=device)  # |g|^2 times the variance of x's rounding

    def add(self, x: Tensor, g: Tensor, expert: int = 0, length: int = 0) -> None:
        """Add tokens [tokens, width], which lie in rows of `length` unless they are routed or picked."""
        energy = g.square().sum(-1, keepdim=True)
        if len(self.input_noise) and x.shape[1] % _LARGE_BLOCK == 0:
            steps = x.unflatten(1, (-1, _LARGE_BLOCK)).abs().amax(-1) / _INPUT_LEVELS
            self.input_noise += (energy * steps.square()).sum(0) / 12
        if self.fisher.numel():
            # Position 0 is an attention sink, whose norm can be a thousand times the others'.
            g, energy[::length] = g.unflatten(0, (-1, length))[:, 1:].flatten(0, 1), 0
            add_outer_products(self.fisher, g)
        if self.hessian.numel():
            add_outer_products(self.hessian[expert], x, energy)

    def add_look_ups(self, g: Tensor) -> None:
        """Add the gradients [tokens, width] at rows of the embedding."""
        add_outer_products(self.hessian[0], g)

    def finish(self) -> None:
        self.fisher, self.hessian = symmetric(self.fisher), symmetric(self.hessian)
        all_reduce_sum(*(each for each in (self.fisher, self.hessian, self.input_noise) if each.numel()))

    def prices(self, teacher: Network) -> Tensor:
        """The KL of a relative squared error of 1 with feedback and without, and that of the inputs' rounding.

        Feedback leaves the geometric means of the eigenvalues of G and H, and plain rounding those of the diagonals.
        """
        slot, experts = self.slot, len(self.hessian)
        if self.fisher.numel():
            weight, fisher = teacher.rows(slot), self.fisher / self.fisher.trace().clamp_min(1e-30)
            with tf32(weight.device):
                squares, reach = weight.square().sum(), (fisher @ weight * weight).sum(0)
            hessian = damped_hessian(self.hessian)
            means = _geometric_mean(hessian) * _geometric_mean(damped_fisher(fisher))
        else:
            parts = [teacher.rows(slot, rows).square().sum(0) for rows in row_chunks(slot.shape, 2**26)]
            by_column = torch.stack(parts).sum(0) / experts
            squares, reach = by_column.sum(), by_column / slot.shape[-2]
            hessian = damped(self.hessian, 0.1 if slot.experts else 0.03)
            means = _geometric_mean(hessian) / slot.shape[-2]
        plain = hessian.diagonal(0, 1, 2).log().mean(1).exp().sum() / slot.shape[-2]
        blocks = reach[: len(self.input_noise) * _LARGE_BLOCK].view(-1, _LARGE_BLOCK).sum(1)
        return torch.stack([squares * means.sum(), squares * plain, blocks @ self.input_noise]) / 2


def _geometric_mean(matrix: Tensor) -> Tensor:
    """Of the eigenvalues of each positive definite matrix."""
    return torch.linalg.cholesky(matrix).diagonal(0, -2, -1).log().mean(-1).mul(2).exp()


def expected_kl(kind: TensorType, prices: list[float], is_solved: bool) -> float:
    with_feedback, plain, inputs = prices
    price = with_feedback if is_solved and kind in GRIDS else plain
    return (price + 1e-20) * ERRORS[kind] + inputs * (kind.group == _LARGE_BLOCK)


def choose_types(
    slots: list[Slot], statistics: dict[str, Tensor], solved: frozenset[str], room: int
) -> dict[str, TensorType]:
    """Start each tensor in its smallest type, and take the step that gains most for a byte while any fits in `room`."""
    options = {}
    for slot in slots:
        prices = statistics[f"prices/{slot.name}"].tolist()
        options[slot.name] = {
            kind: (tensor_bytes(Spec(kind, slot.shape)), expected_kl(kind, prices, slot.name in solved))
            for kind in candidates(slot.width, slot.role == "table")
        }
    chosen = {name: min(own, key=own.__getitem__) for name, own in options.items()}
    room -= sum(options[name][kind][0] for name, kind in chosen.items())

    def steps_from(name: str) -> list[tuple[float, str, int, int]]:
        size, kl = options[name][chosen[name]]
        better = ((kind, each) for kind, each in options[name].items() if each[1] < kl and each[0] >= size)
        return [((each[1] - kl) / max(each[0] - size, 1e-9), name, chosen[name].id, kind.id) for kind, each in better]

    steps = sorted(step for name in options for step in steps_from(name))
    while steps:
        _, name, old, new = heapq.heappop(steps)
        kind = next(kind for kind in options[name] if kind.id == new)
        extra = options[name][kind][0] - options[name][chosen[name]][0]
        if chosen[name].id == old and extra <= room:
            chosen[name], room = kind, room - extra
            for step in steps_from(name):
                heapq.heappush(steps, step)
    return chosen
