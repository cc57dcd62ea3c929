"""Direct preference optimisation (Rafailov et al., 2023): pairs, their loss, and the reference's margins.

A pair's margin is the log-probability of its chosen answer less that of its rejected one.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jobs.sft.loss import AnswerLoss, shares_prefixes
from shared.data.examples import Example, batch_indices
from shared.data.rows import UnusableRowError
from shared.files import read_checked_json, write_checked_json
from shared.logs import logger, track
from shared.model.devices import keeping_freed_memory, upload
from shared.model.packing import Batch, common_prefix
from shared.training.checkpoints import Progress
from shared.training.distributed import all_reduce_sum, on_main_rank
from shared.training.loop import Task, Trainer

_PAIRS_AT_ONCE = 64


class Pair(NamedTuple):
    chosen: Example
    rejected: Example
    number: int = 0  # its place in its part of the data
    reference: float = 0.0  # its margin under the model that training starts from

    @property
    def trained_tokens(self) -> int:
        return self.chosen.trained_tokens + self.rejected.trained_tokens


class Pairs(Sequence[Pair]):
    """Examples that are a chosen and a rejected one in turn."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples, self.reference = examples, [0.0] * (len(examples) // 2)

    def __len__(self) -> int:
        return len(self.reference)

    def __getitem__(self, index: Any) -> Any:
        reference = self.reference[index]
        return Pair(self.examples[2 * index], self.examples[2 * index + 1], index, reference)


def as_pair(chosen: Example, rejected: Example, is_text: bool) -> list[Example]:
    """Score both from the answer in which they part. What they have in common adds nothing to their margin."""
    start = len(os.path.commonprefix([chosen.ids, rejected.ids]))
    if chosen.ids == rejected.ids:
        raise UnusableRowError("its chosen and rejected answers are the same, as far as --max-length reaches")
    if not all(start and each.is_answer[min(start, len(each.ids) - 1)] for each in (chosen, rejected)):
        raise UnusableRowError("its chosen and rejected rows differ before their answers")
    start = min(start, len(chosen.ids) - 1, len(rejected.ids) - 1)
    while not is_text and chosen.is_answer[start - 1] and rejected.is_answer[start - 1]:
        start -= 1
    return [Example(each.ids, [False] * start + each.is_answer[start:]) for each in (chosen, rejected)]


class PairBatch(NamedTuple):
    rows: Batch  # a chosen and a rejected one in turn
    numbers: Tensor  # [pairs]
    reference: Tensor  # [pairs]


class PreferenceLoss(AnswerLoss):
    beta: float

    def forward(self, batch: Any, margins_only: bool = False) -> Tensor:
        """The loss summed over the pairs, or their margins [pairs]."""
        losses, balancing = self.losses(batch.rows, by_token=True)
        rows = 2 * len(batch.numbers)  # an empty batch has a row that stands in
        chosen, rejected = batch.rows.sum_targets(losses)[:rows].view(-1, 2).T
        if margins_only:
            return rejected - chosen
        loss = -nn.functional.logsigmoid(self.beta * (rejected - chosen - batch.reference)).sum()
        return loss if balancing is None else loss + balancing[:rows].sum() / 2


def on_pairs(task: Task, beta: float) -> Task:
    """The task of `make_task`, for pairs. Both rows of one share a pass, so a flat batch holds their prompt once."""
    plain: Any = task.module
    loss, share = PreferenceLoss(plain.model, plain.compute, bool(plain.balancing)), shares_prefixes(plain.model)
    loss.beta = beta

    def as_one_row(pair: Pair) -> Example:
        """A row that takes the room of both."""
        longer = max(pair.chosen.ids, pair.rejected.ids, key=len)
        ids = pair.chosen.ids + pair.rejected.ids[common_prefix(*pair[:2]) * 7 // 8 :] if share else 2 * longer
        return Example(ids, [])

    def split(pairs: list[Pair], ranks: int) -> list[list[Pair]]:
        rows = list(map(as_one_row, pairs))
        pair_of = {id(row): pair for row, pair in zip(rows, pairs, strict=True)}
        return [[pair_of[id(row)] for row in part] for part in task.split(rows, ranks)]

    def collate(pairs: list[Pair]) -> PairBatch:
        numbers = torch.tensor([pair.number for pair in pairs], dtype=torch.int64)
        reference = torch.tensor([pair.reference for pair in pairs], dtype=torch.float32)
        rows = task.collate([example for pair in pairs for example in pair[:2]])
        return PairBatch(rows, upload(numbers, plain.compute.device), upload(reference, plain.compute.device))

    return replace(task, module=loss, split=split, collate=collate, weight=lambda _: 1)


@torch.no_grad()
def margins(trainer: Trainer, pairs: Pairs, numbers: Sequence[int]) -> list[float]:
    """The model's margin of each of these pairs, and 0 for the others. All ranks must call this."""
    found = torch.zeros(len(pairs), device=trainer.device)
    for start in track(range(0, len(numbers), _PAIRS_AT_ONCE), "The reference"):
        for batch, _ in trainer.eval_batches([pairs[number] for number in numbers[start : start + _PAIRS_AT_ONCE]]):
            found[batch.numbers] = trainer.module(batch, margins_only=True)
    all_reduce_sum(found)
    return found.tolist()


def with_reference(trainer: Trainer, parts: Sequence[Sequence[Example]], file: Path, progress: Progress) -> list[Pairs]:
    """The training, validation and held-out pairs with their reference, which is computed once and kept in `file`.

    Call it before a checkpoint is restored: the trainer's own model is then the reference, so no other is held.
    """
    settings, pairs = trainer.settings, [Pairs(part) for part in parts]
    reference = on_main_rank(lambda: read_checked_json(file).get("margins"))
    if not reference:
        logger.info("Computing the reference's log-probabilities")
        steps = range(min(settings.total_steps(len(pairs[0])), settings.steps_per_epoch(len(pairs[0]))))
        used = [
            int(at) for step in steps for at in batch_indices(step, len(pairs[0]), settings.batch_size, settings.seed)
        ]
        with keeping_freed_memory(trainer.device):
            start = time.monotonic()
            reference = [margins(trainer, pairs[0], used)]
            progress.seconds += time.monotonic() - start  # it is part of the cost of training
            reference += [margins(trainer, part, range(len(part))) for part in pairs[1:]]
        on_main_rank(lambda: write_checked_json(file, {"margins": reference}))
    for part, own in zip(pairs, reference, strict=True):
        part.reference = own
    return pairs
