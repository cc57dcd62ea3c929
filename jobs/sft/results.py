"""Judging the saved model as its users will load it: by stock transformers, with none of this job's fast paths."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from jobs.sft.examples import Data, RowEncoder
from jobs.sft.model import Start
from jobs.sft.task import stock_loss
from shared import console
from shared.data.row import Tally
from shared.device import Compute
from shared.errors import InputError
from shared.generation import generate
from shared.networks import load_model
from shared.plots import Plot
from shared.report import Check, Report, Table
from shared.run import Run
from shared.training.checkpoints import Progress
from shared.training.loop import finite_check

_HEADLINE = ("eval_loss_before", "eval_loss_after", "stopped_before", "stopped_after", "trained_tokens_per_second")
# Between the trained and the reloaded model's loss, as a share. Rounding to 16 bits moves it by a few thousandths.
_RELOAD_TOLERANCE = {True: 1e-3, False: 1e-2}
_PROMPTS_AT_ONCE = 16


@dataclass(frozen=True)
class _Behaviour:
    loss: float
    answers: list[list[int]]
    stop_ids: list[int]
    exact: bool  # stored and computed in fp32

    @property
    def stopped(self) -> int:
        return sum(answer[-1] in self.stop_ids for answer in self.answers)


def training_report(progress: Progress, run: Run) -> Report:
    report = Report({"steps": progress.step, "best_step": progress.best_step}, headline=_HEADLINE)
    report.metrics["trained_tokens_per_second"] = progress.trained_tokens / progress.seconds
    report.checks.append(finite_check(progress))
    curves = {"training": run.curve("train", "loss"), "held out": run.curve("eval", "loss")}
    report.plots.append(Plot("Loss", "step", "nats per answer token", curves))
    report.plots.append(Plot("Gradient norm", "step", "before clipping", {"norm": run.curve("train", "gradient_norm")}))
    return report


def judge(report: Report, start: Start, saved: Path, trained_loss: float, data: Data, compute: Compute) -> None:
    settings, tokenizer = start.settings, data.encoder.tokenizer
    firsts = [examples[0] for _, examples in data.first_held_out if examples]
    prompts = [list(ids) for ids in dict.fromkeys(tuple(example.opening) for example in firsts)][: settings.samples]
    before = _observe(start, start.folder, data, prompts, compute, "The model before")
    try:
        after = _observe(start, saved, data, prompts, compute, "The saved model")
    except InputError as error:
        report.checks.append(Check("reload", "failed", str(error)))
        return
    report.metrics |= {
        "eval_loss_before": before.loss,
        "eval_loss_after": after.loss,
        "eval_loss_trained": trained_loss,
    }
    report.metrics |= {"samples": len(prompts), "stopped_before": before.stopped, "stopped_after": after.stopped}

    limit = _RELOAD_TOLERANCE[after.exact] * max(1, trained_loss)
    missing = len(set(start.stop_ids) - set(after.stop_ids))
    report.checks += [
        Check.at_most("eval_loss", after.loss, before.loss, "held-out loss, against that before training"),
        Check.at_most("reload", abs(after.loss - trained_loss), limit, "change in that loss on loading afresh"),
        Check.at_most("stop_tokens", missing, 0, "trained stop tokens that the saved generation config lacks"),
    ]
    if tokenizer is not None:
        report.checks.append(_check_template(start, saved, data))
    if settings.min_stop_share is not None:
        allowed = len(prompts) - math.ceil(round(settings.min_stop_share * len(prompts), 6))
        report.checks.append(Check.at_most("stops", len(prompts) - after.stopped, allowed, "answers that ran on"))
    if prompts:
        report.notes.append(
            f"{after.stopped} of {len(prompts)} held-out answers stop by themselves within {settings.sample_tokens} "
            f"tokens; {before.stopped} did before."
        )
    spell = str if tokenizer is None else tokenizer.decode
    rows = [[spell(ids) for ids in row] for row in zip(prompts, before.answers, after.answers, strict=True)]
    report.tables.append(Table("Greedy answers to held-out prompts", ["prompt", "before", "after"], rows))


@torch.no_grad()
def _observe(
    start: Start, folder: Path, data: Data, prompts: list[list[int]], compute: Compute, label: str
) -> _Behaviour:
    settings = start.settings
    placement = (
        {"device_map": "auto" if settings.sharding == "fsdp" else compute.device}
        if compute.device.type == "cuda"
        else {}
    )
    model = load_model(folder, settings.trust_remote_code, **placement)
    exact = model.dtype == compute.dtype == torch.float32
    if compute.device.type == "cpu" and model.dtype != compute.dtype:
        model.float()  # this CPU would only emulate the stored type
    total = torch.zeros((), device=compute.device)
    for example in console.track(data.held_out, label):
        # The labels are made here and not by the job's own packing, so that a fault in that shows.
        ids, trained = (torch.tensor(each, device=compute.device) for each in example)
        total += stock_loss(model, ids[None, :-1], trained[1:].nonzero()[:, 0], ids[1:][trained[1:]])
    declared: Any = model.generation_config.eos_token_id
    stop_ids = start.stop_ids if folder == start.folder else declared if isinstance(declared, list) else [declared]
    answers = []
    for first in console.track(range(0, len(prompts), _PROMPTS_AT_ONCE), f"{label} answers"):
        batch = prompts[first : first + _PROMPTS_AT_ONCE]
        answers += generate(model, compute.exact(), batch, stop_ids, settings.sample_tokens)
    return _Behaviour(total.item() / data.held_out.trained_tokens, answers, stop_ids, exact)


def _check_template(start: Start, saved: Path, data: Data) -> Check:
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved, trust_remote_code=start.settings.trust_remote_code)
    if not tokenizer.chat_template:
        return Check("template", "failed", "the saved tokenizer has no chat template")
    encoder = RowEncoder(tokenizer, data.encoder.config, data.encoder.max_length)
    conversations = [(row, examples) for row, examples in data.first_held_out if row.messages]
    if not conversations:
        return Check("template", "skipped", "the held-out rows are not conversations")
    differing = sum(encoder.encode(row, Tally()) != examples for row, examples in conversations)
    return Check.at_most("template", differing, 0, "held-out rows that the saved tokenizer turns into other ids")
