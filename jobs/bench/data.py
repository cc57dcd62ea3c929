"""The run's rows joined into one long text, and rows cut from it, plain or with pass keys hidden in them."""

import hashlib
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from jobs.bench.plan import Plan
from jobs.bench.settings import BenchSettings
from shared.config.settings import Sources
from shared.data.encoder import Encoder
from shared.data.examples import Example
from shared.data.reading import read_rows
from shared.data.rows import REPEATED, Row, RowCounts, UnusableRowError
from shared.data.sources import find_input
from shared.data.split import encode_rows
from shared.data.template import TemplateOptions
from shared.errors import InputError
from shared.job import Job
from shared.model.loading import ModelSource

_MAX_TRAINING_TOKENS = 2**22
NAMES = ("Anna", "Boris", "Clara", "David", "Elena", "Felix", "Grace", "Henry", "Irene", "James", "Karen", "Louis")
KEY_DIGITS, ATTRIBUTION_ROWS = 5, 8


@dataclass(frozen=True)
class Data:
    source: ModelSource
    held_out: list[int]  # token ids for quality alone
    train: list[int]  # those for scoring, healing, the gate and timing
    length: int  # of a row for the probe and for quality
    train_length: int  # of a row for gates and healing
    dense: Plan  # the model as it is, with the run's sinks and window

    @property
    def attribution_length(self) -> int:
        """A few windows, since the cost of a longer row grows with its square."""
        return min(self.train_length, max(1024, 4 * self.dense.window, 2 * self.dense.sinks + 2 * self.dense.window))

    def rows(self, ids: list[int], count: int, length: int) -> list[list[int]]:
        """Cut `ids` into rows, which overlap only where the text is too short for them all."""
        stride = min(length, (len(ids) - length) // max(1, count - 1))
        tokenizer = self.source.tokenizer
        bos = [tokenizer.bos_token_id] if tokenizer and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        return [(bos + ids[row * stride : row * stride + length])[:length] for row in range(count)]

    def batch(self, count: int, length: int) -> torch.Tensor:
        """Distinct rows of the training text, [count, length]."""
        return torch.tensor(self.rows(self.train, count, length))

    def with_pass_keys(self, row: list[int], seed: str) -> Example:
        """Hide named five-digit keys in the row, outside sinks and window, and repeat them at its end as answers."""
        rng, sinks, window = random.Random(seed), self.dense.sinks, self.dense.window
        count = min(8, max(1, (len(row) - sinks - window) // 200))
        facts = [self._fact(name, rng) for name in rng.sample(NAMES, count)]
        added = 2 * sum(len(fact.ids) for fact in facts)
        window_start = len(row) - added - window
        if window_start <= sinks:
            raise InputError(
                f"A row of {len(row)} tokens has no room for a pass key outside the window. Use a --length and "
                f"--train-length of {sinks + window + added + 16} or more, or a smaller --window."
            )
        ids = row[: len(row) - added]
        positions = sorted((rng.randrange(sinks, window_start) for _ in facts), reverse=True)
        for position, fact in zip(positions, facts, strict=True):
            ids[position:position] = fact.ids
        asked = rng.sample(facts, count)
        is_answer = [False] * len(ids) + [flag for fact in asked for flag in fact.is_answer]
        return Example(ids + [token for fact in asked for token in fact.ids], is_answer)

    def _fact(self, name: str, rng: random.Random) -> Example:
        """A sentence that gives one key, whose digits are its answer tokens."""
        tokenizer = self.source.tokenizer
        if tokenizer is None:
            ids = [rng.randrange(self.source.config.vocab_size) for _ in range(3 + KEY_DIGITS)]
            return Example.of(ids[:3], ids[3:])
        key = rng.randrange(10 ** (KEY_DIGITS - 1), 10**KEY_DIGITS)
        ids = tokenizer.encode(f"\nThe pass key of {name} is {key}.\n", add_special_tokens=False)
        return Example(ids, [any(map(str.isdigit, tokenizer.decode([token]))) for token in ids])


def read_data(job: Job[BenchSettings], length: int, longest: int, dense: Plan) -> Data:
    """Join rows in file order, since long-range attention needs coherent text. Only what is needed is tokenised."""
    settings, tokenizer = job.settings, job.source.tokenizer
    encoder = Encoder(tokenizer, job.source.config.vocab_size, options=TemplateOptions.of_run(job.spec, tokenizer))
    seen = set()

    def encode(row: Row, _: RowCounts) -> list[int]:
        if row.text is not None and tokenizer is not None:
            ids = encoder.text(row.text + "\n\n")
        else:
            ids = encoder.encode(row, length)[-1].ids
        digest = hashlib.sha256(str(ids).encode()).digest()
        if digest in seen:
            raise UnusableRowError(REPEATED)
        seen.add(digest)
        return ids

    def take(label: str, tokens: int) -> list[int]:
        encoded = encode_rows(rows[label], job.row_counts[label], encode)
        ids: list[int] = []
        while len(ids) < tokens and (row_ids := next(encoded, None)) is not None:
            ids += row_ids
        return ids

    rows = {"--data": _open_rows(job, "--data", settings.data)}
    if settings.eval_data:
        rows["--eval-data"] = _open_rows(job, "--eval-data", settings.eval_data)
    to_hold_out = max([settings.quality_rows * length, *(settings.task_lengths or ())])
    held_out = take("--eval-data" if settings.eval_data else "--data", to_hold_out)

    # With `needed` tokens all rows are distinct, and with `wanted` tokens they do not overlap.
    row_length = max(length, settings.train_length or 0)
    steps = (settings.heal_steps or 0) + (settings.gate_steps if settings.scoring == "gates" else 0)
    needed = max(longest, 2 * row_length) + max(settings.batch_sizes)
    wanted = max(
        needed, longest * max(settings.batch_sizes), min((steps + ATTRIBUTION_ROWS) * row_length, _MAX_TRAINING_TOKENS)
    )
    train = [] if settings.eval_data else held_out[to_hold_out:]  # one row may be a whole book
    train += take("--data", wanted - len(train))
    if len(held_out) < to_hold_out or len(train) < needed:
        raise InputError(
            f"The data gives {len(held_out):,} held-out and {len(train):,} other tokens, and this run needs "
            f"{to_hold_out:,} and {needed:,}. Give more text, or lower --quality-rows, --length or the other lengths."
        )
    for _ in itertools.chain(*rows.values()):  # reading the remaining rows counts them
        pass
    for label, counts in job.row_counts.items():
        counts.check(label, settings.max_unusable)
    data = Data(job.source, held_out[:to_hold_out], train, length, settings.train_length or length, dense)
    data.with_pass_keys(held_out[: min(length, data.train_length)], "")  # refuses rows with no room for a key
    return data


def _open_rows(job: Job[BenchSettings], label: str, name: Sources) -> Iterator[Row]:
    """The rows of `name`, or else paragraphs of the manual that comes with Python, which needs no download."""
    counts = job.row_counts[label] = RowCounts()
    if name:
        setting = label.removeprefix("--").replace("-", "_")
        return read_rows(find_input(job.spec, setting), job.settings.columns, counts)
    from pydoc_data.topics import topics

    manual = dict.fromkeys(text for topic in topics.values() for text in topic.split("\n\n") if text.strip())
    paragraphs = json.loads(job.spec.built_in.text("data", ".json", json.dumps(list(manual))))
    counts.rows = len(paragraphs)
    return (Row("Python's manual", text=paragraph, passage=True) for paragraph in paragraphs)
