"""The file of answers, and what the report says beside the accuracy."""

import json
import math
import shlex
from pathlib import Path

from jobs.eval.settings import EvalSettings
from shared.evaluation.accuracy import Answers
from shared.evaluation.questions import Question
from shared.files import write_text
from shared.redaction import public_url
from shared.run.report import Check, Report

_MANY_CUT = 0.1


def write_answers(path: Path, questions: list[Question], own: Answers, other: Answers | None) -> Path:
    lines = []
    for at, question in enumerate(questions):
        line = {"prompt": question.prompt, "expected": question.expected}
        for answers in filter(None, [own, other]):
            reply = answers.replies[at]
            fields = {"answer": reply.answer, "correct": answers.correct[at], "stopped": reply.stopped}
            line |= {name + answers.suffix: value for name, value in fields.items()}  # type: ignore[misc]
        lines.append(json.dumps(line | {"where": question.row.where}) + "\n")
    write_text(path, "".join(lines))
    return path


def add_replies(report: Report, settings: EvalSettings, own: Answers, other: Answers | None) -> None:
    """Add the share of answers that stop, the loss, the KL and the speed, and the check `finite`."""
    both, metrics = list(filter(None, [own, other])), report.metrics
    for answers in both:
        replies = answers.replies
        if tokens := sum(reply.loss_tokens for reply in replies):
            metrics[f"loss{answers.suffix}"] = sum(reply.loss for reply in replies) / tokens
        if tokens := sum(reply.tokens for reply in replies):
            metrics[f"tokens_per_second{answers.suffix}"] = tokens / sum(reply.seconds for reply in replies)
        cut = sum(not (reply.stopped or is_right) for reply, is_right in zip(replies, answers.correct, strict=True))
        if cut > _MANY_CUT * len(replies):
            whose = "of --against" if answers is other else "of the model"
            report.notes.append(
                f"{cut:,} wrong answers {whose} were cut at {settings.max_new_tokens:,} tokens. "
                "If it was not done, raise --max-new-tokens."
            )
    if tokens := sum(reply.kl_tokens for reply in own.replies):
        metrics |= {"kl": sum(reply.kl for reply in own.replies) / tokens, "kl_tokens": tokens}
    report.add_figure("answers that stop", "stop_share", "%", {"against": "stop_share_against"})
    report.add_figure("loss on the expected answers", "loss", "nats a token", {"against": "loss_against"})
    report.add_figure("KL from the other model", "kl", "nats a token")
    report.add_figure("speed in batches", "tokens_per_second", "tokens/s", {"against": "tokens_per_second_against"})
    if any(reply.loss_tokens for answers in both for reply in answers.replies):
        broken = sum(not math.isfinite(reply.loss) for answers in both for reply in answers.replies)
        report.checks.append(
            Check.at_most("finite", broken, 0, "rows whose loss is not finite, as from damaged weights")
        )


def chat_command(settings: EvalSettings) -> str:
    options = {"--system": settings.system, "--served-model": settings.served_model}
    words = [word for flag, value in options.items() if value for word in (flag, value)]
    return shlex.join(["strop", "chat", public_url(settings.server) if settings.server else settings.model, *words])
