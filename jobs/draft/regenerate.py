"""The regenerate stage: the target answers every row that has no answers yet, in this process or on a server."""

import itertools
import queue
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from jobs.draft.answers import Answers, Turn
from jobs.draft.data import Prompt, PromptEncoder, Prompts, answer_indices
from jobs.draft.remote import RemoteTarget, choose_model
from jobs.draft.replies import Question, Reply, WrongReplyError
from jobs.draft.server_check import PROBE_ROWS, PROBE_TOKENS, check_server
from jobs.draft.settings import ANSWERS, DraftSettings
from jobs.draft.target import StateCache, load_target, start_sglang
from shared.data.encoder import decode
from shared.data.rows import Row, RowCounts, UnusableRowError
from shared.data.split import HELD_OUT, TRAIN, VALIDATION
from shared.engines.client import RequestError, connect
from shared.engines.server import Server
from shared.errors import InputError, OutsideError
from shared.job import Job
from shared.logs import logger, track
from shared.model.devices import free_memory, keeping_freed_memory
from shared.model.generation import Decoder, laid_out_for_decoding
from shared.run.outputs import publish
from shared.run.run import Run

_BATCHES_SORTED_TOGETHER = 16
_FAILURES_IN_A_ROW = 32


def regenerate(job: Job[DraftSettings], run: Run, config: Any, prompts: Prompts, training_began: bool) -> RowCounts:
    """Write regenerated.jsonl, which is published once every row has been tried. Returns the rows that failed."""
    settings, published = job.settings, run.folder / ANSWERS
    answers = Answers(published if published.exists() else run.checkpoint / ANSWERS, prompts.sizes.total())
    failed = RowCounts(prompts.to_answer)
    missing = prompts.to_answer - answers.counts["rows_regenerated"]
    # Rows that failed get another try, but not once training has counted on the others.
    if missing and not training_began:
        encoder = PromptEncoder.of_job(job)
        rows = (Conversation(prompt, encoder, settings.max_new_tokens) for prompt in prompts.of(VALIDATION, TRAIN))
        with ExitStack() as stack:
            if settings.server:
                remote = _checked_server(job, run, prompts, encoder)
                work = _answer_on_server(rows, answers, remote, None, settings, _Failures(failed, settings))
            elif settings.engine == "sglang":
                server = start_sglang(stack, job, run)
                client = connect(settings, server.url, server.key_file)
                remote = RemoteTarget(client, client.models()[0], encoder, settings)
                work = _answer_on_server(rows, answers, remote, server, settings, _Failures(failed, settings))
            else:
                cache = StateCache(run, config)
                tokens = sum(len(prompt.ids) + settings.max_new_tokens for prompt in prompts.of(VALIDATION, TRAIN))
                caches = settings.states_from != "sglang" and cache.is_wanted(settings, prompts.sizes[TRAIN], tokens)
                target = load_target(job.source, settings, cache.taps if caches else (), job.compute)
                work = _answer_in_process(rows, answers, target, encoder, settings, cache if caches else None)
            stack.callback(work.close)
            # A batch's rows all end at once, so counting single rows would make the time left jump about.
            size = settings.concurrency
            for _ in track(range(0, missing, size), f"Regenerating, {size} rows at a time"):
                list(itertools.islice(work, size))
    if answers.path != published:
        publish(run.folder, ANSWERS, answers.path)
    failed.warn("regeneration")
    return failed


class Conversation:
    """One row while it is regenerated. Each answer joins the history that the next one is asked with."""

    def __init__(self, prompt: Prompt, encoder: PromptEncoder, max_new_tokens: int) -> None:
        self.prompt, self._encoder, self._max_new_tokens = prompt, encoder, max_new_tokens
        self.turns: list[Turn] = []
        self.next_prompt = prompt.ids  # empty when all is answered
        self._messages = prompt.messages or []
        self._indices = answer_indices(self._messages)
        self.history = self._messages[: self._indices[0]] if self._indices else []

    @property
    def room(self) -> int:
        """The most tokens that the next answer may have."""
        return min(self._max_new_tokens, self._encoder.context - len(self.next_prompt))

    @property
    def question(self) -> Question:
        chat = Row(self.prompt.where, self.history, self.prompt.tools, template_kwargs=self.prompt.template_kwargs)
        return Question(self.next_prompt, self.room, chat)

    def add(self, turn: Turn) -> None:
        """Record an answer, and make the prompt for the next one if there is one."""
        tokenizer, index = self._encoder.tokenizer, len(self.turns)
        content = turn.answer[:-1] if turn.answer[-1] in self._encoder.stop_ids else turn.answer
        turns_left = max(0, len(self._indices) - index - 1)
        self.turns.append(replace(turn, reply=decode(tokenizer, content), left_out=turns_left))
        self.next_prompt = []
        if turn.finish_reason == "length" or not turns_left:
            return
        between = self._messages[self._indices[index] : self._indices[index + 1]]
        # The tool results that follow belong to the row's own calls, so those stay in the history.
        if not any(message["role"] == "tool" for message in between):
            following = between[1:] if between[0]["role"] == "assistant" else between
            between = [self._encoder.reply(content), *following]
        self.history = self.history + between
        with suppress(UnusableRowError):  # the turns so far are still good
            ids = self._encoder.prompt(self.history, self.prompt.tools, self.prompt.where, self.prompt.template_kwargs)
            self.next_prompt = ids if self._encoder.leaves_room(ids) else []


def _batches(rows: Iterator[Conversation], size: int) -> Iterator[list[Conversation]]:
    """Batch rows of like length. Answered rows count too, so that a resumed run samples the same answers."""
    while window := list(itertools.islice(rows, size * _BATCHES_SORTED_TOGETHER)):
        window.sort(key=lambda row: len(row.prompt.ids))
        yield from (window[start : start + size] for start in range(0, len(window), size))


def _answer_in_process(
    rows: Iterator[Conversation],
    answers: Answers,
    target: Decoder,
    encoder: PromptEncoder,
    settings: DraftSettings,
    cache: StateCache | None,
) -> Generator[None]:
    """Yield once for each row answered. `cache` gets the hidden states, which spares training a pass of its own."""
    with laid_out_for_decoding(target.model), keeping_freed_memory(target.device):
        for batch in _batches(rows, settings.concurrency):
            if all(row.prompt.id in answers for row in batch):
                continue
            while waiting := [row for row in batch if row.next_prompt]:
                prompts = [row.next_prompt for row in waiting]
                rooms = [row.room for row in waiting]
                seed = (settings.seed * 1_000_003 + batch[0].prompt.id) * 1009 + len(waiting[0].turns)
                generated = target.generate(prompts, rooms, encoder.stop_ids, settings.temperature, seed)
                for row, prompt, answer, states in zip(waiting, prompts, *generated, strict=True):
                    row.add(Turn(prompt, answer, "stop" if answer[-1] in encoder.stop_ids else "length"))
                    if cache and not row.next_prompt:
                        context = (prompt + answer)[: encoder.max_length][:-1]
                        cache.put(context, states[: len(context)])
            for row in batch:
                if row.prompt.id not in answers:
                    answers.add(row.prompt.id, row.turns)
                    yield


def _checked_server(job: Job[DraftSettings], run: Run, prompts: Prompts, encoder: PromptEncoder) -> RemoteTarget:
    """Connect to --server, and refuse it unless it answers as the target does."""
    settings = job.settings
    client = connect(settings, str(settings.server))
    served, is_named = choose_model(client.models(settings.retries), settings, client.url)
    target = RemoteTarget(client, served, encoder, settings)
    first = itertools.islice(prompts.of(HELD_OUT, VALIDATION, TRAIN), PROBE_ROWS)
    room = min(PROBE_TOKENS, settings.max_new_tokens)
    turns = target.probe([Conversation(prompt, encoder, room).question for prompt in first])
    check_server(job, run, turns, str(served.get("id")), is_named)
    free_memory()
    return target


def _answer_on_server(
    rows: Iterable[Conversation],
    answers: Answers,
    target: RemoteTarget,
    server: Server | None,
    settings: DraftSettings,
    failures: "_Failures",
) -> Generator[None]:
    """Yield once for each row answered or given up. Threads only wait for replies; all else happens here.

    `server` is the engine that the job has started, if it has.
    """
    replies: queue.SimpleQueue[tuple[Conversation, Reply | Exception]] = queue.SimpleQueue()
    unanswered = (row for row in rows if row.prompt.id not in answers)
    in_flight = 0

    def fetch(row: Conversation) -> None:
        try:
            replies.put((row, target.request(row.question)))
        except Exception as error:  # raised again below
            replies.put((row, error))

    with ThreadPool(settings.concurrency) as pool:  # unlike an executor's, its threads do not hold up an exit
        while True:
            for row in itertools.islice(unanswered, settings.concurrency - in_flight):
                pool.apply_async(fetch, [row])
                in_flight += 1
            if not in_flight:
                return
            if server:
                server.check_alive()
            try:
                row, reply = replies.get(timeout=0.5)
            except queue.Empty:
                continue
            try:
                if isinstance(reply, Exception):
                    raise reply
                row.add(target.turn(row.question, reply))
            except UnusableRowError as error:
                if row.turns:  # the turns so far are still good
                    answers.add(row.prompt.id, row.turns)
                else:
                    failures.add_refused(row.prompt.where, error)
            except (RequestError, WrongReplyError) as error:
                failures.add(row.prompt.where, error, target)
            else:
                failures.in_a_row = 0
                if row.next_prompt:
                    pool.apply_async(fetch, [row])
                    continue
                answers.add(row.prompt.id, row.turns)
            in_flight -= 1
            yield


@dataclass
class _Failures:
    """Counts the rows that get no answer, and ends the job when they are too many."""

    counts: RowCounts
    settings: DraftSettings
    refused: int = 0  # for what they hold, which says nothing against the server
    failed: int = 0
    in_a_row: int = 0

    def add_refused(self, where: str, error: UnusableRowError) -> None:
        self.counts.drop(str(error), where)
        self.refused += 1
        if self.refused > self.settings.max_unusable * self.counts.rows:
            raise InputError(
                f"The server does not take {self.refused} of {self.counts.rows} rows; --max-unusable is "
                f"{self.settings.max_unusable}. {where}: {error}. Mend that on the server, or raise the limit."
            )

    def add(self, where: str, error: RequestError | WrongReplyError, target: RemoteTarget) -> None:
        if isinstance(error, WrongReplyError):
            self.counts.drop(error.reason, where)
        else:
            self.counts.drop(f"the server answered {error.status or 'nothing usable'}", where)
            self.in_a_row += error.may_pass
        self.failed += 1
        if self.failed == 1:
            logger.warning(f"{where}: {error}")
        # On a rerun, the rows that always fail come one after another.
        if self.in_a_row >= _FAILURES_IN_A_ROW and target.is_answering():
            self.in_a_row = 0
        if self.failed > self.settings.max_failed * self.counts.rows or self.in_a_row >= _FAILURES_IN_A_ROW:
            raise OutsideError(
                f"{self.failed} of {self.counts.rows} rows have failed, the last {self.in_a_row} in a row; "
                f"--max-failed is {self.settings.max_failed}. {where}: {error}. "
                "The same command tries them again and keeps the others."
            )
