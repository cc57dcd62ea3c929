"""What live trains on, which is --data and the files that appear in --watch, and the rows that hold and test it."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jobs.live.settings import LiveSettings
from shared.data.encoder import Encoder, truncate
from shared.data.examples import Example, ExampleFile, batch_indices
from shared.data.records import SUFFIXES
from shared.data.rows import Row, RowCounts
from shared.data.sources import SAMPLES, Source, find_input, find_source_or_sample
from shared.data.split import encode_rows, index_rows
from shared.data.store import RowStore
from shared.data.template import TemplateOptions
from shared.errors import InputError
from shared.files import sha256, suffix_of
from shared.job import Job
from shared.logs import logger
from shared.run.record import ROLLBACK

DATA = "--data"
_POLL_SECONDS = 1
_MOST_QUESTIONS = 200
_ROOM_IN_CONTEXT = 8  # the engines refuse a request that fills theirs


def check_has_data(settings: LiveSettings) -> None:
    """Refuse to train a running server on the built-in facts, which are invented, unless the run began with them."""
    if not settings.server or settings.data or settings.watch or settings.recover or settings.rollback:
        return
    if not (settings.out and not settings.overwrite and Path(settings.out, ROLLBACK).expanduser().exists()):
        raise InputError("--server needs something to learn. Give --data, or a folder to --watch.")


@dataclass(frozen=True)
class TrainingFile:
    key: str  # DATA, or the SHA-256 of a watched file
    name: str
    examples: ExampleFile

    def batch(self, step: int, size: int, seed: int) -> list[Example]:
        return [self.examples[index] for index in batch_indices(step, len(self.examples), size, seed)]


class Data:
    """Reads the guard set and --data at once, and watched files as they come. No row is held out."""

    def __init__(self, job: Job[LiveSettings], engine_context: int | None) -> None:
        settings, config = job.settings, job.source.config
        self._job = job
        options = TemplateOptions.of_run(job.spec, job.source.tokenizer)
        self._encoder = Encoder(job.source.tokenizer, config.vocab_size, end_texts=True, options=options)
        context = engine_context or config.max_position_embeddings
        self._max_length = min(settings.max_length, context - _ROOM_IN_CONTEXT)
        self.unreadable: dict[Path, str] = {}  # the watched files that cannot be read, each with the cause

        job.row_counts[DATA] = RowCounts()  # reported first, and also with --watch alone
        source = find_source_or_sample(job.spec, "eval_data", "guard.jsonl")
        self._guard_rows = job.read_rows("--eval-data", source, settings.columns if settings.eval_data else {})
        self.guard = self._first(self._guard_rows, "--eval-data", settings.eval_rows)

        if settings.watch and not Path(settings.watch).expanduser().is_dir():
            raise InputError(f"--watch {settings.watch} is not a folder. Make it first.")
        self.train = None
        if settings.data or not settings.watch:
            self.train = self._read(find_source_or_sample(job.spec, "data", "facts.jsonl"), key=DATA, label=DATA)
        self.longest = int(self.train.examples.lengths().max()) if self.train else settings.max_length

        self.kl: list[Example] = []
        if settings.kl_weight:
            store = job.read_rows("--kl-data", self._kl_source(), settings.columns if settings.kl_data else {})
            store.exclude(self._guard_rows)
            updates = settings.total_steps(len(self.train.examples)) if self.train and not settings.watch else None
            self.kl = self._first(store, "--kl-data", min(settings.kl_rows, updates or settings.kl_rows))
        self.questions: list[Example] = []
        if settings.recall_data or not (settings.data or settings.watch):
            source = find_source_or_sample(job.spec, "recall_data", "facts-reworded.jsonl").prompted(settings)
            store = job.read_rows("--recall-data", source, settings.columns if settings.recall_data else {})
            self.questions = self._first(store, "--recall-data", _MOST_QUESTIONS)

    def _kl_source(self) -> Source:
        if self._job.settings.kl_data:
            return find_input(self._job.spec, "kl_data")
        rows = "".join(path.read_text("utf-8") for path in sorted(SAMPLES.glob("domain-*.jsonl")))
        path = self._job.scratch / "domains.jsonl"
        path.write_text(self._job.spec.built_in.text("kl_data", ".jsonl", rows), "utf-8")
        return Source(path.name, (path,))

    def _first(self, store: RowStore, label: str, count: int) -> list[Example]:
        examples = list(itertools.islice(self._examples(store), count))
        if not examples:
            raise InputError(f"{label} has no row with an answer. {'; '.join(store.counts.lines())}.")
        store.counts.check(label, self._job.settings.max_unusable)
        return examples

    def _encode(self, row: Row, counts: RowCounts) -> list[Example]:
        return truncate(self._encoder.answered(row, self._max_length, counts), self._max_length, row, counts)

    def _examples(self, store: RowStore) -> Iterator[Example]:
        rows = self._encoder.in_batches(store.shuffled(""), store.size())
        return itertools.chain.from_iterable(encode_rows(rows, store.counts, self._encode))

    def _read(self, source: Source, key: str, label: str) -> TrainingFile:
        job = self._job
        store = index_rows(source, job.settings.columns, job.spec)
        if job.settings.eval_data:
            store.exclude(self._guard_rows)
        examples = ExampleFile.write(job.scratch / ("data" if key == DATA else "watched"), self._examples(store))
        if not examples:
            raise InputError(f"{source.name} has no row to learn from. {'; '.join(store.counts.lines())}.")
        store.counts.check(label, job.settings.max_unusable)
        job.row_counts[label] = store.counts  # only now, so that a refused file is not listed
        return TrainingFile(key, source.name, examples)

    def files(self, has_learnt: Callable[[str], bool]) -> Iterator[TrainingFile]:
        """Yield --data, and then each watched file for whose SHA-256 `has_learnt` is false."""
        settings = self._job.settings
        if self.train:
            yield self.train
        if settings.watch:
            yield from self._watch(Path(settings.watch).expanduser(), settings.idle_minutes, has_learnt)

    def _watch(self, folder: Path, idle: float | None, has_learnt: Callable[[str], bool]) -> Iterator[TrainingFile]:
        """Yield each file that is unchanged between two polls, oldest first, until none has come for `idle` minutes."""
        logger.info(f"Watching {folder}")
        handled: set[tuple[int, int, Path]] = set()
        earlier = _listing(folder)
        idle_since = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            now = _listing(folder)
            for entry in sorted((now & earlier) - handled):
                handled.add(entry)
                *_, path = entry
                self.unreadable.pop(path, None)
                try:
                    key = sha256(path)
                    if has_learnt(key):
                        continue
                    file = self._read(Source(str(path), (path,)).prompted(self._job.settings), key, label=str(path))
                except (InputError, FileNotFoundError, PermissionError) as error:
                    self.unreadable[path] = str(error)
                    logger.warning(f"{error} It is left alone until it changes.")
                    continue
                if entry in _listing(folder):  # else it was written to while it was read
                    yield file
                    idle_since = time.monotonic()
            earlier = now
            handled &= now
            self.unreadable = {path: problem for path, problem in self.unreadable.items() if path.exists()}
            if idle is not None and _listing(folder) <= handled and time.monotonic() - idle_since >= 60 * idle:
                return self._check_watched(folder, len(handled))

    def _check_watched(self, folder: Path, files: int) -> None:
        """Refuse a folder whose files were mostly unreadable, or all of unknown kinds."""
        if 2 * len(self.unreadable) > files:
            raise InputError(
                f"{len(self.unreadable)} of the {files} files in --watch {folder} could not be read. "
                f"{next(iter(self.unreadable.values()))}\nMend or remove them, and the same command goes on."
            )
        others = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        watched_and_read = self._job.row_counts.keys() - {DATA, "--eval-data", "--kl-data", "--recall-data"}
        if others and not (files or watched_and_read or self.train):
            raise InputError(
                f"--watch {folder} holds {others[0]}, and nothing to learn from. "
                f"Put files there that end in one of {', '.join(SUFFIXES)}, and the same command goes on."
            )


def _listing(folder: Path) -> set[tuple[int, int, Path]]:
    """The modification time, size and path of each data file."""
    entries = set()
    for path in folder.iterdir():
        if suffix_of(path) in SUFFIXES and not path.name.startswith((".", "~")) and path.is_file():
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.add((status.st_mtime_ns, status.st_size, path))
    return entries
