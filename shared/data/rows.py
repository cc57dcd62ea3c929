"""Rows in the one form that jobs work with, and the count of those that were lost."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shared.errors import InputError
from shared.logs import logger

Message = dict[str, Any]
REPEATED, ALSO_HELD_OUT = "it repeats an earlier row", "its prompt is also in the held-out data"


class Record(NamedTuple):
    """A value as its file holds it."""

    where: str
    value: Any
    passage: bool = False  # cut from a longer text
    origin: int = 0  # which of a setting's several sources it is from


@dataclass(frozen=True)
class Row:
    """A conversation (whose answer may be missing), a text, or token ids."""

    where: str
    messages: list[Message] | None = None
    tools: list[Any] | None = None
    text: str | None = None
    passage: bool = False  # the text goes on in another row
    prompt_ids: list[int] | None = None
    answer_ids: list[int] | None = None
    reply: str | None = None  # what the answer's ids spell, where draft wrote them
    template_kwargs: dict[str, Any] | None = None  # the row's own chat_template_kwargs
    rejected: dict[str, Any] | None = None  # the content of the same row with its rejected answer, where pairs are read
    origin: int = field(default=0, compare=False)

    @property
    def content(self) -> dict[str, Any]:
        """The fields that are set, without the row's place."""
        return {key: value for key, value in vars(self).items() if value and key not in ("where", "origin")}

    @property
    def question(self) -> Any:
        """What the split first groups rows by: the first user turn, the text, or the prompt's ids."""
        if self.messages:
            return next(message["content"] for message in self.messages if message["role"] == "user").split()
        if self.text:
            return self.text.split()
        return self.prompt_ids if len(self.prompt_ids or ()) > 1 else [self.prompt_ids, self.answer_ids]

    @property
    def last_answer(self) -> Any:
        """The last turn if it is the assistant's, or the ids that answer a prompt. Empty where there is neither."""
        if self.messages:
            return self.messages[-1] if self.messages[-1]["role"] == "assistant" else None
        return self.answer_ids


class UnusableRowError(Exception):
    """Drops one row, which is counted with this message as its reason."""


class ExcludedRowError(UnusableRowError):
    """The data itself says not to train the row, so it does not count as unusable."""


class ColumnError(UnusableRowError):
    """The row has a column that trainers act on, and that would be lost."""


@dataclass
class RowCounts:
    """How many rows a source has, and how many were dropped or cut for each reason."""

    rows: int = 0
    _losses: dict[tuple[str, str], list[Any]] = field(default_factory=dict)
    unreadable: int = 0  # dropped before any tokenising
    excluded: int = 0  # by the data's own marks
    for_columns: int = 0  # of the unreadable rows, those with a ColumnError
    tokenised: int = 0  # some jobs tokenise only the rows that they use
    without_stop: int = 0  # cut so that no answer reaches its end, in a job that teaches answers

    @classmethod
    def restored(cls, rows: int, losses: list[list[Any]]) -> "RowCounts":
        return cls(rows, {(fate, reason): [count, where] for fate, reason, count, where in losses})

    def drop(self, reason: str, where: str) -> None:
        self._losses.setdefault(("dropped", reason), [0, where])[0] += 1

    def drop_unread(self, error: UnusableRowError, where: str) -> None:
        """Count a record that gave no row."""
        self.drop(str(error), where)
        self.excluded += isinstance(error, ExcludedRowError)
        self.unreadable += not isinstance(error, ExcludedRowError)
        self.for_columns += isinstance(error, ColumnError)

    def cut(self, reason: str, where: str) -> None:
        self._losses.setdefault(("cut", reason), [0, where])[0] += 1

    def count(self, fate: str) -> int:
        return sum(count for (kind, _), (count, _) in self._losses.items() if kind == fate)

    def metrics(self) -> dict[str, int]:
        return {"rows": self.rows, "rows_dropped": self.count("dropped"), "rows_cut": self.count("cut")}

    def lines(self) -> list[str]:
        return [f"{count} {fate}: {reason} (first: {where})" for fate, reason, count, where in self.losses()]

    def warn(self, label: str) -> None:
        for line in self.lines():
            logger.warning(f"{label}: {line}")

    def unusable_share(self) -> float:
        """The share of unusable rows, repeated and excluded ones aside. Those tokenised stand for the others."""
        repeats = sum(self._losses.get(("dropped", reason), [0])[0] for reason in (REPEATED, ALSO_HELD_OUT))
        aside = repeats + self.excluded
        later = self.count("dropped") - aside - self.unreadable + self.without_stop
        usable = (1 - self.unreadable / max(1, self.rows - aside)) * (1 - later / max(1, self.tokenised))
        return round(1 - usable, 9)

    def check(self, label: str, limit: float) -> None:
        """Refuse the data if more than `limit` of it is unusable, and otherwise show what was lost."""
        share = self.unusable_share()
        if share > limit:
            reasons = "".join(f"\n  {line}" for line in self.lines())
            cut = "\nAn answer that is cut loses its stop token." if self.without_stop else ""
            longer = " or raise --max-length" if "--max-length" in reasons else ""
            raise InputError(
                f"{share:.0%} of the rows of {label} are unusable, and the limit is {limit:.0%}:{reasons}{cut}\n"
                f"Mend those rows{longer}. To go on all the same, add --max-unusable {math.ceil(100 * share) / 100:g}."
            )
        self.warn(label)

    def losses(self) -> list[list[Any]]:
        """For each reason: `dropped` or `cut`, the reason, the count, and where the first such row is."""
        return [[*key, *counted] for key, counted in self._losses.items()]
