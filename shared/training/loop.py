"""Steps, evaluations and checkpoints. A job brings the module and says how rows become its batches."""

import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shared.data.examples import batch_indices
from shared.errors import Interrupted, defer_signals
from shared.logs import logger, track
from shared.model.devices import Compute, keeping_freed_memory
from shared.run.report import Check
from shared.run.run import Run
from shared.training.checkpoints import Checkpoints, Progress
from shared.training.distributed import all_reduce_sum, any_rank, get_rank, parallelize, world_size
from shared.training.settings import TrainingSettings

_READ_EVERY = {"cpu": 1, "cuda": 10}  # steps; reading a loss waits for the GPU
_EVAL_ROWS_AT_ONCE = 256
_EVALUATIONS_WITH_PATIENCE = 20


@dataclass(frozen=True)
class Task:
    """What a job gives the loop: a module, and how rows become its batches."""

    module: nn.Module  # takes a batch, and returns its loss summed over the trained tokens
    blocks: Sequence[nn.Module]  # what FSDP gathers one at a time
    # split(rows, ranks) gives the rows of each forward pass. The number of passes is a multiple of `ranks`.
    split: Callable[[list[Any], int], list[list[Any]]]
    collate: Callable[[list[Any]], Any]  # must take an empty list too
    # draw(example, step) gives the row to use, where that is random. `step` is None in evaluation.
    draw: Callable[[Any, int | None], Any] = lambda example, _: example
    weight: Callable[[Any], float] = lambda row: row.trained_tokens  # a row's part in what the loss is divided by
    describe: Callable[[float], str] = "loss {:.4f}".format  # the result of an evaluation, in which less is better
    lr_factor: Callable[[str, Tensor], float] = lambda *_: 1  # a named parameter learns at this many times --lr
    betas: tuple[float, float] = (0.9, 0.999)


class Trainer:
    def __init__(self, task: Task, settings: TrainingSettings, compute: Compute) -> None:
        self.task, self.settings, self.device = task, settings, compute.device
        # On a GPU, one thread makes all the batches, each while the one before it is computed.
        self._collator = None
        if self.device.type == "cuda":
            self._collator = ThreadPoolExecutor(1, "collate", torch.cuda.set_device, (torch.cuda.current_device(),))
        self._prefetched: tuple[list[Any], Future[Any]] | None = None
        self.module: Any = parallelize(task.module, task.blocks, compute, settings.sharded)
        self.parameters = {name: each for name, each in task.module.named_parameters() if each.requires_grad}
        kinds = defaultdict(list)
        for name, each in self.parameters.items():
            kinds[settings.weight_decay * (each.ndim > 1), task.lr_factor(name, each)].append(each)
        groups = [{"params": each, "weight_decay": decay, "factor": factor} for (decay, factor), each in kinds.items()]
        self.optimizer = torch.optim.AdamW(groups, betas=task.betas, fused=True)
        # Made now and kept, what lasts is not strewn among the activations, where it would fragment the memory.
        for parameter in self.parameters.values():
            parameter.grad, mean, square = (torch.zeros_like(parameter) for _ in range(3))
            steps = torch.zeros((), device=parameter.device)
            self.optimizer.state[parameter] = {"step": steps, "exp_avg": mean, "exp_avg_sq": square}

    def _own_passes(self, rows: list[Any]) -> list[list[Any]]:
        return self.task.split(rows, world_size())[get_rank() :: world_size()]

    def _batches(self, passes: list[list[Any]], next_rows: list[Any] | None = None) -> Iterator[Any]:
        """Yield the batch of each pass. `next_rows` are those of the next step."""
        if not self._collator:
            yield from map(self.task.collate, passes)
            return
        following = [*passes[1:], self._own_passes(next_rows)[0] if next_rows else None]
        for part, later in zip(passes, following, strict=True):
            ahead, submit = self._prefetched, self._collator.submit
            batch = ahead[1] if ahead and ahead[0] == part else submit(self.task.collate, part)
            self._prefetched = None if later is None else (later, submit(self.task.collate, later))
            yield batch.result()

    def accumulate(self, rows: list[Any], next_rows: list[Any] | None = None) -> Tensor:
        """Add the gradient of the mean loss over the trained tokens of `rows`, and return this rank's part of it."""
        self.module.train()
        passes, tokens = self._own_passes(rows), sum(map(self.task.weight, rows))
        total = torch.zeros((), device=self.device)
        for number, batch in enumerate(self._batches(passes, next_rows), 1):
            # DDP averages the gradients once a step. FSDP does so in every pass, which keeps them sharded.
            waits = isinstance(self.module, DistributedDataParallel) and number < len(passes)
            with self.module.no_sync() if waits else nullcontext():
                loss = self.module(batch) / tokens
                (loss * world_size()).backward()  # ranks average, and the parts must add up
            total += loss.detach()
        return total

    def step(self, rows: list[Any], lr: float, next_rows: list[Any] | None = None) -> Tensor:
        """Take one optimiser step. Returns this rank's part of the loss and of the gradient norm, [2]."""
        loss = self.accumulate(rows, next_rows)
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.clip or math.inf, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["factor"]
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        return torch.stack([loss, norm / world_size()])  # every rank has the whole norm, and `train` sums the ranks

    def eval_batches(self, rows: Sequence[Any]) -> Iterator[tuple[Any, float]]:
        """Yield this rank's batches of the rows for evaluation, each with a part of the weight of all ranks' rows."""
        self.module.eval()
        for start in range(0, len(rows), _EVAL_ROWS_AT_ONCE):
            indices = range(len(rows))[start : start + _EVAL_ROWS_AT_ONCE]
            some = [self.task.draw(rows[index], None) for index in indices]
            passes = self._own_passes(some)
            weight = sum(map(self.task.weight, some)) / len(passes)
            yield from ((batch, weight) for batch in self._batches(passes))
        if self.settings.sharded:
            self.module.reshard()  # without a backward pass, the root stays gathered

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Any]) -> float:
        """The mean loss over these rows, on all ranks."""
        total, tokens = torch.zeros((), device=self.device), 0.0
        for batch, weight in self.eval_batches(rows):
            total += self.module(batch)
            tokens += weight
        all_reduce_sum(total)
        return total.item() / tokens


def finite_check(progress: Progress) -> Check:
    finite = not progress.diverged and progress.best_loss is not None
    detail = "loss and gradients stayed finite" if finite else f"not finite by step {progress.step}; lower --lr"
    return Check.that("finite", finite, detail)


def train(
    trainer: Trainer,
    rows: Sequence[Any],
    validation: Sequence[Any],
    progress: Progress,
    run: Run,
    held_out: Sequence[Any] = (),
    patience: int | None = None,
) -> None:
    """Train from `progress`, which is updated in place, to the end.

    The weights that did best on `validation` are left in the checkpoint folder; without validation rows, the last.
    Their loss on `held_out` is recorded, and decides nothing. Training ends early once `patience` evaluations in a row
    have brought no new best.
    """
    settings = trainer.settings
    checkpoints = Checkpoints(run.checkpoint, settings.sharded, trainer.parameters, trainer.optimizer)
    if progress.step:
        checkpoints.restore(progress.step)
    total = settings.total_steps(len(rows))
    interval = settings.eval_every or settings.steps_per_epoch(len(rows))
    if patience and not settings.eval_every:  # one for each epoch would rarely use it up
        interval = min(interval, max(1, total // _EVALUATIONS_WITH_PATIENCE))
    unread: dict[int, Tensor] = {}  # the figures of the steps that are not logged yet

    def rows_of(step: int) -> list[Any]:
        indices = batch_indices(step - 1, len(rows), settings.batch_size, settings.seed) if step <= total else ()
        return [trainer.task.draw(rows[index], step) for index in indices]

    next_rows = rows_of(progress.step + 1)
    saved_at = clock = time.monotonic()
    with defer_signals() as received, keeping_freed_memory(trainer.device), closing(checkpoints):
        for step in track(range(progress.step + 1, total + 1), "Training"):
            torch.manual_seed((settings.seed * 1_000_003 + step) * world_size() + get_rank())  # for dropout
            batch, next_rows = next_rows, rows_of(step + 1)
            unread[step] = trainer.step(batch, settings.lr_at(step, total), next_rows)
            progress.step = step
            progress.finished = step == total
            progress.trained_tokens += sum(row.trained_tokens for row in batch)

            stop, save = any_rank(bool(received), time.monotonic() - saved_at >= 60 * settings.save_minutes)
            save |= step % (settings.save_every or total) == 0
            evaluate = step % interval == 0 or progress.finished
            if not (stop or save or evaluate or len(unread) >= _READ_EVERY[trainer.device.type]):
                continue
            summed = torch.stack(list(unread.values()))
            all_reduce_sum(summed)
            figures = summed.tolist()
            progress.seconds += time.monotonic() - clock
            for logged, (loss, norm) in zip(unread, figures, strict=True):
                progress.diverged |= not math.isfinite(loss + norm)
                run.log("train", logged, loss=loss, gradient_norm=norm, lr=settings.lr_at(logged, total))
            unread.clear()
            progress.finished |= progress.diverged

            if evaluate and not progress.diverged:
                loss, part = trainer.evaluate(validation or held_out), "validation" if validation else "held-out"
                run.log("eval", step, loss=loss)
                logger.info(f"Step {step}/{total}: {part} {trainer.task.describe(loss)}")
                # Without validation rows, the latest step is kept: the held-out rows must not choose.
                has_improved = not validation or progress.best_loss is None or loss < progress.best_loss
                if has_improved and math.isfinite(loss):
                    progress.best_step, progress.best_loss, save = step, loss, True
                    progress.held_out_loss = trainer.evaluate(held_out) if validation and held_out else None
                progress.finished |= bool(patience and step - progress.best_step >= patience * interval)
            if stop or save or progress.finished:
                checkpoints.save(progress, blocks=stop or progress.finished)
                saved_at = time.monotonic()
            if stop:
                raise Interrupted(received[0] if received else signal.SIGTERM)
            if progress.finished:
                break
            clock = time.monotonic()
