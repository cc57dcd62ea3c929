"""Tokenised rows, in memory and in a mapped file, and the order in which they are trained."""

import itertools
import math
import re
import shutil
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shared.files import sha256

_ANSWER = re.compile(b"\x01+")
_EXAMPLES_AT_ONCE = 32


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
        return True in self.is_answer

    @property
    def generation_prompt(self) -> list[int]:
        """The ids to generate a sample from: the prompt, or the start of a plain text."""
        return self.prompt if len(self.prompt) > 1 else self.ids[:32]

    @property
    def first_answer(self) -> list[int]:
        return self.ids[len(self.prompt) : self.answer_ends[0] + 1] if self.has_answer else []

    @property
    def trained_tokens(self) -> int:
        return sum(self.is_answer[1:])

    @property
    def answer_ends(self) -> list[int]:
        """The position of each answer's last token."""
        return [match.end() - 1 for match in _ANSWER.finditer(bytes(self.is_answer))]


def join_turns(turns: Iterable[tuple[list[int], list[int]]]) -> list[Example]:
    """Join a chat's prompts and answers into one example, or more where the template rewrites earlier turns."""
    examples: list[Example] = []
    for prompt, answer in turns:
        example = Example.of(prompt, answer)
        if examples and prompt[: len(examples[-1].ids)] == examples[-1].ids:
            earlier = examples.pop().is_answer
            example.is_answer[: len(earlier)] = earlier
        examples.append(example)
    return examples


class ExampleFile(Sequence[Example]):
    """Examples in a mapped file, so that memory does not grow with them.

    Each token is stored as twice its id, plus one where it is trained. A second file has the examples' ends.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._ends = array("q", self.path.with_suffix(".ends").read_bytes())
        self.trained_tokens = self._ends.pop()

    @classmethod
    def write(cls, path: Path, examples: Iterable[Example]) -> "ExampleFile":
        ends, trained_tokens = array("q", [0]), 0
        remaining = iter(examples)
        with path.open("wb") as file:
            for batch in iter(lambda: list(itertools.islice(remaining, _EXAMPLES_AT_ONCE)), []):
                ids, is_answer = array("I"), bytearray()
                for example in batch:
                    ids.fromlist(example.ids)
                    is_answer.extend(example.is_answer)
                    ends.append(ends[-1] + len(example.ids))
                file.write((np.array(ids, np.uint32) * 2 + np.frombuffer(is_answer, np.uint8)).tobytes())
                trained_tokens += is_answer.count(1) - sum(any(example.is_answer[:1]) for example in batch)
        path.with_suffix(".ends").write_bytes(ends + array("q", [trained_tokens]))
        return cls(path)

    def copy_into(self, folder: Path) -> None:
        for file in (self.path, self.path.with_suffix(".ends")):
            shutil.copy(file, folder)

    @staticmethod
    def digest(path: Path) -> list[str]:
        """The digests of the files at `path`, as far as they exist."""
        return [sha256(file) for file in (path, path.with_suffix(".ends")) if file.is_file()]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        start, end = self._ends[index : index + 2]
        stored = np.memmap(self.path, np.uint32, "r", offset=4 * start, shape=(end - start,))
        return Example((stored >> 1).tolist(), (stored & 1).astype(bool).tolist())

    def lengths(self) -> Any:
        return np.diff(self._ends)


@lru_cache(maxsize=1)
def _epoch_order(rows: int, seed: int, epoch: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def batch_indices(steps_taken: int, rows: int, batch_size: int, seed: int) -> list[int]:
    """The rows of the next step. They depend on the step alone, so a resumed run goes on with the same ones."""
    epoch, position = divmod(steps_taken, math.ceil(rows / batch_size))
    return list(_epoch_order(rows, seed, epoch)[position * batch_size :][:batch_size])
