"""The train stage: a drafter's first weights, its batches for the shared loop, and its export."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jobs.draft.blocks import AnchoredRow, Blocks, collate_blocks, draw_anchors
from jobs.draft.dflash import EMBEDDING_SCALE, Drafter, init_weights
from jobs.draft.folder import read_weights, save_drafter
from jobs.draft.loss import BlockLoss, decay
from jobs.draft.settings import DRAFTER, DraftSettings
from jobs.draft.target import States, embedding_and_head, training_states
from shared.data.examples import Example, ExampleFile
from shared.data.split import TRAIN, VALIDATION
from shared.job import Job
from shared.model.tuning import compile_modules, tokenwise_modules
from shared.run.checkpoints import record_checksum
from shared.run.run import Run
from shared.training.checkpoints import Progress, best_weights
from shared.training.loop import Task, Trainer, train

# Queries of one pass. On a CPU that is one row, because each chunk of queries there reads the whole pass's context.
BATCH_TOKENS = {"cpu": 1, "cuda": 16384}
_CALIBRATION_ROWS, _CALIBRATION_TOKENS = 32, 128
_GAIN_LR = 10  # gains have much further to go than the entries of a matrix
# These multiply other terms, and at the full rate their noise would drown those.
_DFLASH2_LR = {"kernel_projection": 0.1, "base_kernel": 3, "candidate_selector": 0.3}
_FC_NORM = 1.0  # of a row
_COUNTED_ROWS = 20_000


def train_drafter(job: Job[DraftSettings], run: Run, progress: Progress, config: Any, start: Path | None) -> Tensor:
    """Train from `progress` to the end, on every rank. Returns the scale of the states, which the export needs.

    `start` is the folder of a drafter to go on from.
    """
    settings, compute = job.settings, job.compute
    rows, validation = ExampleFile(run.cache / TRAIN), ExampleFile(run.cache / VALIDATION)
    with training_states(job, run, config, rows, validation) as states:
        stored_embedding, stored_head = embedding_and_head(job.source, settings.trust_remote_code)
        embedding = stored_embedding.to(compute.device, compute.dtype)
        head = embedding if stored_head is stored_embedding else stored_head.to(compute.device, compute.dtype)
        loss = BlockLoss(Drafter(config, settings.recompute), embedding, head, settings, compute, job.source.config)
        loss.drafter.embedding_scale = 1  # the export puts it back
        initialise(loss, rows, states, read_weights(start) if start else None)
        if not progress.finished:
            compile_modules(tokenwise_modules(loss.drafter), compute.device)
            train(Trainer(make_task(loss, states), settings, compute), rows, validation, progress, run)
    return loss.state_scale.cpu()


def export_drafter(checkpoint: Path, progress: Progress, state_scale: Tensor, config: Any, target_config: Any) -> None:
    """Save the best step as `checkpoint`/drafter, with `state_scale` [taps * hidden] folded into `fc`.

    Training reads unscaled embeddings. Where `config` has a scale, all that is added to the residual stream gets it
    too, and the norms then cancel it.
    """
    weights = {name.removeprefix("drafter."): tensor for name, tensor in best_weights(checkpoint, progress)}
    weights["fc.weight"] = weights["fc.weight"] * state_scale
    _scale_residual_stream(weights, config.dflash_config.get(EMBEDDING_SCALE, 1))
    dtype = getattr(target_config, "dtype", None) or torch.bfloat16  # engines run a drafter in its target's precision
    save_drafter(checkpoint / DRAFTER, config, weights, dtype)
    record_checksum(checkpoint / DRAFTER)


def _scale_residual_stream(weights: dict[str, Tensor], factor: float) -> None:
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = weights[name] * factor


@torch.no_grad()
def initialise(loss: BlockLoss, rows: Sequence[Example], states: States, start: dict[str, Tensor] | None) -> None:
    """Set the first weights, the states' scale and the common tokens, alike on every rank and after a resume."""
    drafter, device = loss.drafter, loss.compute.device
    torch.manual_seed(loss.settings.seed)
    contexts = [row.ids[:-1] for row in itertools.islice(rows, _CALIBRATION_ROWS)]
    # A few channels of a residual stream dwarf the rest, and so does the first token.
    sample = torch.cat([states(ids)[1:][-_CALIBRATION_TOKENS:, : drafter.fc.in_features].cpu() for ids in contexts])
    scale = (sample.float().square().mean(0) + 1e-12).rsqrt()
    if start:
        start = {name: tensor.float() for name, tensor in start.items()}
        _scale_residual_stream(start, 1 / drafter.config.dflash_config.get(EMBEDDING_SCALE, 1))
        start["fc.weight"] = start["fc.weight"] / scale
        # A norm follows `fc`, so its size is free. This one suits --lr, whatever its trainer's states were like.
        start["fc.weight"] *= _FC_NORM / start["fc.weight"].square().sum(1).mean().sqrt()
        drafter.load_state_dict(start, strict=False)  # DFlash lacks the tensors of DFlash 2
    else:
        ids = torch.tensor([token for context in contexts for token in context[-_CALIBRATION_TOKENS:]])
        init_weights(drafter, sample * scale, ids, loss.embedding, loss.head)
    if drafter.candidate_selector and "candidate_selector.successor_codebook" not in (start or ()):
        drafter.candidate_selector.initialise(loss.embedding, drafter.norm.weight)
    loss.state_scale = scale.to(device)
    size = loss.settings.softmax_size(device.type)
    if 0 < size < len(loss.head):
        counts = np.zeros(len(loss.head), int)
        for row in itertools.islice(rows, _COUNTED_ROWS):
            np.add.at(counts, np.array(row.ids)[row.is_answer], 1)
        loss.common_tokens = torch.from_numpy(np.argsort(-counts, kind="stable")[:size].copy())


def lr_factor(name: str, parameter: Tensor) -> float:
    return (
        _GAIN_LR if parameter.ndim == 1 else next((factor for part, factor in _DFLASH2_LR.items() if part in name), 1)
    )


def make_task(loss: BlockLoss, states: States) -> Task:
    """Tell the shared loop how examples become batches of blocks."""
    settings, device, block_size = loss.settings, loss.compute.device, loss.drafter.block_size
    weights, final_width = decay(settings).numpy(), loss.drafter.config.hidden_size * bool(settings.distil)
    batch_tokens = settings.batch_tokens or BATCH_TOKENS[device.type]

    def draw(example: Example, step: int | None) -> AnchoredRow:
        if step is None:
            return draw_anchors(example, block_size)
        half = int(step * settings.half_blocks) > int((step - 1) * settings.half_blocks)  # evenly spread
        size = max(2, block_size // 2) if half else block_size
        return draw_anchors(example, size, settings.anchors, (settings.seed, step))

    def weight(row: AnchoredRow) -> float:
        if not loss.training or settings.weights == "dpace":
            return len(row.anchors)
        return float((row.loss_mask() * weights[: row.block_size - 1]).sum())

    def split(rows: list[AnchoredRow], multiple: int) -> list[list[AnchoredRow]]:
        largest = max(len(row.anchors) * row.block_size for row in rows)
        rows_per_pass = max(1, batch_tokens // largest)
        passes = math.ceil(len(rows) / (rows_per_pass * multiple)) * multiple
        return [rows[start::passes] for start in range(passes)]

    def collate(rows: list[AnchoredRow]) -> Blocks:
        if rows:
            return collate_blocks(rows, states, device, final_width)
        # Ranks must all take the same number of passes, so one without rows takes one that scores nothing.
        empty = AnchoredRow([0, 0, 0], [False] * 3, [1], block_size)
        blocks = collate_blocks([empty], lambda ids: torch.zeros(len(ids), len(loss.state_scale)), device)
        return replace(blocks, rows=[])

    def describe(rounds_per_token: float) -> str:
        return f"acceptance {1 / rounds_per_token:.3f}"

    return Task(loss, list(loss.drafter.layers), split, collate, draw, weight, describe, lr_factor, betas=(0.9, 0.98))
