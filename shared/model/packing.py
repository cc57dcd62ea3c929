"""Batches of rows: laid end to end with attention kept inside each row, or padded to the longest.

In a flat batch, rows that begin alike, with one system prompt say, hold that beginning once. A causal model gives it
the same states in each of them, so loss and gradients are those of the separate rows.
"""

import bisect
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from shared.data.examples import Example
from shared.model.attention import causal_varlen, flash_takes
from shared.model.devices import upload
from shared.model.tuning import Tuned

ATTENTION = "strop_packed"
# Rows go through attention together while the shortest has this share of the longest's length.
# On a GPU, few calls matter more than a little padding inside them.
_ALIKE = {"cpu": 0.9, "cuda": 0.5}
_SHORT_ROW = 1024
_LEAST_FILLED = 0.85  # of a padded batch


@dataclass(frozen=True)
class Batch:
    """Rows that are padded on the right, where a causal model never looks. Indices count the flattened `ids`."""

    ids: Tensor  # [rows, longest]
    scored: Tensor  # [targets]: the index of the token that predicts each target
    targets: Tensor  # [targets]
    target_rows: Tensor  # [targets]: the row of each
    row_index: Tensor  # [tokens of whole rows]: their indices, row after row
    token_rows: Tensor  # [tokens of whole rows]: the row of each
    rows: int

    def sum_targets(self, values: Tensor) -> Tensor:
        """[targets] to [rows]."""
        return values.new_zeros(self.rows).index_add(0, self.target_rows, values)

    def sum_tokens(self, values: Tensor) -> Tensor:
        """[tokens, width] to [rows, width]."""
        return values.new_zeros(self.rows, values.shape[1]).index_add(0, self.token_rows, values[self.row_index])


@dataclass(frozen=True)
class Packed(Batch):
    """A flat batch, whose `ids` are [1, tokens]. Attention gathers them into rows: in padded groups, or end to end."""

    positions: Tensor  # [1, tokens]
    groups: list[tuple[int, int]]  # the rows and the length of each call to attention
    pad_index: Tensor  # [padded tokens]: flat to padded
    unpad_index: Tensor  # [tokens]: padded to flat
    flat_index: Tensor  # [tokens]: end to end to flat
    row_starts: Tensor  # [rows + 1], in int32
    longest: int


def common_prefix(first: Example, second: Example) -> int:
    return len(os.path.commonprefix([first.ids[:-1], second.ids[:-1]]))


def split_rows(rows: list[Example], multiple: int, budget: int, share: bool = True) -> list[list[Example]]:
    """Split rows into a multiple of `multiple` even batches, each within `budget` tokens unless it is a single row."""
    rows = sorted(rows)
    # Attention still holds a shared token once for each row, which is about an eighth of a token's memory.
    shared = [0, *(common_prefix(*pair) * 7 // 8 * share for pair in itertools.pairwise(rows))]

    def fill(limit: int) -> list[list[Example]]:
        batches: list[list[Example]] = []
        size = 0
        for row, common in zip(rows, shared, strict=True):
            size += len(row.ids) - 1 - common
            if not batches or size > limit:
                batches.append([])
                size = len(row.ids) - 1
            batches[-1].append(row)
        return batches

    return _even_batches(fill, budget, multiple)


def split_by_length(rows: list[Example], multiple: int, budget: int) -> list[list[Example]]:
    """As `split_rows`, for padded batches. Rows of like length go together, and the padding counts."""
    rows = sorted(rows, key=lambda row: -len(row.ids))

    def fill(limit: int) -> list[list[Example]]:
        batches: list[list[Example]] = []
        size = 0
        for row in rows:
            size += len(row.ids) - 1
            padded = (len(batches[-1]) + 1) * (len(batches[-1][0].ids) - 1) if batches else 0
            if not batches or padded > limit or size < _LEAST_FILLED * padded:
                batches.append([])
                size = len(row.ids) - 1
            batches[-1].append(row)
        return batches

    return _even_batches(fill, budget, multiple)


def _even_batches(fill: Callable[[int], list[list[Example]]], budget: int, multiple: int) -> list[list[Example]]:
    """`fill(limit)` with the lowest limit that takes no more passes on each rank than `budget` does."""
    count = len(fill(budget))
    count += -count % multiple
    batches = fill(bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= count))
    return batches + [[] for _ in range(count - len(batches))]


def one_by_one(rows: list[Example], multiple: int) -> list[list[Example]]:
    """A batch for each row, and empty ones up to a multiple of `multiple`."""
    return [[row] for row in sorted(rows, key=lambda row: len(row.ids))] + [[] for _ in range(-len(rows) % multiple)]


def _or_unscored(rows: list[Example]) -> list[Example]:
    """No rows give a batch that scores nothing, because all ranks must take the same number of passes."""
    return rows or [Example([0, 0], [False, False])]


def _joined(parts: list[Any], device: torch.device) -> Tensor:
    return upload(torch.from_numpy(np.concatenate(parts)), device)


def _batch(rows: list[Example], ids: Tensor, row_indices: list[Any]) -> Batch:
    """`row_indices` has, for each row, the index of each of its tokens in the flattened `ids`."""
    trained = [np.array(row.is_answer[1:]) for row in rows]
    scored = [indices[mask] for indices, mask in zip(row_indices, trained, strict=True)]
    targets = [np.array(row.ids[1:])[mask] for row, mask in zip(rows, trained, strict=True)]
    target_rows, token_rows = ([np.repeat(np.arange(len(rows)), list(map(len, x)))] for x in (scored, row_indices))
    parts = {"scored": scored, "targets": targets, "target_rows": target_rows}
    parts |= {"row_index": row_indices, "token_rows": token_rows}
    return Batch(ids, **{name: _joined(part, ids.device) for name, part in parts.items()}, rows=len(rows))


def pad(rows: list[Example], device: torch.device) -> Batch:
    rows = _or_unscored(rows)
    longest = max(len(row.ids) for row in rows) - 1
    ids = _joined([np.pad(row.ids[:-1], (0, longest + 1 - len(row.ids)), "edge") for row in rows], device)
    row_indices = [number * longest + np.arange(len(row.ids) - 1) for number, row in enumerate(rows)]
    return _batch(rows, ids.view(len(rows), longest), row_indices)


def pack(rows: list[Example], device: torch.device, share: bool = True) -> Packed:
    """With `share`, each row holds only what follows its common prefix with the row before."""
    rows = _or_unscored(rows)
    ids, positions = [], []
    row_indices: list[Any] = []  # for each row, the index of each of its tokens in the flat batch
    size = 0
    for number, row in enumerate(rows):
        common = common_prefix(rows[number - 1], row) if number and share else 0
        tokens = np.array(row.ids)
        ids.append(tokens[common:-1])
        positions.append(np.arange(common, len(tokens) - 1))
        new_indices = np.arange(size, size + len(ids[-1]))
        row_indices.append(np.concatenate([row_indices[-1][:common], new_indices]) if number else new_indices)
        size += len(new_indices)

    groups: list[tuple[int, int]] = []
    pad_index, unpad_index, offset = [], np.empty(size, np.int64), 0
    for indices in sorted(row_indices, key=len, reverse=True):
        joins_group = groups and len(indices) >= _ALIKE[device.type] * groups[-1][1]
        count, length = groups.pop() if joins_group else (0, len(indices))
        groups.append((count + 1, length))
        unpad_index[indices] = offset + np.arange(len(indices))
        pad_index.append(np.pad(indices, (0, length - len(indices))))  # causal attention never looks at this padding
        offset += length

    row_index, row_starts = np.concatenate(row_indices), np.cumsum([0, *map(len, row_indices)], dtype=np.int32)
    flat_index = np.empty(size, np.int64)
    flat_index[row_index] = np.arange(len(row_index))

    return Packed(
        **vars(_batch(rows, _joined(ids, device)[None], row_indices)),
        positions=_joined(positions, device)[None],
        groups=groups,
        pad_index=_joined(pad_index, device),
        unpad_index=_joined([unpad_index], device),
        flat_index=_joined([flat_index], device),
        row_starts=_joined([row_starts], device),
        longest=groups[0][1],
    )


def _eager_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Causal attention on [rows, heads, length, width]. For short rows on a CPU in bf16, twice as fast as SDPA."""
    _, heads, length, width = query.shape
    group = heads // key.shape[1]
    mask = query.new_full((length, length), -torch.inf).triu_(1).repeat(group, 1)
    scores = torch.baddbmm(mask, query.reshape(-1, group * length, width), key.flatten(0, 1).mT, alpha=scale)
    return (scores.softmax(-1) @ value.flatten(0, 1)).view(query.shape)


def _attend_in_groups(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, scale: float, dropout: float, window: int | None
) -> Tensor:
    sizes = [count * length for count, length in packed.groups]
    parts = [x.index_select(0, packed.pad_index).split(sizes) for x in (query, key, value)]
    outputs = []
    for shape, *inputs in zip(packed.groups, *parts, strict=True):
        q, k, v = (x.unflatten(0, shape).transpose(1, 2) for x in inputs)
        if window and window < shape[1]:
            seen = q.new_ones(shape[1], shape[1], dtype=torch.bool).tril_().triu_(1 - window)
            output = scaled_dot_product_attention(q, k, v, seen, dropout, scale=scale, enable_gqa=True)
        elif q.is_cpu and q.dtype == torch.bfloat16 and shape[1] <= _SHORT_ROW and not dropout:
            output = _eager_attention(q, k, v, scale)
        else:
            output = scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, packed.unpad_index)


def _attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, packed: Packed, scale: float, _: float, window: int | None
) -> Tensor:
    """One call without padding, whose arguments do not make compiled code depend on the rows' lengths."""
    q, k, v = (x.index_select(0, packed.row_index) for x in (query, key, value))
    return causal_varlen(q, k, v, packed.row_starts, packed.longest, scale, window).index_select(0, packed.flat_index)


_attend_tuned = Tuned("variable-length attention", _attend_in_groups, _attend_varlen)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed: Packed,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention function: [1, heads, tokens, width] in, and [1, tokens, heads, width] out."""
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    attend = _attend_tuned if flash_takes(value) and not dropout else _attend_in_groups
    window = sliding_window or getattr(module, "sliding_window", None)  # Qwen2-MoE leaves it to the mask
    return attend(q, k, v, packed, scaling, dropout, window)[None], None


AttentionInterface.register(ATTENTION, _attend)
