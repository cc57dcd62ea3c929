"""Before any timing: cached decoding against an uncached pass of stock attention under an explicit mask."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from jobs.bench.attention import use_split_attention
from jobs.bench.cache import SplitDecoder
from jobs.bench.plan import Plan

TOLERANCE = 1e-3  # on a logit in fp32; a window that is one short shows as a hundredth or more
_EXTRA_STEPS = 8


def gate_length(sinks: int, window: int) -> int:
    return sinks + 2 * window + 2 * _EXTRA_STEPS


@torch.no_grad()
def masked_logits(model: Any, plan: Plan, ids: Tensor) -> Tensor:
    """Shares no code with the cache. For a plan without local heads, this is plain transformers."""
    i, j = torch.arange(ids.shape[1], device=ids.device)[:, None], torch.arange(ids.shape[1], device=ids.device)
    group = model.config.num_attention_heads // model.config.num_key_value_heads

    def with_mask(module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_global = plan.is_global[module.layer_idx].repeat_interleave(group).to(ids.device)[:, None, None]
        visible = (j <= i) & (is_global | (j < plan.sinks) | (i - j < plan.window))
        return arguments, keywords | {"attention_mask": visible[None]}

    use_split_attention(model, False)
    with ExitStack() as hooks:
        for block in () if plan.is_global.all() else model.model.layers:
            hooks.enter_context(block.self_attn.register_forward_pre_hook(with_mask, with_kwargs=True))
        logits: Tensor = model(input_ids=ids, use_cache=False).logits
    return logits


@torch.no_grad()
def compare(model: Any, plan: Plan, ids: Tensor, graph: bool) -> dict[str, float]:
    """`ids` is [rows, gate_length]. Each schedule gives the sizes of its prefill chunks and its number of steps."""
    wanted, ring, length = masked_logits(model, plan, ids), plan.sinks + plan.window, ids.shape[1]
    use_split_attention(model)
    short = max(1, ring - _EXTRA_STEPS)
    schedules = [
        ([1], _EXTRA_STEPS),  # through the sinks
        ([short], length - short if not plan.is_global.all() else 2 * _EXTRA_STEPS),  # fills the ring and wraps it
        ([length - _EXTRA_STEPS], _EXTRA_STEPS),
        ([2, ring + 1, 3, length - ring - 6 - _EXTRA_STEPS], _EXTRA_STEPS),
    ]
    figures = []
    for chunks, steps in schedules:
        decoder = SplitDecoder(model, plan, len(ids), length, graph)
        for number, size in enumerate([*chunks, *[1] * steps]):
            tokens = ids[:, decoder.seen : decoder.seen + size]
            ours = (decoder.prefill(tokens) if number < len(chunks) else decoder.step(tokens)).float()
            theirs = wanted[:, decoder.seen - 1].float()
            gap, agree = (ours - theirs).abs(), (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
            figures.append(
                torch.stack([gap.max(), gap.mean(), (ours.softmax(-1) - theirs.softmax(-1)).abs().max(), agree])
            )
    largest, mean = torch.stack(figures).amax(0).tolist(), torch.stack(figures).mean(0).tolist()
    return {
        "max_logit_difference": largest[0],
        "mean_logit_difference": mean[1],
        "max_probability_difference": largest[2],
        "top_token_agreement": mean[3],
    }
