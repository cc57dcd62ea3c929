"""Attention with global and local heads. Tensors are [batch, heads, tokens, width]; a group shares its keys."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from jobs.bench.plan import Plan

_NAME = "strop_split"
# (layer, queries as [batch, KV heads, group, tokens, width], keys, values, scale) -> outputs shaped like the queries
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    query = query.to(value.dtype).unflatten(1, (key.shape[1], -1))
    return attend(module.layer_idx, query, key.to(value.dtype), value, scaling).flatten(1, 2).transpose(1, 2), None


AttentionInterface.register(_NAME, _dispatch)


def use_split_attention(model: Any, on: bool = True) -> None:
    """Switch between stock attention and the `attend` function that each forward pass is then given."""
    model.set_attn_implementation(_NAME if on else "sdpa")


def final_states(model: Any, ids: Tensor, attend: Attend, positions: Tensor | None = None) -> Tensor:
    output = model.model(input_ids=ids, position_ids=positions, use_cache=False, attend=attend)
    states: Tensor = output.last_hidden_state
    return states


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The queries are those of the last keys."""
    new, seen = query.shape[3], key.shape[2]
    mask: Any = None if new == seen else causal_lower_right(new, seen)
    if query.is_cuda and query.dtype == torch.float32:
        # No fused GPU kernel takes both fp32 and grouped heads, and the plain one holds all the scores.
        heads = (
            scaled_dot_product_attention(q, key, value, mask, 0, mask is None, scale=scale) for q in query.unbind(2)
        )
        return torch.stack(list(heads), 2)
    output = scaled_dot_product_attention(
        query.flatten(1, 2), key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output.unflatten(1, query.shape[1:3])


def _block(window: int) -> int:
    """Local queries that share one span of keys. Fewer waste less attention, and more copy the keys less often."""
    return max(64, window // 4)


@lru_cache(maxsize=1)  # all layers of a pass use the same one
def _block_mask(start: int, blocks: int, group: int, sinks: int, window: int, like: tuple[Any, Any]) -> Tensor:
    (device, dtype), block = like, _block(window)
    first = start + block * torch.arange(blocks, device=device)[:, None, None]
    query = first + torch.arange(block, device=device).repeat(group)[:, None]
    key = first + torch.arange(-window, block, device=device)
    recent = (key >= sinks) & (key <= query) & (key > query - window)
    visible = torch.cat([torch.arange(sinks, device=device) <= query, recent], -1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None]


def windowed(query: Tensor, recent: list[Tensor], sinks: list[Tensor], start: int, scale: float) -> Tensor:
    """Local attention in O(tokens x window), for queries from position `start` on.

    `recent` holds keys and values from one window before `start`, and `sinks` those of the first positions.
    """
    batch, heads, group, tokens, width = query.shape
    block = _block(window := recent[0].shape[2] - tokens)
    blocks, spare = -(-tokens // block), -tokens % block

    def spans(near: Tensor, first: Tensor) -> Tensor:
        near = pad(near, (0, 0, 0, spare)).unfold(2, window + block, block).mT
        return torch.cat([first[:, :, None].expand(-1, -1, blocks, -1, -1), near], 3).flatten(0, 1)

    # A group's query heads become more query positions of their one KV head.
    folded = pad(query, (0, 0, 0, spare)).unflatten(3, (blocks, block)).transpose(2, 3)
    mask = _block_mask(start, blocks, group, sinks[0].shape[2], window, (query.device, query.dtype))
    key, value = map(spans, recent, sinks)
    output = scaled_dot_product_attention(
        folded.reshape(batch * heads, blocks, -1, width), key, value, mask, scale=scale
    )
    return output.reshape(folded.shape).transpose(2, 3).flatten(3, 4)[:, :, :, :tokens]


def local(query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: int, window: int) -> Tensor:
    """Local attention over whole rows."""
    recent, first = [pad(x, (0, 0, window, 0)) for x in (key, value)], [x[:, :, :sinks] for x in (key, value)]
    return windowed(query, recent, first, 0, scale)


class Heads:
    """One layer's KV heads, parted into the global and the local ones."""

    def __init__(self, is_global: Tensor, device: torch.device) -> None:
        self.parts = [flags.nonzero()[:, 0].to(device) for flags in (is_global, ~is_global)]
        self._back = torch.cat(self.parts).argsort()

    def apply(self, functions: tuple[Callable[..., Tensor], Callable[..., Tensor]], *tensors: Tensor) -> Tensor:
        """The first function on the global heads of the tensors, and the second on the local ones."""
        for function, part in zip(functions, self.parts, strict=True):
            if len(part) == len(self._back):
                return function(*tensors)
        outputs = [
            f(*(x.index_select(1, part) for x in tensors)) for f, part in zip(functions, self.parts, strict=True)
        ]
        return torch.cat(outputs, 1).index_select(1, self._back)


def uncached(plan: Plan, device: torch.device) -> Attend:
    """The plan's attention over whole rows. It has gradients."""
    layers = [Heads(flags, device) for flags in plan.is_global]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        functions = partial(causal, scale=scale), partial(local, scale=scale, sinks=plan.sinks, window=plan.window)
        return layers[layer].apply(functions, query, key, value)

    return attend
