"""The whole model's objective: KL to the teacher plus alpha times the hidden-state distance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from jobs.qat.batches import Batch, States
from jobs.qat.network import Linear, Network, Overrides
from shared.logs import track
from shared.model.devices import upload
from shared.model.losses import logit_chunks, relative_distance
from shared.run.checkpoints import scratch_tensor
from shared.training.distributed import all_reduce_sum


def token_kl(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher || student) for each token."""
    log_ratio = teacher_logits.log_softmax(-1).sub_(logits.log_softmax(-1))
    return log_ratio.mul_(teacher_logits.softmax(-1)).sum(-1)


def teacher_targets(teacher: Network, batches: Sequence[Batch], taps: list[int], scratch: Path) -> list[Tensor]:
    """The teacher's states at the tapped layers, before the final norm: [tap, scored token, width] by batch."""
    sizes, width = [len(taps) * len(batch.scored) for batch in batches], teacher.config.hidden_size
    parts = scratch_tensor(scratch, (sum(sizes), width), teacher.compute.dtype).split(sizes)
    targets = [part.view(len(taps), len(batch.scored), width) for batch, part in zip(batches, parts, strict=True)]
    states = States(teacher, batches, scratch)
    for layer in track(range(teacher.depth), "Caching the teacher's targets"):
        states.advance_to(layer + 1)
        if layer in taps:
            for batch, target in zip(batches, targets, strict=True):
                target[taps.index(layer)] = batch.at_scored(states[batch])
    return targets


def mean_over_answers(total: Callable[[Batch], Tensor], batches: Sequence[Batch]) -> float:
    """The same on every rank, so that all keep the same states."""
    all_reduce_sum(summed := torch.stack([total(batch) for batch in batches]).sum())
    return summed.item() / sum(batch.answer_tokens for batch in batches)


@dataclass(frozen=True)
class Objective:
    teacher: Network
    student: Network
    targets: dict[Batch, Tensor]
    taps: list[int]
    alpha: float
    recompute: bool

    def total(self, batch: Batch, states: States, overrides: Overrides | None = None) -> Tensor:
        """The sum over a batch's answer tokens. Taps before `states.layer` are constants, and are left out."""
        outputs = self.student.run_from(states.layer, states[batch], self.taps, overrides, self.recompute)
        hidden = {layer: batch.at_scored(output) for layer, output in outputs.items()}
        targets = dict(zip(self.taps, upload(self.targets[batch], self.student.compute.device), strict=True))
        total = self._kl(hidden[self.taps[-1]], targets[self.taps[-1]], overrides)
        for layer in hidden if self.alpha else ():
            total = total + self.alpha / len(self.taps) * relative_distance(hidden[layer], targets[layer]).sum()
        return total

    def _kl(self, hidden: Tensor, target: Tensor, overrides: Overrides | None) -> Tensor:
        """The summed KL. Each chunk's gradient is taken as far as the head's input at once, so no logits are kept."""
        cuts: list[tuple[Tensor, Tensor]] = []

        def cut(_: str, __: int, x: Tensor, linear: Linear) -> Tensor:
            cuts.append((x, x.detach().requires_grad_(x.requires_grad)))
            return linear(cuts[-1][1])

        total = 0 * hidden.sum()  # a rank without rows needs a gradient too
        for part in logit_chunks(len(hidden), self.student.head):
            kl = token_kl(self.student.logits(hidden[part], overrides, cut), self.teacher.logits(target[part])).sum()
            total = total + kl.detach()
            if kl.requires_grad:
                x, leaf = cuts.pop()
                total = total + (torch.autograd.grad(kl, leaf)[0] * (x - x.detach())).sum()
        return total

    @torch.no_grad()
    def mean(self, batches: Sequence[Batch], states: States, overrides: Overrides | None = None) -> float:
        return mean_over_answers(lambda batch: self.total(batch, states, overrides), batches)
