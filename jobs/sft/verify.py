"""The checks of the saved model, and what the report says of it."""

import itertools
import math
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from jobs.sft.data import Data, RowEncoder
from jobs.sft.evaluation import Evaluation, Prompt, Stored, answer, evaluate, load, row_losses
from jobs.sft.model import InitialModel, load_original
from jobs.sft.settings import ADAPTER, MODEL, SftSettings
from jobs.sft.verify_merge import merge_fault
from shared.data.encoder import decode
from shared.data.rows import RowCounts, UnusableRowError
from shared.data.split import encode_rows
from shared.errors import InputError
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.intervals import wilson
from shared.files import read_json_or_empty
from shared.model.adapters import with_adapter
from shared.model.devices import Compute
from shared.model.loading import load_config, load_model
from shared.run.plots import Plot
from shared.run.report import Check, Report, Table
from shared.run.run import Run
from shared.training.checkpoints import Progress
from shared.training.loop import finite_check

# Between the trained and the reloaded model's loss, as a share. Rounding to 16 bits moves it by a few thousandths.
_RELOAD_TOLERANCE = {True: 1e-3, False: 1e-2}
_TOKEN_NOISE = 0.1  # three times what rounding to 16 bits does to one token's log-probability
_LEAST_GAIN = 1e-5  # as a share of the loss; the order of the sums alone can move it by a tenth of that
_LEAST_UPDATE = 1e-7
# For a model that is trained on plain text, and must still end its turns in a chat.
_QUESTIONS = ("What is two plus two?", "Name one colour of the rainbow.", "Say good morning.", "Is ice cold?")
_LEAST_ROOM = 128


def _unit(settings: SftSettings) -> str:
    return "nats a pair" if settings.reads_pairs else "nats a token"


def training_report(progress: Progress, run: Run, settings: SftSettings, rows: int) -> Report:
    report = Report({"steps": progress.step, "best_step": progress.best_step})
    report.metrics["trained_tokens_per_second"] = progress.trained_tokens / progress.seconds
    report.checks.append(finite_check(progress))
    if progress.step < settings.total_steps(rows) and not progress.diverged:
        report.notes.append(
            f"--patience ended training at step {progress.step} of {settings.total_steps(rows)}. The validation loss "
            f"was lowest at step {progress.best_step}, which is the one saved."
        )
    curves = {"training": run.curve("train", "loss"), "validation": run.curve("eval", "loss")}
    report.plots.append(Plot("Loss", "step", _unit(settings), curves))
    report.plots.append(Plot("Gradient norm", "step", "before clipping", {"norm": run.curve("train", "gradient_norm")}))
    return report


def add_figures(report: Report, settings: SftSettings) -> None:
    if "pair_accuracy" in report.metrics:
        low, high = report.metrics["pair_accuracy_interval"]
        detail = f"against the model before; 95% interval {low:.0%} to {high:.0%}"
        report.add_figure("share of held-out pairs ranked rightly", "pair_accuracy", "%", detail=detail)
        report.add_figure("share whose chosen answer is likelier", "likelier_after", "%", {"before": "likelier_before"})
    beside = {"before": "eval_loss_before"} | ({"unmerged": "eval_loss_trained"} if len(settings.outputs) > 1 else {})
    report.add_figure("held-out loss", "eval_loss_after", _unit(settings), beside)
    report.add_figure("loss on general text", "general_loss_after", "nats a token", {"before": "general_loss_before"})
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
    settings, tokenizer, saved = initial.settings, data.encoder.tokenizer, outputs[initial.settings.outputs[0]]
    # An adapter alone is used over the base that it was trained on, and a merged model in place of the original.
    base, quantises = initial.source.folder, bool(settings.load_in) and not settings.merge
    start = Stored(base, initial.earlier, quantises)
    tuned = Stored(saved) if settings.merge else Stored(base, saved, quantises)
    openings = (tuple(examples[0].generation_prompt) for _, examples in data.first_held_out)
    prompts = list(dict.fromkeys(openings))[: settings.samples]  # for the metrics and --min-stop-share
    questions = _questions(data, settings.samples)  # for the default `stops` check
    asked = list(dict.fromkeys([*prompts, *questions]))
    before = evaluate(initial, start, initial.tokens.stop_ids, data, asked, accuracy, compute, "The model before")
    try:
        after = evaluate(initial, tuned, _stop_ids(saved), data, asked, accuracy, compute, "The saved model")
        reload = _check_reload(initial, outputs, trained_loss, before, after, data, compute)
    except InputError as error:
        report.checks.append(Check("reload", "failed", str(error)))
        return
    stopped_before, stopped_after = before.stopped(prompts), after.stopped(prompts)
    loss_before, loss_after = (_loss(settings, data, each.losses, before.losses) for each in (before, after))
    report.metrics |= {
        "eval_loss_before": loss_before,
        "eval_loss_after": loss_after,
        "eval_loss_trained": trained_loss,
    }
    report.metrics |= {"general_loss_before": before.general_loss, "general_loss_after": after.general_loss}
    report.metrics |= {"samples": len(prompts), "stopped_before": stopped_before, "stopped_after": stopped_after}

    missing = len(set(initial.tokens.stop_ids) - set(after.stop_ids))
    report.checks += [
        _check_pairs(report, before, after)
        if settings.reads_pairs
        else Check.at_most("eval_loss", loss_after, loss_before * (1 - _LEAST_GAIN), "held-out loss, which must fall"),
        reload,
        Check.at_most("stop_tokens", missing, 0, "trained stop tokens that the saved generation config lacks"),
    ]
    if tokenizer is not None:
        report.checks.append(_check_template(initial, saved, data))
    if settings.min_stop_share is not None:
        allowed = len(prompts) - math.ceil(round(settings.min_stop_share * len(prompts), 6))
        report.checks.append(Check.at_most("stops", len(prompts) - stopped_after, allowed, "answers that ran on"))
    elif questions and 2 * before.stopped(questions) >= len(questions):
        report.checks.append(_check_still_stops(initial, tuned, questions, before, after, compute))
    accuracy.add_to(report, before.replies, after.replies, ("before", "after"))
    _add_sources(report, settings, data, before, after)
    expected = {tuple(examples[0].prompt): examples[0].first_answer for _, examples in data.first_held_out}
    rows = [[prompt, expected.get(prompt, []), before.answers[prompt], after.answers[prompt]] for prompt in asked]
    columns, texts = ["prompt", "expected", "before", "after"], [[decode(tokenizer, x) for x in row] for row in rows]
    report.tables.append(Table("Greedy answers to held-out prompts", columns, texts))


def _stop_ids(folder: Path) -> list[int]:
    declared = read_json_or_empty(folder / "generation_config.json").get("eos_token_id")
    return [declared] if isinstance(declared, int) else declared or []


def _margins(losses: list[float]) -> Any:
    """[pairs], from the losses of a chosen and a rejected answer in turn."""
    return torch.tensor(losses, dtype=torch.float64).view(-1, 2).diff()[:, 0]


def _loss(
    settings: SftSettings, data: Data, losses: list[float], reference: list[float], source: int | None = None
) -> float:
    """The loss that was trained, over the held-out rows or those of one source."""
    own = [at for at in range(len(losses)) if source is None or data.held_out_sources[at] == source]
    if not settings.reads_pairs:
        return sum(losses[at] for at in own) / sum(data.held_out[at].trained_tokens for at in own)
    gains = _margins([losses[at] - reference[at] for at in own])
    return statistics.fmean(torch.nn.functional.softplus(-settings.beta * gains).tolist())


def _check_pairs(report: Report, before: Evaluation, after: Evaluation) -> Check:
    """A pair is ranked rightly if its chosen answer has gained on its rejected one: DPO's implicit reward is higher."""
    old, new = _margins(before.losses), _margins(after.losses)
    right, pairs = int((new > old).sum()), len(new)
    report.metrics |= {"pair_accuracy": right / pairs, "pair_accuracy_interval": wilson(right, pairs)}
    report.metrics |= {"likelier_before": int((old > 0).sum()) / pairs, "likelier_after": int((new > 0).sum()) / pairs}
    detail = "share of the held-out pairs that are ranked rightly, which must be over half"
    return Check.at_least("pair_accuracy", right / pairs, (pairs // 2 + 1) / pairs, detail)


def _add_sources(report: Report, settings: SftSettings, data: Data, before: Evaluation, after: Evaluation) -> None:
    names = settings.eval_data or settings.data
    if not isinstance(names, tuple):
        return
    by_source: dict[str, dict[str, Any]] = {}
    for source, name in enumerate(names):
        examples = data.held_out_sources.count(source) // (1 + settings.reads_pairs)
        by_source[name] = {"held_out_examples": examples}
        for when, each in {"before": before, "after": after}.items():
            loss = _loss(settings, data, each.losses, before.losses, source) if examples else None
            by_source[name][f"eval_loss_{when}"] = loss
    report.metrics["sources"] = by_source
    rows = [[name, *figures.values()] for name, figures in by_source.items()]
    report.overview = Table("Held-out loss of each source", ["source", "examples", "before", "after"], rows)


def _check_reload(
    initial: InitialModel,
    outputs: dict[str, Path],
    trained_loss: float,
    before: Evaluation,
    after: Evaluation,
    data: Data,
    compute: Compute,
) -> Check:
    """Compare the trained model's loss with that of the same model from the saved files.

    Merging an adapter into 16 bits rounds every weight, and merging it onto other weights than the quantised ones
    changes them more. So there the loss is that of the unmerged adapter, under the saved config, and the merged
    weights are compared with it one by one.
    """
    settings, base, exact = initial.settings, initial.source.folder, after.exact and not initial.is_quantised
    reloaded, reference, trust_remote_code = [after.losses], before.losses, settings.trust_remote_code

    def losses_of(stored: Stored, label: str) -> list[float]:
        return row_losses(load(initial, stored, compute)[0], data.held_out, compute, label)

    if outputs.keys() == {MODEL, ADAPTER}:
        adapted = with_adapter(load_original(initial.source, settings, initial.is_whole), outputs[ADAPTER])
        fault = merge_fault(adapted, load_model(outputs[MODEL], trust_remote_code, initial.is_whole))
        if fault:
            return Check("reload", "failed", fault)
        del adapted
        config, original = load_config(outputs[MODEL], trust_remote_code), load_config(base, trust_remote_code)
        config.dtype = original.dtype
        if getattr(original, "quantization_config", None):
            config.quantization_config = original.quantization_config
        unmerged = losses_of(Stored(base, outputs[ADAPTER], bool(settings.load_in), config), "The saved adapter")
        reloaded = [unmerged, after.losses] if exact else [unmerged]
        if settings.load_in and settings.reads_pairs:
            reference = losses_of(Stored(base, initial.earlier, quantises=True), "The reference")
    limit = _RELOAD_TOLERANCE[exact] * max(1, trained_loss)
    if settings.reads_pairs and not exact:  # a margin is a sum over tokens, in which their rounding does not shrink
        limit += settings.beta * _TOKEN_NOISE * data.held_out.trained_tokens**0.5 / (len(data.held_out) // 2)
    change = max(abs(_loss(settings, data, losses, reference) - trained_loss) for losses in reloaded)
    return Check.at_most("reload", change, limit, "change in the held-out loss on loading afresh")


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
    tuned: Stored,
    questions: dict[Prompt, int],
    before: Evaluation,
    after: Evaluation,
    compute: Compute,
) -> Check:
    """At least half as many answers must end as did before. Data with long answers gets room for such ones."""
    allowed = len(questions) - math.ceil(before.stopped(questions) / 2)
    running, room = [prompt for prompt in questions if not after.stopped([prompt])], initial.settings.sample_tokens
    if len(running) > allowed:
        room = max(_LEAST_ROOM, 2 * room, *(2 * questions[prompt] for prompt in running))
        answers = answer(load(initial, tuned, compute)[0], running, after.stop_ids, room, "Longer answers")
        running = [prompt for prompt in running if answers[prompt][-1] not in after.stop_ids]
    detail = f"answers that ran on past {room} tokens; {before.stopped(questions)} of {len(questions)} stopped before"
    return Check.at_most("stops", len(running), allowed, detail)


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
