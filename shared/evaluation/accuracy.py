"""A model's accuracy in a report, alone or beside another's: figures, tables and checks."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared.data.labels import as_label
from shared.data.reasoning import without_reasoning
from shared.evaluation.intervals import tango, wilson
from shared.evaluation.metrics import Metric
from shared.evaluation.questions import Question, Reply
from shared.evaluation.settings import AccuracySettings
from shared.run.report import Check, Report, Table

BEYOND_DOUBT = 0.05
_TOO_WIDE = 0.2  # an interval that leaves more open than this tells little
_SHOWN_ROWS, _SHOWN_CHARACTERS, _SHOWN_CLASSES = 20, 600, 20
_INVENTED = "(invented)"


@dataclass(frozen=True)
class Answers:
    """One model's replies to the questions."""

    title: str  # in tables and beside figures, such as `before`
    suffix: str  # of its metrics' names
    replies: list[Reply]
    correct: list[bool]

    def metrics(self) -> dict[str, Any]:
        rows = len(self.replies)
        metrics = {
            "accuracy": sum(self.correct) / rows,
            "accuracy_interval": list(wilson(sum(self.correct), rows)),
            "stop_share": sum(reply.stopped for reply in self.replies) / rows,
        }
        return {name + self.suffix: value for name, value in metrics.items()}


def add_accuracy(
    report: Report, metric: Metric, questions: list[Question], own: Answers, other: Answers | None = None
) -> None:
    """Add the accuracy of `own`, and how it differs from that of `other`."""
    rows, both = len(questions), [other, own] if other else [own]
    report.metrics |= {"metric": metric.name, "rows_scored": rows}
    for answers in both:
        report.metrics |= answers.metrics()
    low, high = report.metrics[f"accuracy_interval{own.suffix}"]
    references = {other.title: f"accuracy{other.suffix}"} if other else {}
    detail = f"{low:.0%} to {high:.0%} with 95% confidence; {rows:,} rows, scored by {Path(metric.name).name}"
    report.add_figure("accuracy", f"accuracy{own.suffix}", "%", references, detail)
    if other:
        _add_difference(report, own, other)
    elif high - low > _TOO_WIDE:
        report.notes.append(f"{rows} rows are too few to tell more than that the accuracy is {low:.0%} to {high:.0%}.")
    if metric.name == "label":
        _add_classes(report, metric, questions, own, other)

    # The rows that a reader wants first: those that broke, then the other wrong ones.
    were_right = other.correct if other else [False] * rows
    kinds = {(True, False): "Rows that became wrong", (False, True): "Rows that became right"} if other else {}
    kinds[False, False] = "Rows that both get wrong" if other else "Wrong answers"
    for kind, title in kinds.items():
        found = [at for at, pair in enumerate(zip(were_right, own.correct, strict=True)) if pair == kind]
        cells = [
            [questions[at].prompt, questions[at].expected, *(each.replies[at].answer for each in both)]
            for at in found[:_SHOWN_ROWS]
        ]
        title += f": {len(found):,}" + (f", of which the first {_SHOWN_ROWS}" if len(found) > _SHOWN_ROWS else "")
        columns = ["prompt", "expected", *(each.title for each in both)]
        report.tables.append(Table(title, columns, [list(map(_shortened, row)) for row in cells]))


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _add_difference(report: Report, own: Answers, other: Answers) -> None:
    flips, rows = Counter(zip(other.correct, own.correct, strict=True)), len(own.correct)
    gained, lost = flips[False, True], flips[True, False]
    low, high = tango(gained, lost, rows)
    report.metrics |= {"accuracy_difference": (gained - lost) / rows, "accuracy_difference_interval": [low, high]}
    report.metrics |= {"rows_gained": gained, "rows_lost": lost}
    span = f"{100 * low:+.0f} to {100 * high:+.0f} points"
    detail = f"{span} with 95% confidence; {gained:,} rows became right and {lost:,} wrong"
    report.add_figure("difference in accuracy", "accuracy_difference", "points", detail=detail)
    if low <= 0 <= high and max(-low, high) > BEYOND_DOUBT:
        report.notes.append(f"{rows} rows are too few to tell which model is better: the difference is {span}.")


def _confusion(metric: Metric, questions: list[Question], answers: Answers) -> dict[str, Counter[str]]:
    """For each expected label, how often each label was given."""
    spellings = {as_label(text): text for text in [*metric.labels, *(each.expected for each in reversed(questions))]}
    confusion: dict[str, Counter[str]] = {}
    for question, reply in zip(questions, answers.replies, strict=True):
        given = spellings.get(as_label(without_reasoning(reply.answer)), _INVENTED)
        confusion.setdefault(spellings[as_label(question.expected)], Counter())[given] += 1
    return dict(sorted(confusion.items()))


def _add_classes(
    report: Report, metric: Metric, questions: list[Question], own: Answers, other: Answers | None
) -> None:
    both = [other, own] if other else [own]
    for answers in both:
        confusion = _confusion(metric, questions, answers)
        report.metrics |= {
            f"recall{answers.suffix}": {label: given[label] / given.total() for label, given in confusion.items()},
            f"confusion{answers.suffix}": {label: dict(given) for label, given in confusion.items()},
            f"invented_labels{answers.suffix}": sum(given[_INVENTED] for given in confusion.values()),
        }
    references = {other.title: f"invented_labels{other.suffix}"} if other else {}
    report.add_figure("invented labels", f"invented_labels{own.suffix}", "answers", references)
    recalls = [report.metrics[f"recall{each.suffix}"] for each in both]
    rows = [[label, given.total(), *(f"{each[label]:.0%}" for each in recalls)] for label, given in confusion.items()]
    report.tables.append(Table("Recall by class", ["class", "rows", *(each.title for each in both)], rows))
    columns = sorted({*confusion, *(label for given in confusion.values() for label in given)} - {_INVENTED})
    if len(columns) <= _SHOWN_CLASSES:
        columns.append(_INVENTED)
        rows = [[label, *(given[column] for column in columns)] for label, given in confusion.items()]
        report.tables.append(Table("Confusion matrix: a column for each label given", ["expected", *columns], rows))


def check_accuracy(
    settings: AccuracySettings, own: Answers, other: Answers | None, metrics: dict[str, Any], by_default: bool
) -> list[Check]:
    """The checks that the settings ask for. With `by_default`, a drop beyond doubt fails without --max-drop too."""
    checks = []
    if settings.min_accuracy is not None:
        accuracy = metrics[f"accuracy{own.suffix}"]
        checks.append(Check.at_least("min_accuracy", accuracy, settings.min_accuracy, "the share of right answers"))
    if other and settings.max_drop is not None:
        drop = 0 - metrics["accuracy_difference"]
        checks.append(Check.at_most("max_drop", drop, settings.max_drop, "the drop in accuracy"))
    elif other and by_default and tango(0, sum(other.correct), len(other.correct))[1] >= -BEYOND_DOUBT:
        too_few = f"{sum(other.correct)} right answers are too few for any drop to be beyond doubt; hold out more rows"
        checks += [Check("max_drop", "skipped", too_few)] * any(other.correct)  # without any, none can be lost
    elif other and by_default:
        least_drop = max(0.0, -metrics["accuracy_difference_interval"][1])
        checks.append(Check.at_most("max_drop", least_drop, BEYOND_DOUBT, "the drop in accuracy that is beyond doubt"))
    return checks
