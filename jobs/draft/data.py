"""The prepare stage, in which rows become prompts.jsonl, and the training examples made from their answers."""

import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs.draft.answers import Answers
from jobs.draft.blocks import possible_anchors
from jobs.draft.settings import PROMPTS, DraftSettings
from shared.data.encoder import Encoder
from shared.data.examples import Example, ExampleFile, join_turns
from shared.data.rows import Message, Row, RowCounts, UnusableRowError
from shared.data.sources import find_source_or_sample
from shared.data.split import HELD_OUT, TRAIN, VALIDATION, Split, encode_rows
from shared.data.template import TemplateOptions
from shared.errors import InputError
from shared.files import atomic, read_checked_json, write_checked_json
from shared.job import Job
from shared.model.loading import ModelSource
from shared.run.outputs import publish

PROMPTS_FORMAT = 1
_PARTS = TRAIN, VALIDATION, HELD_OUT
_SAMPLE = "prompts.jsonl"
_SUMMARY = "checkpoint/prepared.json"


@dataclass(frozen=True)
class Prompt:
    id: int  # its line in the file, from 0
    part: str
    where: str
    ids: list[int]  # up to the first answer
    messages: list[Message] | None = None
    tools: list[Any] | None = None
    answer: list[int] | None = None  # where the data is token ids
    template_kwargs: dict[str, Any] | None = None


@dataclass
class Prompts:
    path: Path
    sizes: Counter[str]  # by part
    answered: bool  # every row to train or validate on came with an answer in token ids

    def __str__(self) -> str:
        return ", ".join(f"{self.sizes[part]} {part.replace('_', '-')}" for part in _PARTS)

    @property
    def to_answer(self) -> int:
        return self.sizes[TRAIN] + self.sizes[VALIDATION]

    def of(self, *parts: str) -> Iterator[Prompt]:
        with self.path.open(encoding="utf-8") as file:
            for fields in map(json.loads, file):
                if fields.pop("format") == PROMPTS_FORMAT and fields["part"] in parts:
                    yield Prompt(**fields)

    def save(self, run_folder: Path, row_counts: dict[str, RowCounts]) -> None:
        """Publish the file, with a summary that spares a resumed run reading the data again."""
        if self.path != run_folder / PROMPTS:
            candidate = run_folder / "checkpoint" / PROMPTS
            with atomic(candidate) as partial:
                shutil.copyfile(self.path, partial)
            self.path = publish(run_folder, PROMPTS, candidate)
        by_flag = {flag: [counts.rows, counts.losses()] for flag, counts in row_counts.items()}
        summary = {"format": PROMPTS_FORMAT, "counts": self.sizes, "tallies": by_flag, "answered": self.answered}
        write_checked_json(run_folder / _SUMMARY, summary)


class PromptEncoder(Encoder):
    """The target's tokenizer and chat template, with the limits on a conversation's length."""

    def __init__(self, source: ModelSource, max_length: int, options: TemplateOptions | None = None) -> None:
        super().__init__(source.tokenizer, source.config.vocab_size, options=options)
        self.tokenizer, self.stop_ids = source.tokenizer, source.stop_ids
        self.context: int = getattr(source.config, "max_position_embeddings", None) or 2**20  # no turn ends beyond it
        self.max_length = min(max_length, self.context)  # no turn begins beyond it, as it would not be trained

    @classmethod
    def of_job(cls, job: Job[DraftSettings]) -> "PromptEncoder":
        return cls(job.source, job.settings.max_length, TemplateOptions.of_run(job.spec, job.source.tokenizer))

    def leaves_room(self, prompt: list[int]) -> bool:
        """Whether an answer of two tokens fits, which is the least that a drafter can learn from."""
        return len(prompt) + 2 <= self.max_length

    def first_prompt(self, row: Row, _counts: RowCounts) -> list[tuple[Row, list[int]]]:
        """The row, with the ids up to its first answer. It is a list because `Split` takes any number from a row."""
        if row.messages is None:
            example = self.encode(row, self.max_length)[0]
            ids = row.prompt_ids or example.generation_prompt
        else:
            indices = answer_indices(row.messages)
            if not indices:
                raise UnusableRowError("all its answers have the weight 0")
            ids = self.prompt(row.messages[: indices[0]], row.tools, row.where, row.template_kwargs)
        if not self.leaves_room(ids):
            raise UnusableRowError(f"its prompt leaves no room for an answer within --max-length {self.max_length}")
        return [(row, ids)]

    def _texts_of(self, row: Row) -> list[str]:
        if row.messages is None:
            return super()._texts_of(row)
        firsts = answer_indices(row.messages)[:1]
        return [self._prompt_text(row.messages[:at], row.tools, row.where, row.template_kwargs) for at in firsts]


def answer_indices(messages: list[Message]) -> list[int]:
    """The index in `messages` of each answer that the target is to write. The last may lie just past the end."""
    return [
        index
        for index, (last, following) in enumerate(itertools.pairwise([*messages, Message()]), 1)
        if last["role"] in ("user", "tool") and following.get("role") != "tool" and following.get("weight", 1)
    ]


def prepare(job: Job[DraftSettings]) -> Prompts:
    """Split the data into prompts. A resumed run keeps those that it has, because its answers go by their ids."""
    folder = job.spec.resumes
    if not folder or not (folder / PROMPTS).exists():
        return _split_data(job)
    summary = read_checked_json(folder / _SUMMARY)
    if not summary:
        prompts = _split_data(job)  # only the data can tell which rows were dropped
        prompts.path = folder / PROMPTS
        prompts.sizes = Counter(prompt.part for prompt in prompts.of(*_PARTS))
        return prompts
    find_source_or_sample(job.spec, "data", _SAMPLE)  # the report lists the sample among the inputs
    job.row_counts |= {flag: RowCounts.restored(*stored) for flag, stored in summary["tallies"].items()}
    return Prompts(folder / PROMPTS, Counter(summary["counts"]), summary["answered"])


def _training_prompts(split: Split, encoder: PromptEncoder) -> Iterator[tuple[Row, list[int]]]:
    rows = encoder.in_batches(split.data.shuffled(""), split.data.size())
    yield from itertools.chain.from_iterable(encode_rows(rows, split.data.counts, encoder.first_prompt))


def _split_data(job: Job[DraftSettings]) -> Prompts:
    settings = job.settings
    encoder = PromptEncoder.of_job(job)
    encode, split = encoder.first_prompt, job.read_data(_SAMPLE)
    share = min(settings.eval_rows, max(1, split.data.questions() // 10))
    to_hold_out = settings.eval_rows if settings.drafter or split.is_given else share
    parts = {HELD_OUT: split.take(HELD_OUT, to_hold_out, encode, one_row=True)}
    if not settings.drafter:
        parts[VALIDATION] = split.take(VALIDATION, share, encode, one_row=True)
        parts[TRAIN] = itertools.islice(_training_prompts(split, encoder), settings.rows)

    prompts = Prompts(job.scratch / PROMPTS, Counter(), answered=True)
    with prompts.path.open("w", encoding="utf-8") as file:
        for part, rows in parts.items():
            for row, ids in rows:
                given = row.messages, row.tools, row.answer_ids, row.template_kwargs
                prompt = Prompt(prompts.sizes.total(), part, row.where, ids, *given)
                file.write(json.dumps({"format": PROMPTS_FORMAT, **vars(prompt)}) + "\n")
                prompts.sizes[part] += 1
                prompts.answered &= part == HELD_OUT or bool(prompt.answer)
    split.check(*(prompts.sizes[part] for part in parts))
    return prompts


def write_examples(folder: Path, prompts: Prompts, answers: Answers | None, max_length: int, counts: RowCounts) -> None:
    """Write the example files `folder`/train and `folder`/validation. Without `answers`, the data's own are used."""

    def examples(part: str) -> Iterator[Example]:
        for prompt in prompts.of(part):
            given = [(prompt.ids, prompt.answer or [])]
            turns = [(turn.prompt, turn.answer) for turn in answers.turns(prompt.id)] if answers else given
            whole = join_turns(turns)
            cut = [Example(example.ids[:max_length], example.is_answer[:max_length]) for example in whole]
            usable = [example for example in cut if possible_anchors(example)]
            yield from usable
            if turns and not usable:
                counts.drop("its answer is a single token, which leaves nothing to draft", prompt.where)
            elif cut != whole:
                counts.cut(f"it is longer than --max-length {max_length}", prompt.where)

    for part in (TRAIN, VALIDATION):
        if not ExampleFile.write(folder / part, examples(part)):
            raise InputError(f"No {part} row has an answer of two tokens or more. Use prompts with longer answers.")
