"""Generating text, token by token and in batches."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from shared.errors import InputError
from shared.model.captured_decoding import CapturedDecoder, can_capture, positions_of
from shared.model.devices import upload

FINAL_STATE = -1  # as a tap: what the head reads. It comes last
_ATTENTION = "strop_grouped"
_FEW_QUERIES = 64
_TYPICAL_TOKENS = 16


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """SDPA with each group of query heads folded into the tokens, which spares a copy of the cache for each head."""
    batch, heads, tokens, _ = query.shape
    if tokens > _FEW_QUERIES or (mask is None and tokens > 1) or (mask is not None and mask.shape[1] > 1):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    group = heads // key.shape[1]
    folded = query.reshape(batch, key.shape[1], group * tokens, -1)
    mask = None if mask is None else mask.repeat(1, 1, group, 1)
    output = scaled_dot_product_attention(folded, key, value, mask, scale=options.get("scaling"))
    return output.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


class _PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """A cache layer that allocates ahead. The stock one copies itself for every token."""

    _buffers: Sequence[Tensor] = ()

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key, value)
        start = self.get_seq_length()
        end = start + key.shape[2]
        if not self._buffers or end > self._buffers[0].shape[2] or len(key) != len(self._buffers[0]):
            self._buffers = [x.new_empty((*x.shape[:2], end + max(128, end // 4), x.shape[3])) for x in (key, value)]
            if start:
                self._buffers[0][:, :, :start], self._buffers[1][:, :, :start] = self.keys, self.values
        self._buffers[0][:, :, start:end], self._buffers[1][:, :, start:end] = key, value
        self.keys: Tensor = self._buffers[0][:, :, :end]
        self.values: Tensor = self._buffers[1][:, :, :end]
        return self.keys, self.values


class Decoder:
    """Runs a model with a cache. It also returns the outputs of the layers in `taps`, side by side."""

    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self.model, self.device = model.eval().requires_grad_(False), model.device
        self._tapped: list[Tensor] = []
        self._is_on_one_device = len({parameter.device for parameter in model.parameters()}) == 1
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        if model.config._attn_implementation == "sdpa":
            model.set_attn_implementation(_ATTENTION)
        depth = model.config.get_text_config().num_hidden_layers
        stacks = [
            each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList) and len(each) == depth
        ]
        if taps and not stacks:
            raise InputError(f"--model is a {model.config.model_type}, in which draft finds no list of {depth} layers.")
        tapped = self._tapped  # a hook that held `self` would keep the weights in memory until a garbage collection
        self._hooks = [
            module.register_forward_hook(lambda _, __, x: tapped.append(x if isinstance(x, Tensor) else x[0]))
            for module in (model.get_decoder() if tap == FINAL_STATE else stacks[0][tap] for tap in taps)
        ]

    def stock(self) -> Any:
        """Remove the hooks and the faster attention, and return the model as transformers loaded it."""
        for hook in self._hooks:
            hook.remove()
        if self.model.config._attn_implementation == _ATTENTION:
            self.model.set_attn_implementation("sdpa")
        return self.model

    def new_cache(self) -> Any:
        cache = DynamicCache(config=self.model.config)
        cache.layers = [_PreallocatedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
        return cache

    @torch.no_grad()
    def run(self, ids: Tensor, cache: Any = None, keep: int = 1, **inputs: Any) -> tuple[Tensor, Tensor]:
        """Map `ids` [batch, tokens] to logits [batch, keep, vocabulary] and states [batch, tokens, taps x width]."""
        self._tapped.clear()
        if self._keeps_logits:
            # Given a number and not positions, Gemma 4 runs its last layers on those tokens alone.
            positions: Any = keep
            if self._hooks:
                positions = torch.arange(ids.shape[1] - keep, ids.shape[1], device=self.device)
                positions = positions if self._is_on_one_device else positions.tolist()  # the head may be elsewhere
            inputs["logits_to_keep"] = positions
        logits = self.model(input_ids=ids, past_key_values=cache, use_cache=cache is not None, **inputs).logits
        states = [each.to(self.device) for each in self._tapped] or [logits.new_empty((*ids.shape, 0))]
        self._tapped.clear()
        return logits[:, -keep:].to(self.device), torch.cat(states, -1)

    def states(self, ids: list[int]) -> Tensor:
        return self.run(upload(torch.tensor([ids]), self.device))[1][0]

    @cached_property
    def _captures(self) -> bool:
        return not self._hooks and self._is_on_one_device and can_capture(self.model)

    def generate(
        self,
        prompts: list[list[int]],
        rooms: list[int],
        stop_ids: list[int],
        temperature: float,
        seed: int,
        top_k: int = 0,
    ) -> tuple[list[list[int]], list[Tensor]]:
        """Answer a batch of prompts, each with at most its number of tokens in `rooms`. Temperature 0 is greedy.

        Also returns each row's tapped states, [prompt + answer - 1, taps x width].
        """
        (ids, mask), cache = _pad_left(prompts, self.device), self.new_cache()
        positions, generator = positions_of(mask), torch.Generator(self.device).manual_seed(seed)
        answers: list[list[int]] = [[] for _ in prompts]
        states: list[list[Tensor]] = [[] for _ in prompts]
        rows, open_rows = list(range(len(prompts))), set(range(len(prompts)))
        captured = CapturedDecoder(self.model, len(ids), ids.shape[1] + max(rooms)) if self._captures else None
        while open_rows:
            if captured:
                logits = (captured.step(ids[:, 0]) if answers[0] else captured.prefill(ids, mask))[:, None]
                tapped = torch.empty(*ids.shape, 0)
            else:
                logits, tapped = self.run(ids, cache, attention_mask=mask, position_ids=positions)
            ids = choose(logits[:, -1], temperature, generator, top_k)[:, None]
            for row, token, seen in zip(rows, ids[:, 0].tolist(), tapped.to("cpu").unbind(), strict=True):
                if row in open_rows:
                    states[row].append(seen if answers[row] else seen[-len(prompts[row]) :])
                    answers[row].append(token)
                    if token in stop_ids or len(answers[row]) >= rooms[row]:
                        open_rows.remove(row)
            if captured:  # its shapes are fixed, so finished rows stay
                continue
            mask, positions = torch.cat([mask, torch.ones_like(mask[:, :1])], 1), positions[:, -1:] + 1
            # Finished rows leave in groups, because that copies the cache; one at the end of the context, at once.
            at_limit = any(len(answers[row]) >= rooms[row] for row in rows)
            if open_rows and (len(open_rows) <= 0.75 * len(rows) or at_limit):
                kept = torch.tensor([at for at, row in enumerate(rows) if row in open_rows], device=self.device)
                cache.reorder_cache(kept)
                rows, ids, mask, positions = sorted(open_rows), ids[kept], mask[kept], positions[kept]
        return answers, [torch.cat(each) for each in states]


def probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).softmax(-1)


def choose(logits: Tensor, temperature: float, generator: torch.Generator | None, top_k: int = 0) -> Tensor:
    """Sample a token [batch] from `logits` [batch, vocabulary]. Temperature 0 is greedy."""
    if not temperature:
        return logits.max(-1).indices
    if 0 < top_k < logits.shape[-1]:
        best, tokens = logits.topk(top_k)
        return tokens.gather(1, choose(best, temperature, generator)[:, None])[:, 0]
    return torch.multinomial(probabilities(logits, temperature), 1, generator=generator)[:, 0]


def _pad_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids and the attention mask, both [batch, longest]."""
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left").to(device)
    return ids.clamp_min(0), ids >= 0


def stock_generate(model: Any, prompts: list[list[int]], stop_ids: list[int], max_new_tokens: int) -> list[list[int]]:
    """Greedy answers by transformers' own `generate`, for checks: that is what the model's users will call."""
    ids, mask = _pad_left(prompts, model.device)
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    model.generation_config = GenerationConfig(
        max_new_tokens=max(1, min(max_new_tokens, room - ids.shape[1])), eos_token_id=stop_ids or None, pad_token_id=0
    )
    answers = model.generate(ids, attention_mask=mask.long(), use_cache=True)[:, ids.shape[1] :].tolist()
    ends = (next((at + 1 for at, token in enumerate(answer) if token in stop_ids), None) for answer in answers)
    return [answer[:end] for answer, end in zip(answers, ends, strict=True)]


def _can_lay_out(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _forward(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_TOKENS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, layer.bias, "none", [], "")


@contextmanager
def laid_out_for_decoding(*models: nn.Module) -> Iterator[None]:
    """Use oneDNN's weight layout on a CPU, which can halve the time of a product.

    That is a second copy of the linear weights, and passes no gradients. On a GPU nothing changes.
    """
    layers = {each for model in models for each in model.modules() if type(each) is nn.Linear}
    layers = {layer for layer in layers if "forward" not in vars(layer) and _can_lay_out(layer.weight)}
    try:
        for layer in layers:
            vars(layer)["forward"] = _forward(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
