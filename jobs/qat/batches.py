"""Batches of examples, and their hidden states as they move through a network."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from jobs.qat.network import Hook, Network
from shared.data.examples import Example
from shared.model.devices import upload
from shared.run.checkpoints import scratch_tensor

STATES_SHARE = 0.22  # of a GPU's memory, for all the states that stay there


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's rows of a batch. `tokens` and `answer_tokens` count those of all ranks."""

    ids: Tensor  # [rows, length], padded on the right
    mask: Tensor  # [rows, length]: False on padding
    scored: Tensor  # the flat positions whose next token belongs to an answer
    tokens: int
    is_local: Tensor  # [answer_tokens]: whether each is in this rank's rows

    @property
    def answer_tokens(self) -> int:
        return len(self.is_local)

    def at_scored(self, states: Tensor) -> Tensor:
        """Select [scored, ...] from `states` [rows, length, ...]."""
        return states.flatten(0, 1).index_select(0, upload(self.scored, states.device))


def make_batches(
    examples: Iterable[Example], batch_tokens: int, seed: int = 0, rank: int = 0, ranks: int = 1
) -> list[Batch]:
    """Batch rows of about one length, so that little is padding, in random order. Rows go to the ranks in turn."""
    groups: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        if not groups or (len(groups[-1]) + 1) * (len(groups[-1][0].ids) - 1) > batch_tokens:
            groups.append([])
        groups[-1].append(example)
    batches, dealt = [], 0
    for index in torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed)).tolist():
        row_ranks = (dealt + torch.arange(len(groups[index]))) % ranks
        batches.append(_collate(groups[index], row_ranks == rank))
        dealt += len(groups[index])
    return batches


def _collate(examples: list[Example], local_rows: Tensor) -> Batch:
    def padded(rows: Iterable[Sequence[int]]) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    ids = padded(example.ids[:-1] for example in examples)
    mask = padded([True] * (len(example.ids) - 1) for example in examples)
    is_scored = padded(example.is_answer[1:] for example in examples)
    scored = is_scored[local_rows].flatten().nonzero()[:, 0]
    is_local = local_rows[is_scored.nonzero()[:, 0]]
    if not local_rows.any():  # a row of padding keeps this rank in step with the others
        return Batch(torch.zeros_like(ids[:1, :2]), torch.zeros_like(mask[:1, :2]), scored, int(mask.sum()), is_local)
    return Batch(ids[local_rows], mask[local_rows], scored, int(mask.sum()), is_local)


def first_tokens(batches: Sequence[Batch], tokens: int) -> list[Batch]:
    """The leading batches that hold this many tokens, or all of them."""
    taken: list[Batch] = []
    for batch in batches:
        if tokens <= 0:
            break
        taken.append(batch)
        tokens -= batch.tokens
    return taken


class States:
    """Each batch's hidden states [rows, length, width] at the input of `layer`.

    Taking all batches through a layer before the next one fetches each block's weights just once. The states stay on a
    GPU while they fit its share. Otherwise they lie in scratch space on disk, and travel while it computes.
    """

    _on_gpu: "weakref.WeakKeyDictionary[States, int]" = weakref.WeakKeyDictionary()  # the bytes of each

    def __init__(self, network: Network, batches: Sequence[Batch], scratch: Path) -> None:
        self.network, self.batches, self._scratch = network, batches, scratch
        self.layer = 0
        self._arriving: tuple[Batch, Tensor, torch.cuda.Event] | None = None  # the last state that was set
        self._states = self._allocate()
        for batch in batches:
            self[batch] = network.embed(batch.ids)

    def _allocate(self) -> dict[Batch, Tensor]:
        sizes, device = [batch.ids.numel() for batch in self.batches], self.network.compute.device
        shape = sum(sizes), self.network.config.hidden_size
        share = STATES_SHARE * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        if sum(self._on_gpu.values()) + 4 * math.prod(shape) < share:
            whole = torch.empty(shape, device=device)
            self._on_gpu[self] = whole.nbytes
        else:
            whole = scratch_tensor(self._scratch, shape, torch.float32)
        parts = zip(self.batches, whole.split(sizes), strict=True)
        return {batch: part.view(*batch.ids.shape, -1) for batch, part in parts}

    def _store_arrived(self) -> None:
        if self._arriving:
            batch, state, arrived = self._arriving
            arrived.synchronize()
            self._states[batch].copy_(state)
            self._arriving = None

    def __getitem__(self, batch: Batch) -> Tensor:
        if self._arriving and self._arriving[0] is batch:
            self._store_arrived()
        return upload(self._states[batch], self.network.compute.device)

    def __setitem__(self, batch: Batch, state: Tensor) -> None:
        if state.is_cpu or self._states[batch].is_cuda:
            self._states[batch].copy_(state)
            return
        # The host waits for the batch before this one, while the GPU has this one to compute.
        arriving = batch, state.to("cpu", non_blocking=True), torch.cuda.current_stream(state.device).record_event()
        self._store_arrived()
        self._arriving = arriving

    def fork(self, batches: Sequence[Batch]) -> "States":
        """Copy some batches' states, so that they can advance apart from these."""
        self._store_arrived()
        other = copy.copy(self)
        other.batches = batches
        other._states = other._allocate()
        for batch in batches:
            other[batch] = self[batch] if other in self._on_gpu else self._states[batch]
        return other

    @torch.no_grad()
    def advance_to(self, layer: int, hook_for: Callable[[Batch], Hook] | None = None) -> "States":
        while self.layer < layer:
            weights = self.network.block(self.layer)
            for batch in self.batches:
                hook = hook_for(batch) if hook_for else None
                self[batch] = self.network.run_block(self.layer, weights, self[batch], hook)
            self.layer += 1
        return self
