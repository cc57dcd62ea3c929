"""Scoring students against the teacher, on the device and from their decoded weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from jobs.qat.batches import Batch, States
from jobs.qat.network import Network
from jobs.qat.settings import spaced_layers
from shared.logs import track
from shared.model.losses import logit_chunks, relative_distance

HEAD_BYTES = 2**31


@dataclass(frozen=True)
class Scores:
    """A student against the teacher, over answer tokens."""

    kl: float
    kl_p99: float
    agreement: float  # of the top tokens
    distances: list[float]  # the mean relative hidden-state distance after each layer

    def figures(self) -> dict[str, float]:
        return {"kl": self.kl, "kl_p99": self.kl_p99, "agreement": self.agreement}

    def metrics(self, distance_layers: int, alpha: float) -> dict[str, float]:
        taps = spaced_layers(len(self.distances), distance_layers)
        distance = sum(self.distances[layer] for layer in taps) / len(taps)
        return self.figures() | {"distance": distance, "objective": self.kl + alpha * distance}


@torch.no_grad()
def evaluate(
    teacher: Network, students: Mapping[str, Network], parts: Mapping[str, list[Batch]], scratch: Path, label: str
) -> dict[str, dict[str, Scores]]:
    """Score all students on each part of the data, in one pass over the teacher's layers."""
    batches = [batch for own in parts.values() for batch in own]
    targets = States(teacher, batches, scratch)
    states = {name: States(student, batches, scratch) for name, student in students.items()}
    distances = torch.zeros(len(parts), len(students), teacher.depth, device=teacher.compute.device)
    for layer in track(range(teacher.depth), label):
        targets.advance_to(layer + 1)
        for number, own in enumerate(states.values()):
            own.advance_to(layer + 1)
            for total, rows in zip(distances[:, number, layer], parts.values(), strict=True):
                total += sum(batch.at_scored(relative_distance(own[batch], targets[batch])).sum() for batch in rows)

    # Students whose heads fit side by side share the teacher's logits.
    names, together = list(students), max(1, HEAD_BYTES // teacher.head.nbytes)
    scores: dict[str, dict[str, Scores]] = {part: {} for part in parts}
    for group in (names[start : start + together] for start in range(0, len(names), together)):
        for totals, (part, own_batches) in zip(distances, parts.items(), strict=True):
            figures = _compare_logits(targets, [states[name] for name in group], own_batches)
            for name, (kl, agrees) in zip(group, figures, strict=True):
                means = (totals[names.index(name)] / len(kl)).tolist()
                scores[part][name] = Scores(kl.mean().item(), kl.quantile(0.99).item(), agrees.mean().item(), means)
        for name in group:
            students[name].release_head()
    teacher.release_head()
    return scores


def _compare_logits(targets: States, students: list[States], batches: list[Batch]) -> Tensor:
    """[student, 2, token]: the KL from the teacher, and whether both rank the same token first."""
    teacher, parts = targets.network, []
    for batch in batches:
        target, hidden = batch.at_scored(targets[batch]), [batch.at_scored(each[batch]) for each in students]
        for chunk in logit_chunks(len(target), teacher.head):
            logprobs, figures = teacher.logits(target[chunk]).log_softmax(-1), []
            probs, first = logprobs.exp(), logprobs.max(-1).indices
            for states, own in zip(students, hidden, strict=True):
                logits = states.network.logits(own[chunk])
                kl = logits.log_softmax(-1).neg_().add_(logprobs).mul_(probs).sum(-1)
                figures.append(torch.stack([kl, logits.max(-1).indices == first]))
            parts.append(torch.stack(figures))
    return torch.cat(parts, -1)
