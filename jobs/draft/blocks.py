"""Drafting many blocks of a written answer in one pass, as DFlash trains.

Each block starts at an anchor drawn from the answer. It sees the context before that anchor and its own tokens, as it
would in decoding. This follows `algorithms/common/dflash_family_model.py` of SpecForge 0.2.0.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

from jobs.draft.dflash import Attend, Drafter
from jobs.draft.target import States
from shared.data.examples import Example
from shared.model.attention import flex
from shared.model.devices import upload
from shared.model.tuning import Tuned, is_tuned

_QUERIES_AT_ONCE = 128  # for SDPA, which computes every score of its mask, seen or not


class AnchoredRow(NamedTuple):
    ids: list[int]
    is_answer: list[bool]
    anchors: list[int]  # the positions at which its blocks start
    block_size: int

    @property
    def trained_tokens(self) -> int:
        return len(self.anchors)

    def loss_mask(self) -> Any:
        """[anchors, block_size - 1]: which drafted positions hold a token of an answer."""
        positions = np.array(self.anchors, int)[:, None] + np.arange(1, self.block_size)
        return np.array(self.is_answer + [False] * self.block_size)[positions]


def possible_anchors(example: Example) -> list[int]:
    """The positions of the answer tokens that another answer token follows."""
    is_answer = np.array(example.is_answer)
    return np.flatnonzero(is_answer[:-1] & is_answer[1:]).tolist()


def draw_anchors(
    example: Example, block_size: int, count: int | None = None, seed: tuple[int, ...] = ()
) -> AnchoredRow:
    """Draw `count` anchors, or all. Only the row and the seed decide which, so ranks and resumed runs agree."""
    anchors = possible_anchors(example)
    if count is not None and count < len(anchors):
        row_seed = int.from_bytes(hashlib.blake2b(np.array(example.ids).tobytes(), digest_size=8).digest())
        anchors = sorted(np.random.default_rng([*seed, row_seed]).choice(anchors, count, replace=False).tolist())
    return AnchoredRow(*example, anchors, block_size)


@dataclass(frozen=True)
class Blocks:
    rows: list[AnchoredRow]
    states: Tensor  # [context, taps * hidden], of all rows end to end
    positions: Tensor  # [context + blocks * block_size]
    starts: Tensor  # [blocks]: where the block's row begins in `states`
    ends: Tensor  # [blocks]: where its anchor would be. It sees what lies between
    tokens: Tensor  # [blocks, block_size]: the anchor, and the labels
    loss_mask: Tensor  # [blocks, block_size - 1]
    final_states: Tensor | None  # [blocks, block_size - 1, hidden]: those from which the target predicts the labels


def collate_blocks(rows: list[AnchoredRow], states: States, device: torch.device, final_width: int = 0) -> Blocks:
    """The last `final_width` channels of the states are the target's final ones."""
    finals = []
    contexts, context_positions, block_positions, starts, ends, tokens = [], [], [], [], [], []
    offset = 0
    for row in rows:
        anchors = np.array(row.anchors)
        positions = anchors[:, None] + np.arange(row.block_size)
        own = upload(states(row.ids[:-1])[: None if final_width else anchors[-1]], device)
        contexts.append(own[: anchors[-1], : own.shape[1] - final_width])
        if final_width:
            finals.append(
                own[:, -final_width:][upload(torch.from_numpy(positions[:, :-1].clip(max=len(own) - 1)), device)]
            )
        context_positions.append(np.arange(anchors[-1]))
        block_positions.append(positions.ravel())
        tokens.append(np.array(row.ids + [0] * row.block_size)[positions])
        starts.append(np.full_like(anchors, offset))
        ends.append(anchors + offset)
        offset += anchors[-1]
    arrays = context_positions + block_positions, starts, ends, tokens, [row.loss_mask() for row in rows]
    tensors = (upload(torch.from_numpy(np.concatenate(each)), device) for each in arrays)
    return Blocks(rows, torch.cat(contexts), *tensors, final_states=torch.cat(finals) if finals else None)  # type: ignore[misc]


def _mask_mod(blocks: Blocks, window: int | None, causal: bool) -> Callable[..., Tensor]:
    """Flex attention's `mask_mod`: whether a query sees a key, by their indices."""
    count, size = blocks.tokens.shape
    starts, ends = blocks.starts, blocks.ends
    # Tensors, so that compiled code does not take each new length for a new function.
    context, last = starts.new_full((), len(blocks.states)), starts.new_full((), count - 1)

    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        block = torch.minimum(query // size, last)  # flex attention pads the queries
        earlier = (key >= starts[block]) & (key < ends[block])
        own = (key >= context) & ((key - context) // size == block)
        if causal:
            own = own & (key - context <= query)
        if window:
            earlier = earlier & (ends[block] + query % size - key < window)
            own = own & ((key - context - query).abs() < window)
        return earlier | own

    return visible


def attend_by_sdpa(blocks: Blocks, drafter: Drafter) -> Attend:
    """Attend a few blocks at a time, each chunk to the context and its own keys alone."""
    context, device = len(blocks.states), blocks.states.device
    block_size = blocks.tokens.shape[1]
    chunk_size = max(1, _QUERIES_AT_ONCE // block_size) * block_size

    @cache
    def chunk_masks(window: int | None, causal: bool) -> list[Tensor]:
        visible = _mask_mod(blocks, window, causal)
        earlier = torch.arange(context, device=device)
        chunks = torch.arange(blocks.tokens.numel(), device=device).split(chunk_size)
        return [visible(0, 0, chunk[:, None], torch.cat([earlier, context + chunk])) for chunk in chunks]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        masks = chunk_masks(*drafter.mask_options(layer))
        sizes = [context, *map(len, masks)]
        context_keys, *keys = key.split(sizes, 2)
        context_values, *values = value.split(sizes, 2)
        outputs = []
        for q, k, v, mask in zip(query.split(chunk_size, 2), keys, values, masks, strict=True):
            k, v = torch.cat([context_keys, k], 2), torch.cat([context_values, v], 2)
            outputs.append(scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
        return torch.cat(outputs, 2)

    return attend


def attend_by_flex(blocks: Blocks, drafter: Drafter) -> Attend:
    """Attend by flex attention, which skips the tiles that no query sees. It has a backward pass on GPUs alone."""
    queries, device = blocks.tokens.numel(), blocks.states.device

    @cache
    def block_mask(window: int | None, causal: bool) -> Any:
        visible = _mask_mod(blocks, window, causal)
        return create_block_mask(visible, None, None, queries, len(blocks.states) + queries, device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return flex(query, key, value, block_mask(*drafter.mask_options(layer)))

    return attend


_attend_tuned = Tuned(
    "flex attention",
    lambda *inputs, layer, by_sdpa, by_flex: by_sdpa(layer, *inputs),
    lambda *inputs, layer, by_sdpa, by_flex: by_flex(layer, *inputs),
)


def draft_blocks(drafter: Drafter, blocks: Blocks, states: Tensor, embedding: Tensor) -> Tensor:
    """Run the drafter on `states`, which are `blocks.states` or a scaled copy: [blocks, block_size - 1, hidden]."""
    by_sdpa, by_flex = attend_by_sdpa(blocks, drafter), attend_by_flex(blocks, drafter)

    def attend(layer: int, *inputs: Tensor) -> Tensor:
        if not (is_tuned(states.device) and torch.is_grad_enabled()):
            return by_sdpa(layer, *inputs)
        return _attend_tuned(*inputs, layer=layer, by_sdpa=by_sdpa, by_flex=by_flex)

    return drafter(states, blocks.tokens[:, 0], embedding, blocks.positions, attend)
