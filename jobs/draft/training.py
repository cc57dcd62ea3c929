"""The train stage: DFlash's weighted cross-entropy over blocks, and acceptance on the validation answers.

The positions of a block are weighted by DFlash's exponential decay (arXiv 2602.06036) or by D-PACE. Both follow
`algorithms/common/dflash_family_model.py` of SpecForge 0.2.0, but D-PACE's sum is divided by the blocks, not the rows.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jobs.draft.blocks import AnchoredRow, Blocks, collate_blocks, draft_blocks, draw_anchors
from jobs.draft.dflash import EMBEDDING_SCALE, Drafter, init_weights
from jobs.draft.folder import new_config, save_drafter
from jobs.draft.settings import DRAFTER, DraftSettings
from jobs.draft.target import States, embedding_and_head, training_states
from shared.data.examples import Example, ExampleFile
from shared.data.split import TRAIN, VALIDATION
from shared.job import Job
from shared.model.devices import Compute, upload
from shared.model.losses import logit_chunks, token_losses
from shared.model.tuning import compile_modules, tokenwise_modules
from shared.run.checkpoints import record_checksum
from shared.run.run import Run
from shared.training.checkpoints import Progress, best_weights
from shared.training.loop import Task, Trainer, train

# Queries of one pass. On a CPU that is one row, because each chunk of queries there reads the whole pass's context.
BATCH_TOKENS = {"cpu": 1, "cuda": 16384}
_SOFTMAX_TOKENS = {"cpu": 1024, "cuda": 0}  # on a CPU, the whole head would cost more than the drafter
_DPACE_ALPHA = 0.5
_CALIBRATION_ROWS, _CALIBRATION_TOKENS = 32, 128
_GAIN_LR = 10  # gains have much further to go than the entries of a matrix
_COUNTED_ROWS = 20_000


def train_drafter(job: Job[DraftSettings], run: Run, progress: Progress) -> Tensor:
    """Train from `progress` to the end, on every rank. Returns the scale of the states, which the export needs."""
    settings, compute = job.settings, job.compute
    config = new_config(settings, job.source)  # without the embedding's scale, which the export adds
    rows, validation = ExampleFile(run.cache / TRAIN), ExampleFile(run.cache / VALIDATION)
    with training_states(job, run, config, rows, validation) as states:
        stored_embedding, stored_head = embedding_and_head(job.source, settings.trust_remote_code)
        embedding = stored_embedding.to(compute.device, compute.dtype)
        head = embedding if stored_head is stored_embedding else stored_head.to(compute.device, compute.dtype)
        loss = BlockLoss(Drafter(config, settings.recompute), embedding, head, settings, compute)
        loss.initialise(rows, states)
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
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = weights[name] * config.dflash_config.get(EMBEDDING_SCALE, 1)
    dtype = getattr(target_config, "dtype", None) or torch.bfloat16  # engines run a drafter in its target's precision
    save_drafter(checkpoint / DRAFTER, config, weights, dtype)
    record_checksum(checkpoint / DRAFTER)


def dpace_weights(losses: Tensor, loss_mask: Tensor) -> Tensor:
    """Weigh each position by how much of the expected acceptance depends on it. All are [blocks, block_size - 1]."""
    confidence = torch.where(loss_mask, torch.lerp(torch.exp(-losses), torch.ones_like(losses), _DPACE_ALPHA), 1)
    return (confidence.cumprod(1) * loss_mask).flip(1).cumsum(1).flip(1)


def rounds_needed(blocks: Blocks, hidden: Tensor, head: Tensor) -> int:
    """Count the rounds in which greedy speculative decoding would write the rows' answers.

    `blocks` must have every possible anchor. `hidden` is [blocks, block_size - 1, hidden], and `head` [vocab, hidden].
    """
    correct = torch.arange(len(hidden), device=hidden.device)  # the blocks without a wrong token so far
    accepted = torch.zeros_like(correct)
    for position in range(hidden.shape[1]):  # the head is most of the cost, and a block needs it only until it errs
        correct = correct[blocks.loss_mask[correct, position]]
        states = hidden[correct, position].to(head.dtype)
        draft_tokens = [(states[chunk] @ head.T).max(-1).indices for chunk in logit_chunks(len(states), head)]
        if not draft_tokens:
            break
        correct = correct[torch.cat(draft_tokens) == blocks.tokens[correct, position + 1]]
        accepted[correct] += 1
    counts, rounds = iter(accepted.tolist()), 0
    for row in blocks.rows:
        next_anchor = 0
        for anchor, count in zip(row.anchors, counts, strict=False):
            if anchor >= next_anchor:
                next_anchor = anchor + count + 1
                rounds += 1
    return rounds


class BlockLoss(nn.Module):
    """Returns the summed loss in training mode. In eval mode it returns the rounds needed: tokens / acceptance."""

    def __init__(
        self, drafter: Drafter, embedding: Tensor, head: Tensor, settings: DraftSettings, compute: Compute
    ) -> None:
        super().__init__()
        self.drafter, self.embedding, self.head = drafter, embedding, head
        self.settings, self.compute = settings, compute
        self.decay = _decay(settings).to(compute.device)
        self.common_tokens: Tensor | None = None  # with --softmax-tokens
        self.state_scale = torch.ones(drafter.fc.in_features, device=compute.device)

    def forward(self, blocks: Blocks) -> Tensor:
        with self.compute.autocast():
            hidden = draft_blocks(self.drafter, blocks, blocks.states * self.state_scale, self.embedding)
        if not self.training:
            return hidden.new_tensor(rounds_needed(blocks, hidden, self.head), dtype=torch.float32)
        head, labels = self._sampled_softmax(blocks)
        losses = token_losses(hidden.flatten(0, 1).to(head.dtype), head, labels.flatten()).view_as(labels)
        weights = self.decay[: labels.shape[1]]
        if self.settings.weights == "dpace":
            weights = dpace_weights(losses.detach(), blocks.loss_mask)
        return (losses * weights * blocks.loss_mask).sum()

    def _sampled_softmax(self, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """The head's rows to score [tokens, hidden], and the labels as indices of those [blocks, block_size - 1]."""
        labels = blocks.tokens[:, 1:]
        if self.common_tokens is None:
            return self.head, labels
        # Without the random ones, nothing would ever push down a token that the data lacks.
        random_tokens = torch.randint(len(self.head), (len(self.common_tokens) // 4,))
        own_tokens = [torch.tensor([0, *row.ids]) for row in blocks.rows]  # 0 pads the labels
        chosen = upload(torch.cat([self.common_tokens, random_tokens, *own_tokens]).unique(), labels.device)
        return self.head[chosen], torch.searchsorted(chosen, labels.contiguous())

    @torch.no_grad()
    def initialise(self, rows: Sequence[Example], states: States) -> None:
        """Set the first weights, the states' scale and the common tokens, alike on every rank and after a resume."""
        torch.manual_seed(self.settings.seed)
        contexts = [row.ids[:-1] for row in itertools.islice(rows, _CALIBRATION_ROWS)]
        # A few channels of a residual stream dwarf the rest, and so does the first token.
        sample = torch.cat([states(ids)[1:][-_CALIBRATION_TOKENS:].cpu() for ids in contexts]).float()
        scale = (sample.square().mean(0) + 1e-12).rsqrt()
        ids = torch.tensor([token for context in contexts for token in context[-_CALIBRATION_TOKENS:]])
        init_weights(self.drafter, sample * scale, ids, self.embedding, self.head)
        self.state_scale = scale.to(self.compute.device)
        size = self.settings.softmax_tokens
        if size is None:
            size = _SOFTMAX_TOKENS[self.compute.device.type]
        if 0 < size < len(self.head):
            counts = np.zeros(len(self.head), int)
            for row in itertools.islice(rows, _COUNTED_ROWS):
                np.add.at(counts, np.array(row.ids)[row.is_answer], 1)
            self.common_tokens = torch.from_numpy(np.argsort(-counts, kind="stable")[:size].copy())


def _decay(settings: DraftSettings) -> Tensor:
    """DFlash's weight of each drafted position: [block_size - 1]."""
    return torch.exp(-torch.arange(settings.block_size - 1) / settings.gamma)


def make_task(loss: BlockLoss, states: States) -> Task:
    """Tell the shared loop how examples become batches of blocks."""
    settings, device, block_size = loss.settings, loss.compute.device, loss.drafter.block_size
    decay = _decay(settings).numpy()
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
        return float((row.loss_mask() * decay[: row.block_size - 1]).sum())

    def split(rows: list[AnchoredRow], multiple: int) -> list[list[AnchoredRow]]:
        largest = max(len(row.anchors) * row.block_size for row in rows)
        rows_per_pass = max(1, batch_tokens // largest)
        passes = math.ceil(len(rows) / (rows_per_pass * multiple)) * multiple
        return [rows[start::passes] for start in range(passes)]

    def collate(rows: list[AnchoredRow]) -> Blocks:
        if rows:
            return collate_blocks(rows, states, device)
        # Ranks must all take the same number of passes, so one without rows takes one that scores nothing.
        empty = AnchoredRow([0, 0, 0], [False] * 3, [1], block_size)
        blocks = collate_blocks([empty], lambda ids: torch.zeros(len(ids), len(loss.state_scale)), device)
        return replace(blocks, rows=[])

    def describe(rounds_per_token: float) -> str:
        return f"acceptance {1 / rounds_per_token:.3f}"

    return Task(loss, list(loss.drafter.layers), split, collate, draw, weight, describe, _GAIN_LR, betas=(0.9, 0.98))
