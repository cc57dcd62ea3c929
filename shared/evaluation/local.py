"""A model on this machine: text goes through its own template and tokenizer, and ids through its runtime."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from shared.data.reasoning import opens_reasoning
from shared.data.rows import Message, Row, UnusableRowError
from shared.data.template import LostContentError, Template
from shared.evaluation.questions import Question, Reply
from shared.model.loading import ModelSource


class Encoded(NamedTuple):
    prompt: list[int]
    answer: list[int]  # empty where the template has no place for a part of the row


class Tokenizer(Protocol):
    template: Template

    def prompt(self, row: Row) -> list[int]:
        """The ids that ask for the turn after the row's last."""

    def turn(self, row: Row) -> Encoded:
        """The row's last turn, and the ids that ask for it."""

    def decode(self, ids: list[int]) -> str: ...


class Runtime(Protocol):
    name: str

    def generate(self, prompts: list[list[int]], room: int, stop_ids: list[int]) -> list[list[int]]:
        """Greedy answers, each with its stop token if it has one."""

    def stream(self, prompt: list[int], room: int, stop_ids: list[int], temperature: float) -> Iterator[int]: ...

    def score(self, rows: list[Encoded], kept: list[int]) -> list[tuple[float, Tensor]]:
        """For each answer, its summed loss, and the log-probabilities [kept, vocabulary] of its first tokens."""


@dataclass
class LocalModel:
    name: str
    tokenizer: Tokenizer
    stop_ids: list[int]
    context: int
    load: Callable[[], AbstractContextManager[Runtime]]
    weight_bytes: int = 0  # of a folder, known once it is loaded
    config: Any = None  # transformers', where it has one
    source: ModelSource | None = None  # of a folder
    lost: str = ""  # what the template has left out of some row
    _runtime: Runtime | None = None

    @contextmanager
    def loaded(self) -> Iterator["LocalModel"]:
        try:
            with self.load() as self._runtime:
                yield self
        finally:
            self._runtime = None

    @property
    def runtime(self) -> Runtime:
        assert self._runtime, "the model is not loaded"
        return self._runtime

    def encode(self, question: Question) -> Encoded:
        """Needs no weights. Raises UnusableRowError for a question that this model cannot be asked."""
        try:
            prompt, answer = self.tokenizer.turn(question.row)
        except LostContentError as error:
            self.lost = str(error)
            prompt, answer = self.tokenizer.prompt(question.unanswered), []
        self._require_room(prompt)
        return Encoded(prompt, answer[: self.context - len(prompt)])

    def _require_room(self, prompt: list[int]) -> None:
        if len(prompt) >= self.context:
            raise UnusableRowError(f"its prompt fills the {self.context:,} tokens of {self.name}")

    def _answer_text(self, prompt: list[int], ids: list[int]) -> str:
        """Reasoning that the prompt has opened, and that is cut off, gets its opening mark."""
        marks, text = self.tokenizer.template.marks, self.text_of(ids)
        is_cut = ids[-1] not in self.stop_ids and marks.end not in text
        return (
            marks.start + text if is_cut and self.tokenizer.decode(prompt[-8:]).rstrip().endswith(marks.start) else text
        )

    def reasons(self, reply: Reply) -> bool:
        return opens_reasoning(reply.text) or self.tokenizer.template.marks.end in reply.text

    def text_of(self, ids: list[int]) -> str:
        """An answer without its stop token."""
        return self.tokenizer.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def answer(self, questions: list[Question], room: int) -> list[Reply]:
        rows, replies = [self.encode(question) for question in questions], {}
        rooms = [min(room, self.context - len(row.prompt)) for row in rows]
        end = self.tokenizer.template.terminator or ""
        for own_room in set(rooms):  # a prompt near the end of the context must not cut the others' answers
            numbers, start = [number for number, each in enumerate(rooms) if each == own_room], time.perf_counter()
            answers = self.runtime.generate([rows[number].prompt for number in numbers], own_room, self.stop_ids)
            seconds = (time.perf_counter() - start) / len(numbers)
            for number, ids in zip(numbers, answers, strict=True):
                reference, stopped = self.text_of(rows[number].answer).removesuffix(end), ids[-1] in self.stop_ids
                text = self._answer_text(rows[number].prompt, ids)
                replies[number] = Reply(text, stopped, len(ids), reference=reference, seconds=seconds)
        return [replies[number] for number in range(len(rows))]

    def stream(self, chat: Row, room: int, temperature: float) -> Iterator[str]:
        """Yield the next turn's text as it is written."""
        prompt, ids, shown = self.tokenizer.prompt(chat), [], ""
        self._require_room(prompt)
        for token in self.runtime.stream(prompt, min(room, self.context - len(prompt)), self.stop_ids, temperature):
            ids.append(token)
            text = self.text_of(ids).rstrip("\ufffd")  # the rest of that character is in the next token
            yield text[len(shown) :]
            shown = max(shown, text, key=len)

    def as_turn(self, text: str) -> Message:
        return self.tokenizer.template.reply(text)
