"""A row as the model sees it."""

from typing import NamedTuple


class Example(NamedTuple):
    ids: list[int]
    is_answer: list[bool]  # for each id: whether the model is scored on predicting it

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> "Example":
        return cls(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    @property
    def prompt(self) -> list[int]:
        """The ids before the first answer token; all of them where the answer is still to be written."""
        return self.ids[: self.is_answer.index(True)] if self.has_answer else self.ids

    @property
    def has_answer(self) -> bool:
        return any(self.is_answer)
