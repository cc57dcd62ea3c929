"""Attention in which global heads see every earlier token, and local heads only the sinks and a recent window.

The split by KV head is DuoAttention's (Xiao et al., 2024), and the sinks are StreamingLLM's (Xiao et al., 2023).
Queries and outputs are [batch, KV heads, group, tokens, head_dim]. Keys and values have no group.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from jobs.bench.plan import Plan
from shared.model.attention import flash_takes, flex
from shared.model.tuning import Tuned

_NAME = "strop_split"
_FLEX_BLOCK = 128
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]  # (layer, query, key, value, scale) -> output


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    query = query.to(value.dtype).unflatten(1, (key.shape[1], -1))
    return attend(module.layer_idx, query, key.to(value.dtype), value, scaling).flatten(1, 2).transpose(1, 2), None


AttentionInterface.register(_NAME, _dispatch)


def use_split_attention(model: Any, on: bool = True) -> None:
    """Switch between stock attention and the `attend` function that each forward pass is then given."""
    model.set_attn_implementation(_NAME if on else "sdpa")


def hidden_states(
    model: Any, ids: Tensor, attend: Attend, positions: Tensor | None = None, cache: Any = None
) -> Tensor:
    """The last hidden states [batch, tokens, hidden] of `ids` [batch, tokens], with `attend` as the attention."""
    inputs = {"input_ids": ids, "position_ids": positions, "past_key_values": cache}
    return model.model(**inputs, use_cache=False, attend=attend).last_hidden_state


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Global attention. With fewer queries than keys, the queries are those of the last positions."""
    mask: Any = None if query.shape[3] == key.shape[2] else causal_lower_right(query.shape[3], key.shape[2])
    sdpa = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=mask is None, scale=scale)
    if query.is_cuda and query.dtype == torch.float32:
        # No fused GPU kernel takes both fp32 and grouped heads, and the plain one holds all the scores.
        return torch.stack([sdpa(member, key, value) for member in query.unbind(2)], 2)
    return sdpa(query.flatten(1, 2), key, value, enable_gqa=True).unflatten(1, query.shape[1:3])


@lru_cache(maxsize=2)  # a pass has the plan's window, and the model's own
def _block_mask(start: int, blocks: int, block: int, group: int, sinks: int, window: int, **like: Any) -> Tensor:
    """The additive mask [1, blocks, group x block, sinks + window + block], with the device and dtype in `like`."""
    arange = partial(torch.arange, device=like["device"])
    block_starts = start + block * arange(blocks)[:, None, None]
    query = block_starts + arange(block).repeat(group)[:, None]
    key = block_starts + arange(-window, block)
    recent = (key >= sinks) & (key <= query) & (key > query - window)
    visible = torch.cat([arange(sinks) <= query, recent], -1)
    return torch.zeros_like(visible, **like).masked_fill_(~visible, -torch.inf)[None]


def _windowed_by_sdpa(query: Tensor, recent: list[Tensor], sinks: list[Tensor], start: int, scale: float) -> Tensor:
    batch, heads, group, tokens, head_dim = query.shape
    window = recent[0].shape[2] - tokens
    # A block of queries shares one span of keys. Small blocks waste less attention, and large ones copy less.
    block = max(64, window // 4)
    blocks = math.ceil(tokens / block)
    padding = (0, 0, 0, blocks * block - tokens)

    def spans(near: Tensor, first: Tensor) -> Tensor:
        near = pad(near, padding).unfold(2, window + block, block).mT
        return torch.cat([first[:, :, None].expand(-1, -1, blocks, -1, -1), near], 3).flatten(0, 1)

    # A group's query heads become more query positions of their one KV head.
    folded = pad(query, padding).unflatten(3, (blocks, block)).transpose(2, 3)
    mask = _block_mask(start, blocks, block, group, sinks[0].shape[2], window, device=query.device, dtype=query.dtype)
    key, value = map(spans, recent, sinks)
    query = folded.reshape(batch * heads, blocks, -1, head_dim)
    output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.reshape(folded.shape).transpose(2, 3).flatten(3, 4)[:, :, :, :tokens]


@lru_cache(maxsize=2)
def sparse_mask(start: int, tokens: int, sinks: int, window: int, device: torch.device) -> BlockMask:
    """For keys that are the sinks, the window before `start`, and the tokens. It never holds a mask of single keys."""
    # Tensors, so that compiled code does not take each new number for a new function.
    first, sink_count, span = (torch.full((), each, device=device) for each in (start, sinks, window))

    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        position = key - sink_count - span + first
        recent = (position >= sink_count) & (position <= query + first) & (position > query + first - span)
        return torch.where(key < sink_count, key <= query + first, recent)

    lengths = tokens, sinks + window + tokens
    queries, keys = (torch.arange(0, length, _FLEX_BLOCK, device=device) for length in lengths)
    offsets = keys - sinks - queries[:, None]
    is_read = (keys < sinks) | ((offsets > -_FLEX_BLOCK) & (offsets < window + _FLEX_BLOCK))
    indices = is_read.int().argsort(dim=-1, descending=True, stable=True)
    blocks = is_read.sum(-1).int()[None, None], indices.int()[None, None]
    return BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=_FLEX_BLOCK, mask_mod=visible, seq_lengths=lengths)


def windowed_by_flex(query: Tensor, recent: list[Tensor], sinks: list[Tensor], start: int, scale: float) -> Tensor:
    tokens = query.shape[3]
    key, value = (torch.cat(parts, 2) for parts in zip(sinks, recent, strict=True))
    mask = sparse_mask(start, tokens, sinks[0].shape[2], recent[0].shape[2] - tokens, query.device)
    return flex(query.flatten(1, 2), key, value, mask, scale).unflatten(1, query.shape[1:3])


_windowed_tuned = Tuned("block-sparse prefill", _windowed_by_sdpa, windowed_by_flex)


def windowed_attention(query: Tensor, recent: list[Tensor], sinks: list[Tensor], start: int, scale: float) -> Tensor:
    """Local attention in O(tokens x window), for queries from position `start` on.

    `recent` holds keys and values from one window before `start`, and `sinks` those of the first positions.
    """
    # A chunk within one block gains nothing, and would be no test of the kernel.
    is_sparse = flash_takes(query) and query.shape[3] > _FLEX_BLOCK
    return (_windowed_tuned if is_sparse else _windowed_by_sdpa)(query, recent, sinks, start, scale)


def local_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: int, window: int) -> Tensor:
    """Local attention over whole rows."""
    recent = [pad(each, (0, 0, window, 0)) for each in (key, value)]
    return windowed_attention(query, recent, [key[:, :, :sinks], value[:, :, :sinks]], 0, scale)


class HeadSplit:
    """The indices of one layer's global KV heads, and of its local ones."""

    def __init__(self, is_global: Tensor, device: torch.device) -> None:
        self.indices = [flags.nonzero()[:, 0].to(device) for flags in (is_global, ~is_global)]
        self._inverse = torch.cat(self.indices).argsort()

    def apply(self, on_global: Callable[..., Tensor], on_local: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call each function on its heads of the tensors, and return the outputs in the order of the heads."""
        outputs = []
        for function, heads in zip((on_global, on_local), self.indices, strict=True):
            if len(heads) == len(self._inverse):
                return function(*tensors)
            if len(heads):
                outputs.append(function(*(each.index_select(1, heads) for each in tensors)))
        return torch.cat(outputs, 1).index_select(1, self._inverse)


def uncached_attention(plan: Plan, device: torch.device) -> Attend:
    """The plan's attention over whole rows, with gradients."""
    splits = [HeadSplit(is_global, device) for is_global in plan.is_global]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sinks, window = plan.ring(layer, key.shape[2])
        on_local = partial(local_attention, scale=scale, sinks=sinks, window=window)
        return splits[layer].apply(partial(causal_attention, scale=scale), on_local, query, key, value)

    return attend
