"""The run's rows as training, validation and held-out examples, tokenised once."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jobs.sft.dpo import as_pair
from jobs.sft.settings import SftSettings
from jobs.sft.tokenizer import check_tokenizer_belongs, choose_tokenizer, set_template
from shared.data.encoder import Encoder, truncate
from shared.data.examples import Example, ExampleFile
from shared.data.rows import Row, RowCounts
from shared.data.sources import find_source_or_sample
from shared.data.split import HELD_OUT, TRAIN, VALIDATION, encode_rows
from shared.data.template import LostContentError, TemplateOptions
from shared.errors import InputError
from shared.evaluation.held_out import HeldOutRows
from shared.files import read_checked_json, remove, write_checked_json
from shared.job import Job
from shared.logs import logger

_DEFAULT_LENGTH = 4096
_ROWS_TO_KEEP = 32
_MOST_REPEATS = 100
_SAMPLES = {"sft": "conversations.jsonl", "dpo": "preferences.jsonl"}
_KEPT, _SUMMARY = "examples", "summary.json"  # a folder in the checkpoint, and a file in that


class RowEncoder:
    """Turns a row into examples, and notes which of the tokenizer's added tokens the data uses."""

    def __init__(self, tokenizer: Any, config: Any, max_length: int, options: TemplateOptions) -> None:
        self.tokenizer, self.config, self.max_length = tokenizer, config, max_length
        self.answer_endings = Counter[int]()  # the added tokens that end an answer
        self.used_tokens: set[int] = set()  # those that occur at all
        self.base = Encoder(tokenizer, config.vocab_size, end_texts=True, options=options)
        self._added = set(getattr(tokenizer, "added_tokens_decoder", ()))

    def encode(self, row: Row, counts: RowCounts) -> list[Example]:
        """A row with a rejected answer gives two examples: the chosen one, and the rejected one."""
        if not row.rejected:
            return self._encode(row, counts)
        cut, of_rejected = counts.count("cut"), RowCounts()
        chosen, rejected = self._encode(row, counts), self._encode(Row(row.where, **row.rejected), of_rejected)
        at = 0 if row.text else -1  # the start of a long text, or the last answer of a chat that is split by turns
        pair = as_pair(chosen[at], rejected[at], is_text=bool(row.text))
        for _, reason, _, where in of_rejected.losses() if counts.count("cut") == cut else ():
            counts.cut(reason, where)
        return pair

    def _encode(self, row: Row, counts: RowCounts) -> list[Example]:
        try:
            examples = self.base.answered(row, self.max_length, counts)
        except LostContentError as error:
            raise InputError(
                f"{row.where}: {error}, so the model would be trained without them. "
                "Use --template tools, which has system turns, tools and reasoning, or your own .jinja file."
            ) from error
        truncated = truncate(examples, self.max_length, row, counts)
        for example in examples:
            self.used_tokens |= self._added.intersection(example.ids)
            if row.messages:
                self.answer_endings.update(self._added.intersection(example.ids[end] for end in example.answer_ends))
        return truncated


@dataclass(frozen=True)
class Data:
    train: ExampleFile
    validation: ExampleFile  # chooses the step to keep; empty where the data is too small to spare any
    held_out: ExampleFile  # gives the reported figures
    first_held_out: list[tuple[Row, list[Example]]]  # with their rows, for the sample answers and the template check
    to_score: HeldOutRows
    encoder: RowEncoder
    held_out_sources: list[int] = field(default_factory=list)  # for each example, the place of its source
    source_sizes: list[list[int]] = field(default_factory=list)  # for each --data: its training rows, and in an epoch

    @property
    def parts(self) -> list[ExampleFile]:
        return [self.train, self.validation, self.held_out]

    def keep(self, checkpoint: Path, row_counts: dict[str, RowCounts]) -> list[str]:
        """Copy the examples to where every rank and a resumed run find them, and return their paths."""
        folder = checkpoint / _KEPT
        paths = [(folder / part.path.name).absolute() for part in self.parts]
        if self.train.path.absolute() not in paths:
            folder.mkdir(exist_ok=True)
            for part in self.parts:
                part.copy_into(folder)
            summary = {
                "files": [[part.path.name, ExampleFile.digest(part.path)] for part in self.parts],
                "first_held_out": [[vars(row), examples] for row, examples in self.first_held_out],
                "to_score": asdict(self.to_score),
                "sources": [self.held_out_sources, self.source_sizes],
                "answer_endings": list(self.encoder.answer_endings.items()),
                "used_tokens": sorted(self.encoder.used_tokens),
                "row_counts": {flag: [counts.rows, counts.losses()] for flag, counts in row_counts.items()},
            }
            write_checked_json(folder / _SUMMARY, summary)
        return list(map(str, paths))


def discard_examples(checkpoint: Path) -> None:
    remove(checkpoint / _KEPT)


def prepare_examples(job: Job[SftSettings]) -> Data:
    """Choose the tokenizer and the template, split the rows, and tokenise each part to disk."""
    settings, source, built_in = job.settings, job.source, job.spec.built_in
    tokenizer = choose_tokenizer(job.spec.pinned("tokenizer"), source, settings.trust_remote_code)
    template = "no" if tokenizer is None else set_template(tokenizer, settings.template, source, built_in)
    max_length = _max_length(settings.max_length, built_in.value("max_length", _DEFAULT_LENGTH), source.config)
    encoder = RowEncoder(tokenizer, source.config, max_length, TemplateOptions.of_run(job.spec, tokenizer))
    data = _kept_data(job, encoder) or _tokenised_data(job, encoder)
    if settings.tokenizer and not job.spec.resumes:
        check_tokenizer_belongs(tokenizer, source, data.held_out, settings)
    training, validation, held_out = (len(part) // (1 + settings.reads_pairs) for part in data.parts)
    if settings.patience and not validation:
        raise InputError("--patience needs validation rows, and the data spares none. Add rows, or raise --eval-share.")
    logger.info(
        f"{training} training {'pairs' if settings.reads_pairs else 'examples'} with {data.train.trained_tokens:,} "
        f"trained tokens, {validation} for validation and {held_out} held out, "
        f"from {settings.data_name} with the template {template}"
    )
    for name, (own, drawn) in zip(settings.data or (), data.source_sizes, strict=True) if settings.mix else ():
        logger.info(f"An epoch has each of the {own} training examples of {name} {drawn / own:.3g} times.")
    return data


def _kept_data(job: Job[SftSettings], encoder: RowEncoder) -> Data | None:
    """What an earlier attempt of the run has kept, if all of it is intact."""
    if not job.spec.resumes:
        return None
    folder = job.spec.resumes / "checkpoint" / _KEPT
    summary = read_checked_json(folder / _SUMMARY)
    if "to_score" not in summary or any(ExampleFile.digest(folder / name) != kept for name, kept in summary["files"]):
        return None
    if not job.settings.data:
        find_source_or_sample(job.spec, "data", _SAMPLES[job.settings.loss])  # for the report's inputs
    job.row_counts |= {flag: RowCounts.restored(*counts) for flag, counts in summary["row_counts"].items()}
    encoder.answer_endings.update(dict(summary["answer_endings"]))
    encoder.used_tokens.update(summary["used_tokens"])
    train, validation, held_out = (ExampleFile(folder / name) for name, _ in summary["files"])
    firsts = [(Row(**row), [Example(*each) for each in examples]) for row, examples in summary["first_held_out"]]
    to_score = HeldOutRows(**summary["to_score"] | {"rows": [Row(**row) for row in summary["to_score"]["rows"]]})
    return Data(train, validation, held_out, firsts, to_score, encoder, *summary.get("sources", ()))


def _tokenised_data(job: Job[SftSettings], encoder: RowEncoder) -> Data:
    settings, split = job.settings, job.read_data(_SAMPLES[job.settings.loss])
    first_held_out: list[tuple[Row, list[Example]]] = []
    to_score, held_out_sources, train_sources = HeldOutRows.of(split), list[int](), array("H")

    def encode_held_out(row: Row, counts: RowCounts) -> list[Example]:
        examples = encoder.encode(row, counts)
        if len(first_held_out) < max(_ROWS_TO_KEEP, settings.samples):
            first_held_out.append((row, examples))
        if row.messages and len(to_score.rows) < settings.most_accuracy_rows:
            to_score.rows.append(row)
        held_out_sources.extend([row.origin] * len(examples))
        return examples

    def encode_train(row: Row, counts: RowCounts) -> list[Example]:
        examples = encoder.encode(row, counts)
        train_sources.extend([row.origin] * (1 if row.rejected else len(examples)))
        return examples

    wanted = settings.eval_share * split.data.questions()
    least = len(split.data.source.names) or 1  # one from each source
    to_hold_out = settings.eval_rows if split.is_given else min(settings.eval_rows, max(least, round(wanted)))
    examples = split.take(HELD_OUT, to_hold_out, encode_held_out)
    held_out = validation = ExampleFile.write(job.scratch / HELD_OUT, examples)
    if not job.spec.built_in.value("validate_on_held_out", False):  # true only in a migrated run
        # These decide the stop tokens and which embeddings start anew, and held-out rows must not change the model.
        encoder.answer_endings.clear()
        encoder.used_tokens.clear()
        examples = split.take(VALIDATION, min(settings.eval_rows, int(wanted / 2)), encoder.encode)
        validation = ExampleFile.write(job.scratch / VALIDATION, examples)
    rows = encoder.base.in_batches(split.data.shuffled(""), split.data.size())
    encoded = encode_rows(rows, split.data.counts, encode_train)
    train = ExampleFile.write(job.scratch / TRAIN, (example for examples in encoded for example in examples))
    split.check(len(train), len(held_out))
    sizes = []
    if settings.mix:
        own = [np.flatnonzero(np.array(train_sources) == origin) for origin in range(len(settings.mix))]
        sizes = _mixed_sizes(settings, list(map(len, own)))
        train = ExampleFile.write(job.scratch / "mixed", _repeated(train, own, sizes, 1 + settings.reads_pairs))
    return Data(train, validation, held_out, first_held_out, to_score, encoder, held_out_sources, sizes)


def _mixed_sizes(settings: SftSettings, rows: list[int]) -> list[list[int]]:
    """For each source, its rows and those that it gives to an epoch: the shortest with every row and these shares."""
    for name in (name for name, count in zip(settings.data or (), rows, strict=True) if not count):
        raise InputError(f"--mix: {name} has no rows of its own left to train. Add some, or leave that source out.")
    shares = np.array(settings.mix)
    drawn = (shares * max(rows / shares)).round()
    if drawn.sum() > _MOST_REPEATS * sum(rows):
        raise InputError(f"--mix would repeat {sum(rows):,} rows to {drawn.sum():,.0f}. Even out its shares.")
    return [[count, int(each)] for count, each in zip(rows, drawn, strict=True)]


def _repeated(examples: ExampleFile, own: list[Any], sizes: list[list[int]], each: int) -> Iterator[Example]:
    """Go round each source's rows, whose places are `own`, as often as `sizes` says. A row is `each` examples."""
    for places, (_, drawn) in zip(own, sizes, strict=True):
        yield from (examples[each * int(place) + at] for place in np.resize(places, drawn) for at in range(each))


def _max_length(given: int | None, default: int, config: Any) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if context and given and given > context:
        raise InputError(f"--max-length {given} is beyond the model's context. Use {context} or less.")
    return given or min(context or default, default)


def reference_file(checkpoint: Path) -> Path:
    return checkpoint / _KEPT / "reference.json"


def length_metrics(data: Data, settings: SftSettings) -> dict[str, int]:
    """The size of each part, in which a pair counts once, and the lengths of the training examples."""
    names = ("training_examples", "validation_examples", "held_out_examples")
    sizes = {name: len(part) // (1 + settings.reads_pairs) for name, part in zip(names, data.parts, strict=True)}
    percentiles = {"length_min": 0, "length_median": 50, "length_p95": 95, "length_max": 100}
    lengths = {name: int(np.percentile(data.train.lengths(), share)) for name, share in percentiles.items()}
    return sizes | {"trained_tokens": data.train.trained_tokens} | lengths
