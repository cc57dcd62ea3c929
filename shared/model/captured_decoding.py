"""Decoding a batch by replaying one captured step on transformers' static cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import StaticLayer

from shared.model.families import family_of, has_experts, has_steady_rope
from shared.model.graphs import capture
from shared.model.tuning import agrees, is_tuned

_LEAST_CAPACITY = 4  # capturing takes a few steps
_PROBE_PROMPT, _PROBE_STEPS = 8, 4


class _StaticLayer(StaticLayer):  # type: ignore[misc]
    """Under autocast, RoPE leaves the keys in fp32 beside values in 16 bits."""

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(key.to(value.dtype), value, *args, **kwargs)


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp_min(0)


class CapturedDecoder:
    """For `batch` rows of up to `capacity` tokens, padding included. Both methods return logits [batch, vocabulary]."""

    @torch.no_grad()
    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        capacity = max(capacity, _LEAST_CAPACITY)
        self._model, self._cache = model, StaticCache(config=model.config, max_cache_len=capacity)
        self._cache.layers = [
            _StaticLayer(capacity) if type(layer) is StaticLayer else layer for layer in self._cache.layers
        ]
        self._mask = torch.ones(batch, capacity, dtype=torch.bool, device=model.device)
        self._positions = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        # The look-up stays outside the graph, because qat's embedding is not on the device.
        self._embedded = model.get_input_embeddings()(self._positions).clone()
        self._replay = capture(self._static_step, model.device)

    def _logits(self, **inputs: Tensor) -> Tensor:
        return self._model(**inputs, past_key_values=self._cache, use_cache=True, logits_to_keep=1).logits[:, -1]

    def _static_step(self) -> Tensor:
        self._positions += 1
        return self._logits(inputs_embeds=self._embedded, attention_mask=self._mask, position_ids=self._positions)

    @torch.no_grad()
    def prefill(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Start on `ids` [batch, tokens], which are padded on the left."""
        self._cache.reset()
        self._mask.fill_(True)[:, : mask.shape[1]] = mask
        positions = positions_of(mask)
        self._positions.copy_(positions[:, -1:])
        return self._logits(input_ids=ids, attention_mask=mask, position_ids=positions)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        self._embedded.copy_(self._model.get_input_embeddings()(tokens[:, None]))
        return self._replay()


@torch.no_grad()
def can_capture(model: Any) -> bool:
    """Whether no Python number changes between this model's steps, and a captured step then gives the plain logits."""
    config, device = model.config.get_text_config(), model.device
    is_static = has_steady_rope(config) and not getattr(config, "sliding_window", None) and not has_experts(config)
    is_static &= family_of(config).plain_head
    if not (is_tuned(device) and is_static) or getattr(model, "is_quantized", False):
        return False
    ids = torch.arange(2 * (_PROBE_PROMPT + _PROBE_STEPS), device=device).view(2, -1) % config.vocab_size
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, : _PROBE_PROMPT // 2] = False

    def plain() -> list[Tensor]:
        inputs = {"attention_mask": mask, "position_ids": positions_of(mask), "use_cache": True}
        logits = model(input_ids=ids, past_key_values=DynamicCache(config=model.config), **inputs).logits
        return [logits[:, _PROBE_PROMPT:]]

    def tuned() -> list[Tensor]:
        decoder = CapturedDecoder(model, *ids.shape)
        decoder.prefill(ids[:, :_PROBE_PROMPT], mask[:, :_PROBE_PROMPT])
        return [torch.stack([decoder.step(tokens).clone() for tokens in ids[:, _PROBE_PROMPT:].T], 1)]

    return agrees("captured decoding", plain, tuned)
