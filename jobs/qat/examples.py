"""The run's examples: chosen from the data, and answered by the teacher where they are only prompts."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import torch

from jobs.qat.assembly import assembled
from jobs.qat.network import Network
from jobs.qat.settings import QatSettings
from shared import console
from shared.data.encoder import Encoder, fitted
from shared.data.example import Example
from shared.data.row import Row, Tally, UnusableRowError
from shared.data.sources import SAMPLES, find_source
from shared.data.store import RowStore
from shared.errors import InputError
from shared.generation import generate
from shared.models import ModelSource
from shared.run import Run
from shared.storage import load_checkpoint, save_checkpoint

_TEXT_WINDOW_BATCHES = 2  # plain text is cut so that a batch holds at least this many windows
_SHORT_ANSWER = 8  # enough prompts are drawn for answers of this length, and only those needed are answered
_BATCHES_IN_A_GROUP = 2


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    validation: list[Example]  # decides which state is kept
    held_out: list[Example]  # gives the reported figures
    other: list[Example]  # from another domain, reported beside them


@dataclass(frozen=True)
class Data:
    splits: Splits
    tallies: dict[str, Tally]  # by flag
    fingerprint: dict[str, str]


def choose_examples(settings: QatSettings, source: ModelSource, order: str) -> Data:
    """Read the data once and tokenise only the rows that the run uses. `order` seeds the training rows."""
    encoder = Encoder(source.tokenizer, source.config.vocab_size)
    max_length = min(settings.max_length, source.config.max_position_embeddings)
    window = max(2, min(max_length, settings.batch_tokens // _TEXT_WINDOW_BATCHES))

    def encode(rows: Iterable[Row], tally: Tally) -> Iterator[list[Example]]:
        for row in rows:
            try:
                yield fitted(encoder.encode(row, window), max_length, row, tally)
            except UnusableRowError as error:
                tally.drop(str(error), row.where)

    def hold_out(store: RowStore, wanted: int, share: int = 1) -> list[Example]:
        """One row for each of `wanted` questions, but at most one question in `share`."""
        taken: list[list[Example]] = []
        wanted = min(wanted, max(1, store.questions() // share))
        while len(taken) < wanted and (rows := store.take_question()):
            taken += [examples for examples in [next(encode(rows, store.tally), None)] if examples]
        return [example for examples in taken for example in examples]

    train = RowStore(find_source(settings.data or str(SAMPLES / "prompts.jsonl")), settings.columns)
    stores = {"--data": train}
    if settings.eval_data:
        stores["--eval-data"] = RowStore(find_source(settings.eval_data), settings.columns)
        train.exclude(stores["--eval-data"])
        held_out = hold_out(stores["--eval-data"], settings.eval_rows)
    else:
        held_out = hold_out(train, settings.eval_rows, share=5)
    validation = hold_out(train, settings.validation_rows, share=10)
    other = []
    if settings.other_rows and (settings.other_data or source.tokenizer is not None):
        stores["--other-data"] = RowStore(find_source(settings.other_data or str(SAMPLES / "prose.txt")), {})
        other = hold_out(stores["--other-data"], settings.other_rows)

    chosen: list[Example] = []
    room = settings.training_tokens()
    for examples in encode(train.shuffled(order), train.tally):
        chosen += examples
        room -= sum(len(example.ids) + _SHORT_ANSWER * (not example.has_answer) for example in examples)
        if room <= 0:
            break
    if not (chosen and validation and held_out):
        losses = "; ".join(line for store in stores.values() for line in store.tally.lines())
        raise InputError(
            f"{train.source.name} leaves too few usable rows: training, validation and held-out data each need "
            f"one with a prompt of its own. {losses or 'Add rows'}."
        )
    fingerprint = {name: mark for store in stores.values() for name, mark in store.source.fingerprint().items()}
    tallies = {name: store.tally for name, store in stores.items()}
    return Data(Splits(chosen, validation, held_out, other), tallies, fingerprint)


def with_answers(splits: Splits, teacher: Network, stop_ids: list[int], settings: QatSettings, run: Run) -> Splits:
    """Let the teacher answer bare prompts until there are enough tokens. Answers are saved, and not written twice."""
    max_length = min(settings.max_length, teacher.config.max_position_embeddings)
    answers: dict[tuple[int, ...], list[int]] = {}
    with ExitStack() as stack:
        model = cache(lambda: stack.enter_context(assembled(teacher, run.cache)))

        def answer(batch: list[tuple[int, ...]]) -> list[list[int]]:
            if saved := load_checkpoint(path := run.checkpoint / f"answers-{len(answers)}.safetensors"):
                return list(saved[1]["answers"])
            generator, new_tokens = model(), min(settings.max_new_tokens, max_length - len(batch[0]))
            torch.manual_seed(settings.seed + len(answers))
            prompts = [list(ids) for ids in batch]
            written = generate(generator, teacher.compute, prompts, stop_ids, new_tokens, settings.temperature)
            save_checkpoint(path, {}, answers=written)
            return written

        def complete(examples: list[Example]) -> list[Example]:
            bare = {tuple(example.ids) for example in examples if not example.has_answer} - answers.keys()
            prompts = sorted(bare, key=lambda ids: (len(ids), ids))  # alike in length, so that little is padding
            for start in console.track(range(0, len(prompts), settings.answer_batch), "The teacher answers"):
                batch = prompts[start : start + settings.answer_batch]
                for ids, written in zip(batch, answer(batch), strict=True):
                    answers[ids] = written[: max_length - len(ids)]
            return [each if each.has_answer else Example.of(each.ids, answers[tuple(each.ids)]) for each in examples]

        complete(splits.validation + splits.held_out + splits.other)
        train: list[Example] = []
        tokens, wanted, group = 0, settings.training_tokens(), _BATCHES_IN_A_GROUP * settings.answer_batch
        while tokens < wanted and (more := complete(splits.train[len(train) : len(train) + group])):
            train, tokens = train + more, tokens + sum(len(example.ids) for example in more)
            if answers:
                console.say(f"The teacher has answered {len(answers)} prompts: {tokens:,} training tokens")
        if tokens < wanted:
            console.say(f"The data has {tokens:,} of the {wanted:,} training tokens asked for, so some rows repeat.")
        return Splits(train, complete(splits.validation), complete(splits.held_out), complete(splits.other))
