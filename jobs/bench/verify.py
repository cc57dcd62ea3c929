"""The gate, which compares cached logits with stock attention under an explicit mask, and each plan's quality.

Quality is perplexity and the loss on pass keys, because perplexity alone hides lost retrieval.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.bench.attention import hidden_states, uncached_attention, use_split_attention
from jobs.bench.cache import SplitDecoder
from jobs.bench.data import KEY_DIGITS, Data
from jobs.bench.distillation import sub_run
from jobs.bench.model import ModelLoader, compute_dtype
from jobs.bench.plan import Plan
from jobs.bench.results import add_table, checkpointed
from shared.data.examples import Example
from shared.logs import logger, track
from shared.model.generation import laid_out_for_decoding
from shared.model.losses import cross_entropy, kl_and_agreement
from shared.run.plots import Plot
from shared.run.report import Check, Figure, Report
from shared.run.run import Run

_TOLERANCE = 1e-3  # on a logit in fp32; a window that is one short shows as a hundredth or more
_STEPS = 8

Metrics = dict[str, float]


def gate_length(sinks: int, window: int) -> int:
    return sinks + 2 * window + 2 * _STEPS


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
            for block in model.model.layers:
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
        ([short], 2 * _STEPS if plan.is_dense else length - short),  # fills the ring and wraps it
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


def measure_quality(
    plans: dict[str, Plan], healed: dict[str, Path], draws: int, seed: int, models: ModelLoader, data: Data, run: Run
) -> dict[str, Metrics]:
    """The quality of each plan, of `draws` random plans of its size, and of its healed model as saved."""
    rows = data.rows(data.held_out, len(data.held_out) // data.length, data.length)
    examples = [data.with_pass_keys(row, str(number)) for number, row in enumerate(rows)]
    ids = torch.tensor(rows, device=models.compute.device)
    targets = ids[:, data.length // 2 :].flatten()
    dense = plans["dense"]
    dense_states = cache(lambda: second_half_states(models.load(), dense, ids, "dense"))

    @torch.no_grad()
    def measure(name: str, plan: Plan, folder: Path | None) -> Metrics:
        logger.info(f"Measuring quality: {name}")
        teacher = dense_states()
        model = models.load(folder)
        head = model.lm_head.weight
        states = teacher if plan is dense else second_half_states(model, plan, ids, name)
        return {
            "perplexity": math.exp(min(700, cross_entropy(states, head, targets).item() / len(targets))),
            "kl_from_dense": kl_and_agreement(states, head, teacher, head)[0].mean().item(),
            **pass_key_metrics(model, plan, examples),
            "kv_share": plan.slots(data.length) / dense.slots(data.length),
        }

    variants: list[tuple[str, Plan, Path | None]] = [(name, plan, None) for name, plan in plans.items()]
    for name, plan in plans.items():
        if plan.is_global.any() and not plan.is_dense:
            variants += [(f"{name}-random{draw + 1}", plan.shuffled(seed + draw), None) for draw in range(draws)]
    variants += [(f"{name}-healed", plans[name], folder) for name, folder in healed.items()]
    return {
        name: checkpointed(run, f"quality-{name}", partial(measure, name, plan, folder))
        for name, plan, folder in variants
    }


def second_half_states(model: Any, plan: Plan, ids: Tensor, label: str) -> Tensor:
    """The hidden states [tokens, hidden] that predict the second half of each row of `ids` [rows, length]."""
    use_split_attention(model)
    attend = uncached_attention(plan, model.device)
    half = ids.shape[1] // 2
    return torch.cat([hidden_states(model, row[None], attend)[0, half - 1 : -1] for row in track(list(ids), label)])


def pass_key_metrics(model: Any, plan: Plan, examples: list[Example]) -> Metrics:
    """The loss in nats per digit, and the keys of which every token is the model's first choice."""
    attend = uncached_attention(plan, model.device)
    loss, keys, missed = 0.0, 0, 0
    for example in examples:
        ids, is_key = (torch.tensor(each, device=model.device) for each in example)
        logits = model.lm_head(hidden_states(model, ids[None], attend)[0, :-1][is_key[1:]]).float()
        loss += torch.nn.functional.cross_entropy(logits, ids[is_key], reduction="sum").item()
        key_of_token = (is_key[1:] & ~is_key[:-1]).cumsum(0)[is_key[1:]]
        keys += int(key_of_token[-1])
        missed += len(key_of_token[logits.argmax(-1) != ids[is_key]].unique())
    return {"pass_key_loss": loss / (keys * KEY_DIGITS), "pass_keys_found": keys - missed, "pass_keys": keys}


def report_quality(report: Report, quality: dict[str, Metrics], healed: Iterable[str], run: Run) -> None:
    """Add the table and the plots of quality, and check that healing brought each plan no further from dense."""
    report.metrics["quality"] = quality
    titles = {"perplexity": "Perplexity", "pass_key_loss": "Pass-key loss"}
    rows = []
    for name, each in quality.items():
        each |= {f"{key}_change": each[key] / max(quality["dense"][key], 1e-9) - 1 for key in titles}
        row = [name, f"{each['kv_share']:.0%}", each["perplexity"], f"{each['perplexity_change']:+.1%}"]
        row += [each["pass_key_loss"], f"{each['pass_key_loss_change']:+.0%}"]
        rows.append([*row, f"{each['pass_keys_found']}/{each['pass_keys']}"])
    columns = ["variant", "KV", "perplexity", "change", "pass-key loss", "change", "keys found"]
    add_table(report, "Quality on held-out text", columns, rows)
    for name in (name for name in quality if name != "dense" and "random" not in name):
        for key, label in {"perplexity": "perplexity", "pass_key_loss": "pass-key loss"}.items():
            unit = "" if key == "perplexity" else "nats a digit"
            report.figures.append(
                Figure(f"{label} of {name}", quality[name][key], unit, {"dense": quality["dense"][key]})
            )

    for key, title in titles.items():
        series: dict[str, list[tuple[float, float]]] = {}
        for name, each in sorted(quality.items(), key=lambda item: item[1]["kv_share"]):
            series.setdefault(name.partition("-")[2] or "plans", []).append((100 * each["kv_share"], each[key]))
        report.plots.append(Plot(f"{title} against memory", "KV bytes, % of dense", title.lower(), series))

    for name in healed:
        before, after = (quality[variant]["kl_from_dense"] for variant in (name, f"{name}-healed"))
        report.checks.append(Check.at_most(f"healed_{name}", after, before, "held-out KL from dense, against unhealed"))
        log = sub_run(run, f"heal-{name}")
        curves = {"training": log.curve("train", "loss"), "validation": log.curve("eval", "loss")}
        report.plots.append(Plot(f"Healing {name}", "step", "KL from dense", curves))
