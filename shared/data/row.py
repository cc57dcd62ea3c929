"""Rows in the one form that jobs work with, and the count of those that were lost."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shared import console

Message = dict[str, Any]


class Record(NamedTuple):
    """A value as its file holds it."""

    where: str
    value: Any
    passage: bool = False  # cut from a longer text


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

    @property
    def question(self) -> Any:
        """What two rows must not share if one is trained on and the other held out."""
        if self.messages:
            return next(message["content"] for message in self.messages if message["role"] == "user").split()
        if self.text:
            return self.text.split()
        return self.prompt_ids if len(self.prompt_ids or ()) > 1 else [self.prompt_ids, self.answer_ids]


class UnusableRowError(Exception):
    """The row is dropped and counted under this reason. The others go on."""


@dataclass
class Tally:
    rows: int = 0
    _losses: dict[tuple[str, str], list[Any]] = field(default_factory=dict)

    @classmethod
    def restored(cls, rows: int, losses: list[list[Any]]) -> "Tally":
        return cls(rows, {(fate, reason): [count, where] for fate, reason, count, where in losses})

    def drop(self, reason: str, where: str) -> None:
        self._losses.setdefault(("dropped", reason), [0, where])[0] += 1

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
            console.warn(f"{label}: {line}")

    def losses(self) -> list[list[Any]]:
        """Fate, reason, count and first place of each kind of loss."""
        return [[*key, *counted] for key, counted in self._losses.items()]
