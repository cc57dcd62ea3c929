"""Each plan's perplexity, and its loss on pass keys, because perplexity alone hides lost retrieval."""

import math
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.bench.attention import hidden_states, uncached_attention, use_split_attention
from jobs.bench.data import KEY_DIGITS, Data
from jobs.bench.distillation import sub_run
from jobs.bench.model import ModelLoader
from jobs.bench.plan import Plan
from jobs.bench.results import add_table, checkpointed
from jobs.bench.settings import BenchSettings
from shared.data.examples import Example
from shared.logs import logger, track
from shared.model.losses import cross_entropy, kl_and_agreement
from shared.run.plots import Plot
from shared.run.report import Check, Figure, Report
from shared.run.run import Run

Metrics = dict[str, float]


def measure_quality(
    plans: dict[str, Plan], healed: dict[str, Path], settings: BenchSettings, models: ModelLoader, data: Data, run: Run
) -> dict[str, Metrics]:
    """The quality of each plan, of random plans of its size, and of its healed model as saved."""
    rows = data.rows(data.held_out, settings.quality_rows, data.length)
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
            for draw in range(settings.random_plans):
                shuffled = plan.shuffled(settings.seed + draw, settings.granularity == "layer")
                variants.append((f"{name}-random{draw + 1}", shuffled, None))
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
