"""Checking the saved model as its users will load it: by stock transformers, with none of this job's fast paths."""

import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from jobs.sft.data import Data, RowEncoder
from jobs.sft.loss import stock_loss
from jobs.sft.merge import merge_fault
from jobs.sft.model import InitialModel
from jobs.sft.settings import ADAPTER, MODEL
from shared.data.encoder import decode
from shared.data.rows import RowCounts, UnusableRowError
from shared.data.split import encode_rows
from shared.errors import InputError
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.in_torch import in_memory
from shared.evaluation.questions import Reply
from shared.logs import track
from shared.model.adapters import with_adapter
from shared.model.devices import Compute
from shared.model.generation import stock_generate
from shared.model.loading import load_config, load_model
from shared.run.plots import Plot
from shared.run.report import Check, Report, Table
from shared.run.run import Run
from shared.training.checkpoints import Progress
from shared.training.loop import finite_check

# Between the trained and the reloaded model's loss, as a share. Rounding to 16 bits moves it by a few thousandths.
_RELOAD_TOLERANCE = {True: 1e-3, False: 1e-2}
_PROMPTS_AT_ONCE = 16
_LEAST_GAIN = 1e-5  # as a share of the loss; the order of the sums alone can move it by a tenth of that
_LEAST_UPDATE = 1e-7
# For a model that is trained on plain text, and must still end its turns in a chat.
_QUESTIONS = ("What is two plus two?", "Name one colour of the rainbow.", "Say good morning.", "Is ice cold?")
_LEAST_ROOM = 128

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class _Evaluation:
    loss: float
    answers: dict[Prompt, list[int]]
    replies: list[Reply]  # to the questions that are scored
    stop_ids: list[int]
    exact: bool  # stored and computed in fp32

    def stopped(self, prompts: Iterable[Prompt]) -> int:
        return sum(self.answers[prompt][-1] in self.stop_ids for prompt in prompts)


def training_report(progress: Progress, run: Run) -> Report:
    report = Report({"steps": progress.step, "best_step": progress.best_step})
    report.metrics["trained_tokens_per_second"] = progress.trained_tokens / progress.seconds
    report.checks.append(finite_check(progress))
    curves = {"training": run.curve("train", "loss"), "validation": run.curve("eval", "loss")}
    report.plots.append(Plot("Loss", "step", "nats per answer token", curves))
    report.plots.append(Plot("Gradient norm", "step", "before clipping", {"norm": run.curve("train", "gradient_norm")}))
    return report


def add_figures(report: Report) -> None:
    report.add_figure("held-out loss", "eval_loss_after", "nats a token", {"before": "eval_loss_before"})
    if samples := report.metrics.get("samples"):
        report.add_figure("answers that stop", "stopped_after", f"of {samples}", {"before": "stopped_before"})
    report.add_figure("training speed", "trained_tokens_per_second", "tokens/s")


def check_updated(largest_update: float) -> Check:
    """Check that training moved the weights. A new start for unlearnt tokens can lower the loss by itself."""
    return Check.at_least("updated", largest_update, _LEAST_UPDATE, "the most that training moved a weight")


def verify_saved_model(
    report: Report,
    initial: InitialModel,
    outputs: dict[str, Path],
    trained_loss: float,
    data: Data,
    accuracy: HeldOutAccuracy,
    compute: Compute,
) -> None:
    settings, tokenizer, saved = initial.settings, data.encoder.tokenizer, outputs[MODEL]
    openings = (tuple(examples[0].generation_prompt) for _, examples in data.first_held_out)
    prompts = list(dict.fromkeys(openings))[: settings.samples]  # for the metrics and --min-stop-share
    questions = _questions(data, settings.samples)  # for the default `stops` check
    asked = list(dict.fromkeys([*prompts, *questions]))
    before = _evaluate(initial, initial.folder, data, asked, accuracy, compute, "The model before")
    try:
        after = _evaluate(initial, saved, data, asked, accuracy, compute, "The saved model")
        reload = _check_reload(initial, outputs, trained_loss, after, data, compute)
    except InputError as error:
        report.checks.append(Check("reload", "failed", str(error)))
        return
    stopped_before, stopped_after = before.stopped(prompts), after.stopped(prompts)
    report.metrics |= {
        "eval_loss_before": before.loss,
        "eval_loss_after": after.loss,
        "eval_loss_trained": trained_loss,
    }
    report.metrics |= {"samples": len(prompts), "stopped_before": stopped_before, "stopped_after": stopped_after}

    missing = len(set(initial.tokens.stop_ids) - set(after.stop_ids))
    report.checks += [
        Check.at_most("eval_loss", after.loss, before.loss * (1 - _LEAST_GAIN), "held-out loss, which must fall"),
        reload,
        Check.at_most("stop_tokens", missing, 0, "trained stop tokens that the saved generation config lacks"),
    ]
    if tokenizer is not None:
        report.checks.append(_check_template(initial, saved, data))
    if settings.min_stop_share is not None:
        allowed = len(prompts) - math.ceil(round(settings.min_stop_share * len(prompts), 6))
        report.checks.append(Check.at_most("stops", len(prompts) - stopped_after, allowed, "answers that ran on"))
    elif questions and 2 * before.stopped(questions) >= len(questions):
        report.checks.append(_check_still_stops(initial, saved, questions, before, after, compute))
    accuracy.add_to(report, before.replies, after.replies, ("before", "after"))
    expected = {tuple(examples[0].prompt): examples[0].first_answer for _, examples in data.first_held_out}
    rows = [[prompt, expected.get(prompt, []), before.answers[prompt], after.answers[prompt]] for prompt in asked]
    columns, texts = ["prompt", "expected", "before", "after"], [[decode(tokenizer, x) for x in row] for row in rows]
    report.tables.append(Table("Greedy answers to held-out prompts", columns, texts))


def _check_reload(
    initial: InitialModel,
    outputs: dict[str, Path],
    trained_loss: float,
    after: _Evaluation,
    data: Data,
    compute: Compute,
) -> Check:
    """Compare the trained model's loss with that of the same model from the saved files.

    Merging an adapter into 16 bits rounds every weight, which makes another model. So there the loss is that of the
    unmerged adapter, under the saved config, and the merged weights are compared with it one by one.
    """
    losses, exact, trust_remote_code = [after.loss], after.exact, initial.settings.trust_remote_code
    if ADAPTER in outputs:
        fault = merge_fault(initial.folder, outputs[ADAPTER], outputs[MODEL], trust_remote_code)
        if fault:
            return Check("reload", "failed", fault)
        config = load_config(outputs[MODEL], trust_remote_code)
        original = load_config(initial.folder, trust_remote_code)
        config.dtype = original.dtype
        if getattr(original, "quantization_config", None):
            config.quantization_config = original.quantization_config
        model = with_adapter(_load(initial, initial.folder, compute, config=config)[0], outputs[ADAPTER])
        unmerged = _held_out_loss(model.get_base_model(), data, compute, "The saved adapter")
        losses = [unmerged, after.loss] if exact else [unmerged]
    limit = _RELOAD_TOLERANCE[exact] * max(1, trained_loss)
    change = max(abs(loss - trained_loss) for loss in losses)
    return Check.at_most("reload", change, limit, "change in that loss on loading afresh")


def _questions(data: Data, count: int) -> dict[Prompt, int]:
    """Prompts to which an answer should end, each with the length of the data's own answer."""
    firsts = [examples[0] for row, examples in data.first_held_out if row.text is None]
    questions = {
        tuple(example.generation_prompt): example.answer_ends[0] + 1 - len(example.prompt) for example in firsts
    }
    if not questions:
        with suppress(UnusableRowError):  # plain text needs no template that works
            chats = ([{"role": "user", "content": question}] for question in _QUESTIONS)
            questions = {tuple(data.encoder.base.prompt(chat, None, "")): 0 for chat in chats}
    return dict(list(questions.items())[:count])


def _check_still_stops(
    initial: InitialModel,
    saved: Path,
    questions: dict[Prompt, int],
    before: _Evaluation,
    after: _Evaluation,
    compute: Compute,
) -> Check:
    """At least half as many answers must end as did before. Data with long answers gets room for such ones."""
    allowed = len(questions) - math.ceil(before.stopped(questions) / 2)
    running, room = [prompt for prompt in questions if not after.stopped([prompt])], initial.settings.sample_tokens
    if len(running) > allowed:
        room = max(_LEAST_ROOM, 2 * room, *(2 * questions[prompt] for prompt in running))
        answers = _answer(_load(initial, saved, compute)[0], running, after.stop_ids, room, "Longer answers")
        running = [prompt for prompt in running if answers[prompt][-1] not in after.stop_ids]
    detail = f"answers that ran on past {room} tokens; {before.stopped(questions)} of {len(questions)} stopped before"
    return Check.at_most("stops", len(running), allowed, detail)


def _load(initial: InitialModel, folder: Path, compute: Compute, **options: Any) -> tuple[Any, bool]:
    """The model, and whether it is stored and computed in fp32."""
    where = "auto" if initial.settings.sharded else compute.device
    placement = {"device_map": where} if compute.device.type == "cuda" else {}
    model = load_model(folder, initial.settings.trust_remote_code, whole=True, **placement, **options)
    exact = model.dtype == compute.dtype == torch.float32
    if compute.device.type == "cpu" and model.dtype != compute.dtype:
        model.float()  # this CPU would only emulate the stored type
    return model, exact


def _answer(model: Any, prompts: list[Prompt], stop_ids: list[int], room: int, label: str) -> dict[Prompt, list[int]]:
    answers = []
    for first in track(range(0, len(prompts), _PROMPTS_AT_ONCE), label):
        batch = [list(prompt) for prompt in prompts[first : first + _PROMPTS_AT_ONCE]]
        answers += stock_generate(model, batch, stop_ids, room)
    return dict(zip(prompts, answers, strict=True))


@torch.no_grad()
def _held_out_loss(model: Any, data: Data, compute: Compute, label: str) -> float:
    total = torch.zeros((), device=compute.device)
    for example in track(data.held_out, label):
        # The labels are made here and not by the job's own packing, so that a fault in that shows.
        ids, trained = (torch.tensor(each, device=compute.device) for each in example)
        is_target = trained[1:]  # [tokens - 1]: position i predicts ids[i + 1]
        scored = is_target.nonzero()[:, 0].tolist()  # a tensor would go to the first GPU, and the head may be elsewhere
        total += stock_loss(model, ids[None, :-1], scored, ids[1:][is_target])
    return total.item() / data.held_out.trained_tokens


@torch.no_grad()
def _evaluate(
    initial: InitialModel,
    folder: Path,
    data: Data,
    prompts: list[Prompt],
    accuracy: HeldOutAccuracy,
    compute: Compute,
    label: str,
) -> _Evaluation:
    model, exact = _load(initial, folder, compute)
    loss = _held_out_loss(model, data, compute, label)
    declared: Any = model.generation_config.eos_token_id
    stop_ids = [declared] if isinstance(declared, int) else declared or []
    if folder == initial.folder:
        stop_ids = initial.tokens.stop_ids
    answers = _answer(model, prompts, stop_ids, initial.settings.sample_tokens, f"{label} answers")
    replies = accuracy.replies(in_memory(model, model.config, data.encoder.base, stop_ids), f"{label} is scored")
    return _Evaluation(loss, answers, replies, stop_ids, exact)


def _check_template(initial: InitialModel, saved: Path, data: Data) -> Check:
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved, trust_remote_code=initial.settings.trust_remote_code)
    if not tokenizer.chat_template:
        return Check("template", "failed", "the saved tokenizer has no chat template")
    encoder = RowEncoder(tokenizer, data.encoder.config, data.encoder.max_length, data.encoder.base.options)
    conversations = [(row, examples) for row, examples in data.first_held_out if row.messages]
    if not conversations:
        return Check("template", "skipped", "the held-out rows are not conversations")
    encoded = list(encode_rows((row for row, _ in conversations), RowCounts(), encoder.encode))
    differing = sum(again != examples for again, (_, examples) in itertools.zip_longest(encoded, conversations))
    return Check.at_most("template", differing, 0, "held-out rows that the saved tokenizer turns into other ids")
