"""The split of --data into training, validation and held-out rows."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shared.data.rows import ALSO_HELD_OUT, Row, RowCounts, UnusableRowError
from shared.data.sources import Source
from shared.data.store import RowStore
from shared.errors import InputError
from shared.run.identity import RunSpec
from shared.run.migrations import open_stored_run
from shared.run.record import status_of

TRAIN, VALIDATION, HELD_OUT = "train", "validation", "held_out"

Item = TypeVar("Item")
Encode = Callable[[Row, RowCounts], list[Item]]  # may raise UnusableRowError, and counts the rows that it cuts


def encode_rows(rows: Iterable[Row], counts: RowCounts, encode: Encode[Item]) -> Iterator[list[Item]]:
    """Yield what `encode` makes of each row, and count those that it cannot use."""
    for row in rows:
        counts.tokenised += 1
        try:
            yield encode(row, counts)
        except UnusableRowError as error:
            counts.drop(str(error), row.where)


def index_rows(source: Source, columns: dict[str, str], spec: RunSpec[Any]) -> RowStore:
    """Index a source by the rule that the run began with."""
    store = RowStore(source, columns, spec.built_in.value("split_by_first_turn", False))  # true only in a migrated run
    misread = store.counts.excluded + store.counts.for_columns
    if store.by_first_turn and misread and spec.resumes and not status_of(spec.resumes):
        raise InputError(
            f"An earlier Strop began {spec.resumes}, and overlooked marks or columns in {source.name}: "
            f"{'; '.join(store.counts.lines())}. Name another --out."
        )
    return store


def held_out_by(run: str) -> list[str]:
    """The digests of the questions that a run has held out."""
    stored = open_stored_run(Path(run).expanduser()) if Path(run).expanduser().is_dir() else None
    if not stored or not stored.record.split.get(HELD_OUT):
        raise InputError(f"--split-from {run} lists no held-out rows. Name a run folder of sft, qat or draft.")
    return stored.record.split[HELD_OUT]


def split_digests(run: str) -> dict[str, str]:
    digest = hashlib.sha256(" ".join(held_out_by(run)).encode()).hexdigest()
    return {str(Path(run).expanduser().absolute()): digest}


def lacks_held_out(store: RowStore, run: str) -> InputError:
    return InputError(
        f"{store.source.name} lacks rows that {run} has held out. Give the --data, --columns, --prompt-format and "
        "--system of that run; if it had --eval-data, give that in place of --split-from."
    )


def _commonest(values: list[Any]) -> Any:
    """The value of more than half of the rows, if there is one."""
    counts = Counter(map(json.dumps, values)).most_common(1)
    return json.loads(counts[0][0]) if counts and 2 * counts[0][1] > len(values) else None


class Split:
    """--data, from which the other parts are taken by question, and --eval-data if it is given."""

    def __init__(self, data: RowStore, eval_data: RowStore | None, spec: RunSpec[Any]) -> None:
        self.data, self.eval_data, self._spec = data, eval_data, spec
        self._from_run: str | None = getattr(spec.settings, "split_from", None)
        if eval_data:
            data.exclude(eval_data)
        data.find_classes(are_stated=getattr(spec.settings, "metric", None) == "label")
        # The run remembers how its rows ask and answer, so that its model is later asked and scored alike.
        rows = data.sample()
        turns = [row.messages[0] if row.messages else {} for row in rows]
        systems = [turn["content"] if turn.get("role") == "system" else None for turn in turns]
        common = {
            "system": _commonest(systems),
            "tools": _commonest([row.tools for row in rows]),
            "labels": data.labels,
        }
        for name, value in common.items():
            if value:
                spec.built_in.value(name, value)

    @property
    def is_given(self) -> bool:
        """Whether the user has named the held-out rows, so that a job need not spare any."""
        return bool(self.eval_data or self._from_run)

    def take(
        self, part: str, count: int, encode: Encode[Item], store: RowStore | None = None, one_row: bool = False
    ) -> Iterator[Item]:
        """Remove `count` usable questions from the store, and yield what `encode` makes of their rows.

        The held-out part comes from --eval-data if there is any, and the others by default from --data. The order
        depends on the questions alone, so runs with other seeds or sizes take the same ones, and a resumed run takes
        those that it has recorded. With `one_row`, a question's further rows are dropped.

        A question is what rows are grouped by, such as a chat's first user turn. Exhaust the result before reading the
        training rows, and before `open_run`, which records the questions.
        """
        store = store or (self.eval_data if part == HELD_OUT else None) or self.data
        given = held_out_by(self._from_run) if self._from_run and part == HELD_OUT else []
        questions: Iterable[str] = given or store.question_digests(by_class=not self._spec.resumes)
        if part in self._spec.split_rules:
            questions, count = self._spec.split_rules[part](questions, store.questions())
        self._spec.split[part] = []
        for question in questions:
            if not count:
                break
            rows = store.take_question(question)
            if not rows and given:
                raise lacks_held_out(store, str(self._from_run))
            if not rows:
                raise InputError(f"{store.source.name} lacks rows that this run has held out. Name another --out.")
            self._spec.split[part].append(question)
            remaining = iter(rows)
            encoded = list(itertools.islice(encode_rows(remaining, store.counts, encode), 1 if one_row else None))
            for row in remaining:
                store.counts.drop(ALSO_HELD_OUT, row.where)
            count -= bool(encoded)
            yield from itertools.chain.from_iterable(encoded)
        for row in itertools.chain.from_iterable(map(store.take_question, given)):  # those beyond `count`
            store.counts.drop(ALSO_HELD_OUT, row.where)

    def rest(self, encode: Encode[Item], seed: str = "") -> Iterator[list[Item]]:
        """Yield what `encode` makes of each training row, in an order that `seed` decides."""
        return encode_rows(self.data.shuffled(seed), self.data.counts, encode)

    def check(self, *sizes: int) -> None:
        """Refuse the data if a part, whose sizes are given, is empty, or if too many of its rows were unusable."""
        stores = {"--data": self.data} | ({"--eval-data": self.eval_data} if self.eval_data else {})
        if not all(sizes):
            losses = "; ".join(line for store in stores.values() for line in store.counts.lines())
            raise InputError(
                f"{self.data.source.name} leaves too few usable rows: each part of the split needs one with a prompt "
                f"of its own. {losses or 'Add rows'}."
            )
        for label, store in stores.items():
            store.counts.check(label, self._spec.settings.max_unusable)
