"""The split KV cache: every position for global heads, and for local ones the sinks and a ring buffer.

Unlike in StreamingLLM (Xiao et al., 2023), positions stay absolute, so keys are cached after RoPE.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import DynamicCache

from jobs.bench.attention import HeadSplit, causal_attention, hidden_states, windowed_attention
from jobs.bench.model import compute_dtype, head_dim, max_context
from jobs.bench.plan import Plan
from shared.model.attention import decode_varlen, flash_takes
from shared.model.families import has_experts, has_steady_rope
from shared.model.graphs import capture
from shared.model.tuning import agrees, is_tuned

_PROBE_SLOTS = 1100  # enough for the kernel to split a row's keys


def ring_slots(positions: Tensor, sinks: int, window: int) -> Tensor:
    """The slot of each position in a local head's cache."""
    return torch.where(positions < sinks, positions, sinks + (positions - sinks) % window)


def _attend_masked(query: Tensor, store: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`query` [batch, heads, group, head_dim] reads all slots. A group's heads become positions of their KV head."""
    return scaled_dot_product_attention(query, store[0], store[1], mask, scale=scale)


def _attend_live(query: Tensor, store: Tensor, starts: Tensor, used: Tensor, scale: float) -> Tensor:
    """The same, reading only the `used` slots of each head. `starts` and `used` may be longer than needed."""
    query, key, value = (each.flatten(0, 1) for each in (query, *store))
    output = decode_varlen(query, key, value, starts[:, : len(query) + 1], used[: len(query)], scale)
    return output.unflatten(0, store.shape[1:3])


def _row_starts(rows: int, slots: int, device: torch.device) -> Tensor:
    queries = torch.arange(rows + 1, dtype=torch.int32, device=device)
    return torch.stack([queries, queries * slots])


def _can_read_live(config: Any, like: Tensor) -> bool:
    """Whether flash attention takes this model's heads, and agrees with a mask on a store that is partly filled."""
    generator, group = (
        torch.Generator(like.device).manual_seed(0),
        config.num_attention_heads // config.num_key_value_heads,
    )
    random = partial(torch.randn, generator=generator, device=like.device, dtype=like.dtype)
    query, store = random(2, 2, group, head_dim(config)), random(2, 2, 2, _PROBE_SLOTS, head_dim(config))
    used = torch.arange(1, 5, dtype=torch.int32, device=like.device) ** 5
    mask = torch.arange(_PROBE_SLOTS, device=like.device) < used.view(2, 2, 1, 1)
    starts, scale = _row_starts(4, _PROBE_SLOTS, like.device), head_dim(config) ** -0.5
    # Row by row, or the row of one key would hide the others.
    return flash_takes(query) and agrees(
        "flash decoding",
        lambda: _attend_masked(query, store, mask, scale).flatten(0, 1).unbind(),
        lambda: _attend_live(query, store, starts, used, scale).flatten(0, 1).unbind(),
    )


def storage_bytes(tensors: list[Tensor]) -> int:
    """The bytes that are really allocated behind these tensors, whatever their views show."""
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


class _RecurrentStates(DynamicCache):  # type: ignore[misc]
    """transformers' cache for the recurrent layers of a hybrid model. It keeps no keys or values."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


class SplitDecoder:
    """Prefill and decode for rows of one length, with a model that `use_split_attention` has switched over."""

    def __init__(self, model: Any, plan: Plan, batch: int, capacity: int, graph: bool = False) -> None:
        context = max_context(model.config)
        if capacity > context:
            raise ValueError(f"A cache for this model holds at most {context} tokens, and {capacity} were asked for.")
        self.model, self.plan, self.capacity = model, plan, capacity
        self.seen = 0
        self._splits = [HeadSplit(is_global, model.device) for is_global in plan.is_global]
        # The sinks and the window of each layer's global and local heads. A global head's window is the whole row.
        self._rings = [((0, capacity), plan.ring(layer, capacity)) for layer in range(len(self._splits))]
        zeros = partial(torch.zeros, dtype=compute_dtype(model), device=model.device)
        # For each layer, the global and the local store. Each is [keys and values, batch, heads, slots, head_dim].
        self._stores = [
            [
                zeros(2, batch, len(heads), sum(ring), head_dim(model.config))
                for heads, ring in zip(split.indices, rings, strict=True)
            ]
            for split, rings in zip(self._splits, self._rings, strict=True)
        ]
        kinds = {ring for rings in self._rings for ring in rings if sum(ring)}
        self._slots = {ring: torch.arange(sum(ring), device=model.device) for ring in sorted(kinds)}
        self._recurrent = _RecurrentStates(config=model.config) if 0 in plan.native.values() else None
        # A step reads these two tensors and no Python number, so its shapes and its launches never change.
        self._token = zeros(batch, 1, dtype=torch.long)
        self._position = zeros(1, dtype=torch.long)
        self._dtype, rows = compute_dtype(model), batch * model.config.num_key_value_heads
        self._reads_live = is_tuned(model.device) and _can_read_live(model.config, zeros(0))
        self._starts = {ring: _row_starts(rows, sum(ring), model.device) for ring in kinds if self._reads_live}
        self.graph: Callable[[], Tensor] | None = None
        # Experts are chosen on the host, and the steps of a capture would stay in a recurrent state.
        is_static = has_steady_rope(model.config) and not has_experts(model.config) and self._recurrent is None
        if graph and is_tuned(model.device) and is_static and capacity > 1:
            self._capture()

    def kv_bytes(self) -> int:
        return storage_bytes([store for stores in self._stores for store in stores])

    def _advance(self, tokens: int) -> int:
        """Count more tokens as seen, and return the position of the first."""
        if self.seen + tokens > self.capacity:
            raise ValueError(f"The cache holds {self.capacity} tokens. Make one with a larger capacity.")
        self.seen += tokens
        return self.seen - tokens

    @torch.no_grad()
    def prefill(self, ids: Tensor) -> Tensor:
        """Add the chunk `ids` [batch, tokens], and return the logits [batch, vocab] after its last token."""
        start = self._advance(ids.shape[1])
        positions = torch.arange(start, self.seen, device=ids.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            full, ring = self._stores[layer]

            def on_global(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                full[0, :, :, start : self.seen] = key
                full[1, :, :, start : self.seen] = value
                return causal_attention(query, full[0, :, :, : self.seen], full[1, :, :, : self.seen], scale)

            def on_local(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                sinks, window = self._rings[layer][1]
                before = torch.arange(start - window, start, device=ids.device).clamp_min(sinks)
                earlier, recent = ring_slots(before, sinks, window), []
                # Of this chunk, a local head keeps the sinks and the last window.
                kept = [slice(max(0, sinks - start)), slice(max(0, sinks - start, len(positions) - window), None)]
                for store, new in zip(ring, (key, value), strict=True):
                    recent.append(torch.cat([store.index_select(2, earlier), new], 2))  # before the ring moves on
                    for part in kept:
                        store.index_copy_(2, ring_slots(positions[part], sinks, window), new[:, :, part])
                return windowed_attention(query, recent, list(ring[:, :, :, :sinks]), start, scale)

            return self._splits[layer].apply(on_global, on_local, query, key, value)

        return self.model.lm_head(hidden_states(self.model, ids, attend, positions[None], self._recurrent)[:, -1])

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Add one token to each row, and return the logits [batch, vocab]. The next step may overwrite them."""
        self._position.fill_(self._advance(1))
        self._token.copy_(tokens.view(-1, 1))
        return (self.graph or self.static_step)()

    def static_step(self) -> Tensor:
        """The part of `step` that a graph captures."""
        position = self._position
        written = {ring: ring_slots(position, *ring) for ring in self._slots}
        readers: dict[tuple[int, int], Callable[..., Tensor]] = {}
        for ring, slots in self._slots.items():
            if self._reads_live:
                used = (position + 1).clamp_max(len(slots)).int().repeat(self._starts[ring].shape[1] - 1)
                readers[ring] = partial(_attend_live, starts=self._starts[ring], used=used)
            else:
                mask = torch.where(slots <= position, 0, -torch.inf).to(self._dtype)[None]
                readers[ring] = partial(_attend_masked, mask=mask)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            def on_store(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                store, ring = self._stores[layer][index], self._rings[layer][index]
                store.index_copy_(3, written[ring], torch.stack([key, value]))
                return readers[ring](query[:, :, :, 0], store, scale=scale)[:, :, :, None]

            return self._splits[layer].apply(partial(on_store, 0), partial(on_store, 1), query, key, value)

        return self.model.lm_head(hidden_states(self.model, self._token, attend, position[None], self._recurrent)[:, 0])

    @torch.no_grad()
    def _capture(self) -> None:
        """Capture a step at position 0, and try it at 1. Real tokens overwrite what this writes at both."""

        def second_step(step: Callable[[], Tensor]) -> list[Tensor]:
            self._token.fill_(1)
            self._position.fill_(1)
            return [step()]

        def plain() -> list[Tensor]:
            self.static_step()
            return second_step(self.static_step)

        def tuned() -> list[Tensor]:
            self._token.zero_()
            self._position.zero_()
            self.graph = capture(self.static_step, self.model.device)
            return second_step(self.graph)

        if not agrees("captured decoding", plain, tuned):
            self.graph = None
