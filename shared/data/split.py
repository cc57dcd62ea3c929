"""Holding questions out of training, and recording which, so that a resumed run holds out the same ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from shared.data.example import Example
from shared.data.row import Row
from shared.data.store import RowStore
from shared.errors import InputError

# From the rows that are left: the digests of the questions to try, in order, and how many usable ones to take.
SplitRule = Callable[[RowStore], tuple[Iterable[str], int]]


def recorded_rule(questions: list[str]) -> SplitRule:
    return lambda _: (questions, len(questions))


@dataclass
class Split:
    earlier_rules: Mapping[str, SplitRule] = field(default_factory=dict)  # by part
    questions: dict[str, list[str]] = field(default_factory=dict)  # the digests of those taken, by part

    def hold_out(
        self, part: str, store: RowStore, count: int, encode: Callable[[list[Row]], list[Example]]
    ) -> Iterator[Example]:
        """Remove `count` questions from `store`, and yield their examples. One that `encode` gives none for is extra.

        The order depends on the questions alone, so runs with other seeds or sizes hold out the same ones.
        """
        rule = self.earlier_rules.get(part)
        order, count = rule(store) if rule else (store.question_digests(), count)
        self.questions[part] = []
        for question in order:
            if not count:
                return
            if not (rows := store.take_question(question)):
                raise InputError(f"{store.source.name} lacks rows that this run has held out. Name another --out.")
            self.questions[part].append(question)
            examples = encode(rows)
            count -= bool(examples)
            yield from examples
