"""The gate, which compares cached logits with those of stock attention under an explicit mask."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from jobs.bench.attention import use_split_attention
from jobs.bench.cache import SplitDecoder
from jobs.bench.model import compute_dtype
from jobs.bench.plan import Plan
from jobs.bench.results import add_table
from shared.logs import logger
from shared.model.generation import laid_out_for_decoding
from shared.run.report import Check, Report

_TOLERANCE = 1e-3  # on a logit in fp32; a window that is one short shows as a hundredth or more
_STEPS = 8

Metrics = dict[str, float]


def gate_length(plan: Plan) -> int:
    """Enough tokens to go twice round the plan's ring buffer, and to pass the model's own window."""
    return max([plan.sinks + 2 * plan.window, *plan.native.values()]) + 2 * _STEPS


def verify_cache(report: Report, name: str, model: Any, plan: Plan, ids: Tensor, graph: bool) -> None:
    """Add the gate's metrics to the report, and in fp32 its check. In bf16 even a correct cache would fail."""
    logger.info(f"Checking the cache: {name}")
    with laid_out_for_decoding(model):
        metrics = compare_logits(model, plan, ids, graph)
    report.metrics.setdefault("gate", {})[name] = metrics
    if compute_dtype(model) == torch.float32:
        reference = "stock transformers" if plan.is_dense else "an uncached pass with an explicit mask"
        detail = f"largest difference of a cached logit from {reference}, in fp32"
        report.checks.append(Check.at_most(f"gate_{name}", metrics["max_logit_difference"], _TOLERANCE, detail))


def report_gate(report: Report) -> None:
    columns = ["cache", "max logit diff", "mean logit diff", "max probability diff", "top-token agreement"]
    rows = [[name, *metrics.values()] for name, metrics in report.metrics["gate"].items()]
    add_table(report, "Cached against uncached", columns, rows)


@torch.no_grad()
def masked_logits(model: Any, plan: Plan, ids: Tensor) -> Tensor:
    """The reference logits [batch, tokens, vocab], by stock attention, which shares no code with the cache."""
    j = torch.arange(ids.shape[1], device=ids.device)
    i = j[:, None]
    group = model.config.num_attention_heads // model.config.num_key_value_heads

    def with_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_global = plan.is_global[module.layer_idx].repeat_interleave(group).to(ids.device)[:, None, None]
        visible = (j <= i) & (is_global | (j < plan.sinks) | (i - j < plan.window))
        return args, kwargs | {"attention_mask": visible[None]}

    use_split_attention(model, False)
    with ExitStack() as hooks:
        if not plan.is_dense:
            for block in (model.model.layers[layer] for layer in plan.layers):
                hooks.enter_context(block.self_attn.register_forward_pre_hook(with_mask, with_kwargs=True))
        return model(input_ids=ids, use_cache=False).logits


@torch.no_grad()
def compare_logits(model: Any, plan: Plan, ids: Tensor, graph: bool) -> Metrics:
    """Feed `ids` [batch, gate_length] through the cache in four ways, and compare its logits with `masked_logits`."""
    reference = masked_logits(model, plan, ids)
    use_split_attention(model)
    length = ids.shape[1]
    ring = plan.sinks + plan.window
    short = max(1, ring - _STEPS)
    schedules = [  # the sizes of the prefill chunks, and the number of decode steps
        ([1], _STEPS),  # through the sinks
        (
            [short],
            2 * _STEPS if plan.is_dense else ring + plan.window + 2 * _STEPS - short,
        ),  # fills the ring and wraps it
        ([length - _STEPS], _STEPS),
        ([2, ring + 1, 3, length - ring - 6 - _STEPS], _STEPS),
    ]
    measured = []
    for chunks, steps in schedules:
        decoder = SplitDecoder(model, plan, len(ids), length, graph)
        calls = [(decoder.prefill, size) for size in chunks] + [(decoder.step, 1)] * steps
        for feed, size in calls:
            cached = feed(ids[:, decoder.seen : decoder.seen + size]).float()
            uncached = reference[:, decoder.seen - 1].float()
            logit_gap = (cached - uncached).abs()
            prob_gap = (cached.softmax(-1) - uncached.softmax(-1)).abs()
            agrees = (cached.argmax(-1) == uncached.argmax(-1)).float()
            measured.append(torch.stack([logit_gap.max(), logit_gap.mean(), prob_gap.max(), agrees.mean()]))
    max_gaps, mean_gaps, prob_gaps, agreements = torch.stack(measured).T
    return {
        "max_logit_difference": max_gaps.max().item(),
        "mean_logit_difference": mean_gaps.mean().item(),
        "max_probability_difference": prob_gaps.max().item(),
        "top_token_agreement": agreements.mean().item(),
    }
