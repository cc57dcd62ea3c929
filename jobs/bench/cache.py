"""The split KV cache: all positions for global heads, and for local ones the sinks and a ring."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jobs.bench.attention import Heads, causal, final_states, windowed
from jobs.bench.plan import Plan, head_dim, steady_context

_GRAPH_WARMUPS = 2


def ring_slots(positions: Tensor, sinks: int, window: int) -> Tensor:
    return torch.where(positions < sinks, positions, sinks + (positions - sinks) % window)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: each stream keeps a cuBLAS workspace, which would count in later peaks."""
    return torch.cuda.Stream(device)


def storage_bytes(tensors: list[Tensor]) -> int:
    """What is really allocated behind these tensors, whatever their views show."""
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


class SplitDecoder:
    """Prefill and decode for rows of one length, with a model that `use_split_attention` has switched over."""

    def __init__(self, model: Any, plan: Plan, batch: int, capacity: int, graph: bool = False) -> None:
        if capacity > (context := steady_context(model.config)):
            raise ValueError(f"A cache for this model holds at most {context} tokens, and {capacity} were asked for.")
        self.model, self.plan, self.capacity, self.seen = model, plan, capacity, 0
        device, lengths = model.device, (capacity, plan.sinks + plan.window)
        self._heads = [Heads(flags, device) for flags in plan.is_global]
        zeros = partial(torch.zeros, dtype=model.dtype, device=device)
        # For each layer, the global and the local store. Each is [keys and values, batch, heads, slots, width].
        self._stores = [
            [
                zeros(2, batch, len(part), slots, head_dim(model.config))
                for part, slots in zip(heads.parts, lengths, strict=True)
            ]
            for heads in self._heads
        ]
        self._slots = [torch.arange(slots, device=device) for slots in lengths]
        # A step reads these two tensors and no Python number, so its shapes and its launches never change.
        self._token, self._position = zeros(batch, 1, dtype=torch.long), zeros(1, dtype=torch.long)
        changing_rope = model.config.rope_parameters["rope_type"] in ("dynamic", "longrope")  # these read the position
        self.graph = self._capture() if graph and device.type == "cuda" and not changing_rope else None

    def kv_bytes(self) -> int:
        return storage_bytes([store for stores in self._stores for store in stores])

    def _advance(self, tokens: int) -> int:
        if self.seen + tokens > self.capacity:
            raise ValueError(f"The cache holds {self.capacity} tokens. Make one with a larger capacity.")
        self.seen += tokens
        return self.seen - tokens

    @torch.no_grad()
    def prefill(self, ids: Tensor) -> Tensor:
        """Add a chunk of tokens, and return the logits after its last one."""
        start, sinks, window = self._advance(ids.shape[1]), self.plan.sinks, self.plan.window
        positions = torch.arange(start, self.seen, device=ids.device)
        earlier = ring_slots(torch.arange(start - window, start, device=ids.device).clamp_min(sinks), sinks, window)
        first, last = slice(max(0, sinks - start)), slice(max(0, sinks - start, len(positions) - window), None)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            whole, ring = self._stores[layer]

            def on_global(query: Tensor, *new: Tensor) -> Tensor:
                for store, part in zip(whole, new, strict=True):
                    store[:, :, start : self.seen] = part
                return causal(query, whole[0, :, :, : self.seen], whole[1, :, :, : self.seen], scale)

            def on_local(query: Tensor, *new: Tensor) -> Tensor:
                recent = []
                for store, part in zip(ring, new, strict=True):
                    recent.append(torch.cat([store.index_select(2, earlier), part], 2))  # before the ring moves on
                    for kept in (first, last):
                        store.index_copy_(2, ring_slots(positions[kept], sinks, window), part[:, :, kept])
                return windowed(query, recent, list(ring[:, :, :, :sinks]), start, scale)

            return self._heads[layer].apply((on_global, on_local), query, key, value)

        logits: Tensor = self.model.lm_head(final_states(self.model, ids, attend, positions[None])[:, -1])
        return logits

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Add one token to each row, and return the logits after it. They last until the next step."""
        self._position.fill_(self._advance(1))
        self._token.copy_(tokens.view(-1, 1))
        if self.graph is None:
            return self.static_step()
        self.graph[0].replay()
        return self.graph[1]

    def static_step(self) -> Tensor:
        position = self._position
        written = position, ring_slots(position, self.plan.sinks, self.plan.window)
        masks = [torch.where(slots <= position, 0, -torch.inf).to(self.model.dtype)[None] for slots in self._slots]

        def on_part(layer: int, part: int, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            store = self._stores[layer][part]
            store.index_copy_(3, written[part], torch.stack([key, value]))
            # A group's query heads become query positions of their one KV head.
            return scaled_dot_product_attention(query[:, :, :, 0], store[0], store[1], masks[part], scale=scale)[
                :, :, :, None
            ]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            functions = partial(on_part, layer, 0, scale), partial(on_part, layer, 1, scale)
            return self._heads[layer].apply(functions, query, key, value)

        logits: Tensor = self.model.lm_head(final_states(self.model, self._token, attend, position[None])[:, 0])
        return logits

    @torch.no_grad()
    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """On the empty cache: what these steps write at position 0 is overwritten by the first real token."""
        stream, graph = _capture_stream(self.model.device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_GRAPH_WARMUPS):
                self.static_step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            logits = self.static_step()
        return graph, logits
