"""The run's examples: chosen from the data, tokenised, and answered by the teacher where they are only prompts."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from jobs.qat.generation import decoding
from jobs.qat.network import Network
from jobs.qat.settings import QatSettings
from shared.data.encoder import Encoder, truncate
from shared.data.examples import Example
from shared.data.rows import Row, RowCounts, UnusableRowError
from shared.data.sources import SAMPLES, Source, find_source_or_sample
from shared.data.split import HELD_OUT, VALIDATION, Encode
from shared.data.store import RowStore
from shared.data.template import TemplateOptions
from shared.errors import InputError
from shared.evaluation.held_out import HeldOutRows
from shared.job import Job
from shared.logs import logger, track
from shared.run.checkpoints import load_checkpoint, save_checkpoint
from shared.training import distributed

_TEXT_WINDOW_BATCHES = 2  # plain text is cut so that a batch holds at least this many windows
_SHORT_ANSWER = 8  # enough prompts are drawn for answers of this length, and only those needed are answered
_BATCHES_IN_A_GROUP = 2  # of prompts, between two counts of the training tokens
_MIXED_GROUP = 24  # built-in prompts, of which few may be needed
_TOP_K = 50
_CALIBRATION = "calibration.jsonl"
DOMAINS = ("chat", "code", "maths", "tools", "languages", "prose")

Prompt = tuple[int, ...]
# Batches of prompts or answers. The key is a batch's offset among all prompts, which names its checkpoint and seed.
PromptBatches = dict[int, list[Prompt]]
AnswerBatches = dict[int, list[list[int]]]


class Splits(NamedTuple):
    train: list[Example]
    built_in: list[Example]  # of many domains, trained on beside --data
    validation: list[Example]  # decides which state is kept
    held_out: list[Example]  # gives the reported figures
    other: list[Example]  # from another domain, reported beside them

    def metrics(self) -> dict[str, int]:
        examples = self.train + self.built_in
        return {"training_examples": len(examples), "training_tokens": _tokens(examples)}


def _tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.ids) for example in examples)


def _first_examples(rows: Iterable[list[Example]], tokens: float, answer_tokens: int = 0) -> list[Example]:
    """The examples of the leading rows that hold this many tokens, with `answer_tokens` for each bare prompt."""
    taken: list[Example] = []
    for examples in rows if tokens > 0 else ():
        taken += examples
        tokens -= _tokens(examples) + answer_tokens * sum(not each.has_answer for each in examples)
        if tokens <= 0:
            break
    return taken


def encoder_of(job: Job[QatSettings]) -> Encoder:
    options = TemplateOptions.of_run(job.spec, job.source.tokenizer)
    return Encoder(job.source.tokenizer, job.source.config.vocab_size, options=options)


def _encoding(job: Job[QatSettings]) -> Encode[Example]:
    settings, source, encoder = job.settings, job.source, encoder_of(job)
    max_length = min(settings.max_length, source.config.max_position_embeddings)
    window = max(2, min(max_length, settings.batch_tokens // _TEXT_WINDOW_BATCHES))
    return lambda row, counts: truncate(encoder.encode(row, window, max_length), max_length, row, counts)


def _sample_rows(path: Path, encode: Encode[Example], seed: str = "") -> Iterator[list[Example]]:
    """A sample's rows. It is no fault of the user's if the model's template or context does not take some."""
    store = RowStore(Source(str(path), (path,)), {})
    for row in store.shuffled(seed):
        with suppress(UnusableRowError, InputError):
            yield encode(row, store.counts)


def read_domains(job: Job[QatSettings]) -> dict[str, list[Example]]:
    """Built-in held-out rows by domain, for the report."""
    if job.source.tokenizer is None:
        return {}
    encode, count = _encoding(job), job.settings.other_rows
    rows = {name: itertools.islice(_sample_rows(SAMPLES / f"domain-{name}.jsonl", encode), count) for name in DOMAINS}
    domains = {name: list(itertools.chain.from_iterable(each)) for name, each in rows.items()}
    return {name: examples for name, examples in domains.items() if examples}


def read_data(job: Job[QatSettings]) -> tuple[Splits, HeldOutRows]:
    """Split the data, and tokenise only the rows that the run uses."""
    settings, source, encode = job.settings, job.source, _encoding(job)

    # At most a fifth of --data is held out, and a tenth of the rest validates.
    split = job.read_data(_CALIBRATION)
    to_score = HeldOutRows.of(split)

    def encode_held_out(row: Row, counts: RowCounts) -> list[Example]:
        examples = encode(row, counts)
        to_score.rows.append(row)
        return examples

    count = settings.eval_rows if split.is_given else min(settings.eval_rows, max(1, split.data.questions() // 5))
    held_out = list(split.take(HELD_OUT, count, encode_held_out, one_row=True))
    count = min(settings.validation_rows, max(1, split.data.questions() // 10))
    validation = list(split.take(VALIDATION, count, encode, one_row=True))

    # The student's digest is in the seed, so that a refinement draws other rows than the run that made it.
    seed = "".join([str(settings.seed), *job.spec.digests("student").values()])
    share = settings.built_in_share if settings.data and source.tokenizer is not None else 0
    train = _first_examples(split.rest(encode, seed), (1 - share) * settings.training_tokens(), _SHORT_ANSWER)
    sizes = len(train), len(validation), len(held_out)
    if settings.data or settings.eval_data or not all(sizes):  # a short context may lose many of the built-in prompts
        split.check(*sizes)
    built_in = []
    if share:
        rows = _sample_rows(job.spec.built_in.file("calibration", SAMPLES / _CALIBRATION), encode, seed)
        built_in = _first_examples(rows, settings.training_tokens(), _SHORT_ANSWER)

    other = []
    if settings.other_rows and (settings.other_data or source.tokenizer is not None):
        store = job.read_rows("--other-data", find_source_or_sample(job.spec, "other_data", "prose.txt"), columns={})
        other = list(split.take("other", settings.other_rows, encode, store, one_row=True))
        store.counts.check("--other-data", settings.max_unusable)
    logger.info(
        f"Up to {len(train)} training, {len(validation)} validation and {len(held_out)} held-out examples "
        f"from {settings.data_name}"
    )
    return Splits(train, built_in, validation, held_out, other), to_score


def broadcast_splits(read: Callable[[], Splits]) -> Splits:
    """Call `read` on the main rank, and give every rank its examples."""
    return Splits(*([Example(*example) for example in part] for part in distributed.on_main_rank(read)))


def add_answers(
    splits: Splits, teacher: Network, stop_ids: list[int], settings: QatSettings, checkpoint: Path, scratch: Path
) -> Splits:
    """Let the teacher answer the bare prompts. Training rows are taken a group at a time, until there are enough."""
    max_length = min(settings.max_length, teacher.config.max_position_embeddings)
    own = _groups(splits.train, _BATCHES_IN_A_GROUP * settings.answer_batch)
    built_in = _groups(splits.built_in, _MIXED_GROUP)
    groups = [splits.validation + splits.held_out + splits.other, *own, *built_in]
    planned = _prompt_batches(groups, settings.answer_batch)
    pending = {offset: prompts for batches in planned for offset, prompts in batches.items()}
    answers: dict[Prompt, list[int]] = {}
    stack = ExitStack()
    decoder = cache(lambda: stack.enter_context(decoding(teacher, scratch)))  # built only if a batch is not saved

    def generate(offset: int) -> list[list[int]]:
        prompts = [list(ids) for ids in pending[offset]]
        limits = [min(settings.max_new_tokens, max_length - len(ids)) for ids in prompts]
        return decoder().generate(prompts, limits, stop_ids, settings.temperature, settings.seed + offset, _TOP_K)[0]

    def answer(batches: PromptBatches) -> None:
        for offset in track(list(batches), "The teacher answers"):
            if offset in pending:  # or another rank has answered it along with an earlier batch
                answered = _next_answers(pending, generate, settings.max_new_tokens, teacher.compute.device, checkpoint)
                for done, replies in answered.items():
                    for ids, reply in zip(pending.pop(done), replies, strict=True):
                        answers[ids] = reply[: max_length - len(ids)]

    def complete(examples: list[Example]) -> list[Example]:
        return [each if each.has_answer else Example.of(each.ids, answers[tuple(each.ids)]) for each in examples]

    def answered(numbers: range) -> Iterator[list[Example]]:
        for number in numbers:
            answer(planned[number])
            if decoder.cache_info().currsize:
                logger.info(f"The teacher has answered {len(answers)} prompts")
            yield complete(groups[number])

    wanted, share = settings.training_tokens(), settings.built_in_share if built_in else 0
    with stack:
        answer(planned[0])
        train = _first_examples(answered(range(1, 1 + len(own))), (1 - share) * wanted)
        # Finer grids need all their tokens, so the built-in rows also make up for a short --data.
        tokens = max(_tokens(train) * share / (1 - share), 0 if settings.is_ternary else wanted - _tokens(train))
        rows = ([each] for examples in answered(range(1 + len(own), len(groups))) for each in examples)
        mixed = _first_examples(rows, tokens)
    return Splits(train, mixed, complete(splits.validation), complete(splits.held_out), complete(splits.other))


def _groups(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def _prompt_batches(groups: list[list[Example]], size: int) -> list[PromptBatches]:
    """For each group, the bare prompts that no earlier group has, in batches of `size`."""
    seen: set[Prompt] = set()
    planned = []
    for group in groups:
        bare = {tuple(example.ids) for example in group if not example.has_answer} - seen
        prompts = sorted(bare, key=lambda ids: (len(ids), ids))  # alike in length, so that little is padding
        planned.append({len(seen) + start: prompts[start : start + size] for start in range(0, len(prompts), size)})
        seen |= bare
    return planned


def _next_answers(
    pending: PromptBatches, generate: Callable[[int], list[list[int]]], longest: int, device: torch.device, folder: Path
) -> AnswerBatches:
    """Load the first pending batch's answers. If they are not saved, each rank answers one batch, and all get all."""
    offsets, rank = list(itertools.islice(pending, distributed.world_size())), distributed.get_rank()
    saved = load_checkpoint(folder / f"answers-{offsets[0]}.safetensors")
    distributed.check_same_checkpoint(bool(saved))
    if saved:
        return {offsets[0]: saved[1]["answers"]}
    # [batch, prompt, token], with each id plus one, so that 0 is padding and a sum gathers the batches.
    gathered = torch.zeros(len(offsets), max(len(pending[offset]) for offset in offsets), longest, dtype=torch.int32)
    for row, answer in enumerate(generate(offsets[rank]) if rank < len(offsets) else []):
        gathered[rank, row, : len(answer)] = torch.tensor(answer) + 1
    gathered = gathered.to(device)
    distributed.all_reduce_sum(gathered)
    answered = {}
    for offset, rows in zip(offsets, gathered.tolist(), strict=True):
        answered[offset] = [[token - 1 for token in row if token] for row in rows[: len(pending[offset])]]
        if rank == 0:
            save_checkpoint(folder / f"answers-{offset}.safetensors", {}, answers=answered[offset])
    return answered
