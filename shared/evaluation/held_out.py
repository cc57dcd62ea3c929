"""Accuracy on the held-out rows of a job that changes a model, before and after."""

from contextlib import suppress
from dataclasses import dataclass, field

from shared.data.rows import Row, UnusableRowError
from shared.data.split import Split
from shared.errors import InputError
from shared.evaluation.accuracy import Answers, add_accuracy, check_accuracy
from shared.evaluation.local import LocalModel
from shared.evaluation.metrics import Metric, choose_metric
from shared.evaluation.questions import Question, Reply
from shared.evaluation.settings import HeldOutAccuracySettings
from shared.logs import track
from shared.model.devices import Compute
from shared.run.report import Report

_BATCH = 16
_CPU_TOKENS = 8192  # a few minutes of a small model
_FIXED_FORMS = ("exact", "label", "json", "tool_call")  # a right answer is about as long as the expected one
_ROOM_TO_EXPLAIN, _ROOM_TO_REASON = 256, 2048


@dataclass
class HeldOutRows:
    """The rows that may be scored, and what all of the data says about them."""

    suited_metric: str | None = None
    labels: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def of(cls, split: Split) -> "HeldOutRows":
        """Without rows yet: they are added as they are held out."""
        rows = split.data.sample()
        if split.eval_data:
            own = split.eval_data.sample()
            rows = own + rows if choose_metric(rows) == "label" else own  # a few rows alone do not show their classes
        return cls(choose_metric(rows), split.data.labels)


class HeldOutAccuracy:
    def __init__(
        self, settings: HeldOutAccuracySettings, held_out: HeldOutRows, model: LocalModel, compute: Compute
    ) -> None:
        """Has no questions where the rows cannot be scored, and then refuses settings that count on them.

        `model` tells which rows can be asked, and is not loaded.
        """
        self._settings, self.questions, self._rooms = settings, list[Question](), list[int]()
        name = settings.metric or held_out.suited_metric
        self.metric = Metric(name or "exact", held_out.labels)
        is_bounded = settings.accuracy_rows is None and compute.device.type == "cpu"
        for row in held_out.rows[: settings.most_accuracy_rows] if name else ():
            if is_bounded and sum(self._rooms) >= _CPU_TOKENS and len(self._rooms) >= _BATCH:
                break
            with suppress(UnusableRowError):
                question = self.metric.question(row)
                self._rooms.append(self._room(question, model))
                self.questions.append(question)
        is_asked = settings.metric or settings.min_accuracy is not None or settings.max_drop is not None
        if is_asked and not self.questions:
            cause = f"no held-out row has an answer that {name} can score" if name else "no metric suits the answers"
            cause = cause if settings.most_accuracy_rows else "--accuracy-rows is 0"
            raise InputError(
                f"The accuracy cannot be measured, because {cause}. Give rows with answers and a --metric for them, or "
                "leave out --metric, --min-accuracy and --max-drop."
            )

    def _room(self, question: Question, model: LocalModel) -> int:
        """Twice the expected answer, and more where a model may explain its result."""
        least = 0 if self.metric.name in _FIXED_FORMS else _ROOM_TO_EXPLAIN
        return max(least, 16 + 2 * len(model.encode(question).answer))

    def replies(self, model: LocalModel, label: str) -> list[Reply]:
        """Greedy answers. Those that were cut because the model reasons are written again with room for that."""
        replies = dict[int, Reply]()
        with model.loaded():
            left = list(range(len(self.questions)))
            for more in (0, _ROOM_TO_REASON):
                for batch in track([left[start : start + _BATCH] for start in range(0, len(left), _BATCH)], label):
                    room = more + max(self._rooms[at] for at in batch)
                    replies |= zip(batch, model.answer([self.questions[at] for at in batch], room), strict=True)
                left = [at for at in left if not replies[at].stopped and model.reasons(replies[at])]
        return list(replies.values())

    def add_to(self, report: Report, before: list[Reply], after: list[Reply], titles: tuple[str, str]) -> None:
        if not self.questions:
            report.notes.append(
                "Accuracy is not measured. That takes held-out rows whose answers a --metric can score."
            )
            return
        old, new = (
            Answers(title, suffix, replies, self.metric.score(self.questions, replies))
            for title, suffix, replies in zip(titles, ("_before", "_after"), (before, after), strict=True)
        )
        add_accuracy(report, self.metric, self.questions, new, old)
        report.checks += check_accuracy(self._settings, new, old, report.metrics, by_default=True)
