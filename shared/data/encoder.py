"""Rows to token ids, with the answer tokens marked, for any chat template."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from shared.data.examples import Example, join_turns
from shared.data.rows import Message, Row, RowCounts, UnusableRowError
from shared.data.special_tokens import GUARD, SpecialTokens
from shared.data.template import Switches, Template, TemplateOptions
from shared.data.tokenizing import CHUNK, TextTokenizer
from shared.errors import InputError
from shared.logs import track

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 2**18

Turn = tuple[str, str, bool]  # a prompt, its answer, and whether no later prompt can be shorter


def truncate(examples: list[Example], max_length: int, row: Row, counts: RowCounts) -> list[Example]:
    """Cut a row's examples to `max_length`, and count the row if any is cut. It is unusable if no answer is left."""
    if examples and all(len(example.ids) < max_length for example in examples):
        return examples
    fitting = [example for example in examples if len(example.prompt) < max_length]
    if not fitting:
        raise UnusableRowError(f"its prompt fills --max-length {max_length}")
    if len(fitting) < len(examples) or any(len(example.ids) > max_length for example in examples):
        counts.cut(f"it is longer than --max-length {max_length}", row.where)
    return [Example(example.ids[:max_length], example.is_answer[:max_length]) for example in fitting]


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """Token ids as text for people. A model without a tokenizer gets the ids themselves."""
    return str(list(ids)) if tokenizer is None else str(tokenizer.decode(list(ids)))


def _characters(row: Row) -> int:
    """About how much text a row gives to tokenise. Each turn of a chat is rendered with all before it."""
    messages = row.messages or ()
    return len(row.text or "") + len(messages) * sum(len(message["content"]) + 16 for message in messages)


def _batches(rows: Iterable[Row]) -> Iterator[list[tuple[Row, int]]]:
    """Yield batches of rows, each row with its characters."""
    batch, total = [], 0
    for row in rows:
        batch.append((row, _characters(row)))
        total += batch[-1][1]
        if len(batch) >= _BATCH_ROWS or total >= _BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    yield batch


class Encoder:
    def __init__(
        self, tokenizer: Any, vocab_size: int, end_texts: bool = False, options: TemplateOptions | None = None
    ) -> None:
        """With `end_texts`, a whole text gets the end-of-text token."""
        self.tokenizer, self.vocab_size, self._end_texts = tokenizer, vocab_size, end_texts
        self.options = options or TemplateOptions()
        self.template = Template(tokenizer, self.options)
        self._text = TextTokenizer(tokenizer)
        self._rendered: dict[int, tuple[Row, list[Turn]]] = {}  # the present batch's chats, by their `id`

    def in_batches(self, rows: Iterable[Row], total: int) -> Iterator[Row]:
        """Yield the `total` rows, with progress, and tokenise each batch of them ahead of `encode`."""
        prepared = itertools.chain.from_iterable(map(self._prepare, _batches(rows)))
        yield from itertools.islice(prepared, 1)  # until then, `rows` may show a bar of its own
        yield from track(prepared, "Tokenising", total - 1)

    def encode(self, row: Row, text_window: int, max_length: int | None = None) -> list[Example]:
        """Turn a row into examples. One without an answer is a bare prompt; a long text gives one for each window.

        A caller that cuts them to `max_length` gives it here too, which spares encoding what lies beyond it.
        """
        if row.prompt_ids is not None:
            example = Example.of(row.prompt_ids, row.answer_ids or [])
            if max(example.ids) >= self.vocab_size:
                raise InputError(
                    f"{row.where} has the token id {max(example.ids)}, and the model has {self.vocab_size} tokens. "
                    "Tokenise the data with this model's tokenizer."
                )
            self._check_reply(row)
            return [example]
        self._need_tokenizer(row.where)
        if row.messages is not None:
            return join_turns(self._turn_ids(row, max_length))
        ids = self._whole_text(row.text or "", self._end_texts and not row.passage)
        if len(ids) < 2:
            raise UnusableRowError("its text is a single token")
        windows = (ids[start : start + text_window] for start in range(0, len(ids) - 1, text_window - 1))
        return [Example.of(window[:1], window[1:]) for window in windows]

    def answered(self, row: Row, max_length: int, counts: RowCounts) -> list[Example]:
        """Encode a row that must have its answers, and count it if `truncate` will leave none of them whole."""
        examples = self.encode(row, max_length, max_length)
        if not all(example.has_answer for example in examples):
            raise UnusableRowError("it has no answer")
        too_long = any(len(example.ids) > max_length for example in examples)
        if too_long and any(len(example.prompt) < max_length for example in examples):
            cut = (len(each.ids) > max_length and each.answer_ends[0] >= max_length for each in examples)
            counts.without_stop += all(cut)
        return examples

    def prompt(
        self, messages: list[Message], tools: list[Any] | None, where: str, switches: Switches | None = None
    ) -> list[int]:
        """The ids that inference sends for the next answer. `switches` are the row's own."""
        self._need_tokenizer(where)
        return self._tokenize(self._prompt_text(messages, tools, where, switches))

    def text(self, text: str) -> list[int]:
        """The ids of a plain text, without those that the tokenizer puts around one."""
        if not self._specials.as_text.search(text) or self._specials.is_formatted_text(text):
            return self._embeddable(self._text.encode(text))
        return self._tokenize(self._specials.guard(text))

    def decode(self, ids: Sequence[int]) -> str:
        return decode(self.tokenizer, ids)

    def reply(self, ids: list[int]) -> Message:
        """An answer that the model wrote, without its stop token, as a turn of the history."""
        message = self.template.reply(decode(self.tokenizer, ids))
        # Where control tokens part the reasoning from the answer, a client sends only the answer back.
        return message | {"content": self._specials.control.split(message["content"])[-1]}

    def _check_reply(self, row: Row) -> None:
        """Refuse a row of regenerated.jsonl whose ids do not decode to its `reply`: another tokenizer wrote it."""
        if not (row.reply and row.answer_ids) or self.tokenizer is None:
            return
        with_and_without_stop = row.answer_ids, row.answer_ids[:-1]
        texts = [decode(tokenizer, ids) for tokenizer in (self.tokenizer, None) for ids in with_and_without_stop]
        if "".join(row.reply.split()) not in ("".join(text.split()) for text in texts):
            raise InputError(
                f"{row.where} was written with another tokenizer: its reply is {row.reply!r:.60}, and here its ids "
                f"spell {texts[0]!r:.60}. Use the model that wrote the file, or regenerate it with this one."
            )

    def _need_tokenizer(self, where: str) -> None:
        if self.tokenizer is None:
            raise InputError(
                f"{where} is text, and --model has no tokenizer. Add one to its folder, or give --data as "
                '{"prompt": [ids], "answer": [ids]} rows.'
            )

    @cached_property
    def _specials(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer, self.template, self.options.specials_as_text)

    @cached_property
    def _has_spare_tokens(self) -> bool:
        return bool(max([self.tokenizer.vocab_size - 1, *self.tokenizer.added_tokens_decoder]) >= self.vocab_size)

    @cached_property
    def _around_text(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        bare, whole = self._text.encode("a"), self.tokenizer.encode("a")
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def _whole_text(self, text: str, ends: bool) -> list[int]:
        """The ids of a text with those around it, except for any that it has already."""
        (before, after), ids, eos = self._around_text, self.text(text), self.tokenizer.eos_token_id
        if ids[: len(before)] == before:
            before = []
        stops = tuple(filter(None, (self.tokenizer.eos_token, self.template.terminator)))
        if text.rstrip().endswith(stops) and self._specials.is_formatted_text(text):
            after = []
        elif ends and eos not in (None, *(after or ids)[-1:]):
            after = [*after, eos]
        return [*before, *ids, *after]

    def _prepare(self, batch: list[tuple[Row, int]]) -> list[Row]:
        self._rendered, texts = {}, []
        for row, characters in batch:
            if self.tokenizer is not None and characters <= CHUNK:
                with suppress(UnusableRowError):  # `encode` raises it again
                    texts += self._texts_of(row)
        self._text.prepare(texts)
        return [row for row, _ in batch]

    def _texts_of(self, row: Row) -> list[str]:
        """The texts that encoding the row will tokenise."""
        if row.messages is None:
            return [row.text] if row.text else []
        turns = list(self._turns(row))
        self._rendered[id(row)] = row, turns  # no other row can have this id while this one is kept
        return [text for prompt, answer, _ in turns for text in (prompt, prompt + answer)]

    def _prompt_text(
        self, messages: list[Message], tools: list[Any] | None, where: str, switches: Switches | None
    ) -> str:
        self.template.check_switches(switches or {}, where)
        guard = self._specials.guard
        formatted = self._specials.formatted_prompt(messages) if len(messages) == 1 and not tools else None
        return formatted or self.template.prompt(self._specials.guard_messages(messages), guard(tools), guard(switches))

    def _turns(self, row: Row) -> Iterator[Turn]:
        """Yield each turn to train. It is rendered with all before it, so the cost is quadratic."""
        messages, specials = row.messages or [], self._specials
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        answers = [
            index
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and index > users[0] and message.get("weight", 1)
        ]
        if not answers:
            yield self._prompt_text(messages[: users[0] + 1], row.tools, row.where, row.template_kwargs), "", True
            return
        self.template.check_switches(row.template_kwargs or {}, row.where)
        formatted = specials.formatted_prompt(messages)
        if formatted and not row.tools and messages[1].keys() <= {"role", "content"}:
            answer = self.template.marks.continue_prompt(formatted, messages[1]["content"], "")
            end = self.template.terminator or ""
            yield formatted, self.template.ended(answer.rstrip().removesuffix(end) + end), True
            return
        messages = specials.guard_messages(messages)
        tools, switches = specials.guard(row.tools), specials.guard(row.template_kwargs)
        for index in answers:
            # A prompt can shrink at the next user turn, where a template drops the reasoning so far.
            settled = index > users[-1] or messages[index - 1]["role"] == "user"
            yield *self.template.last_turn(messages[: index + 1], tools, switches), settled

    def _turn_ids(self, row: Row, max_length: int | None) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the ids of each prompt and answer. The prompt's are those that inference sends, never merged."""
        for prompt, answer, settled in self._rendered[id(row)][1] if id(row) in self._rendered else self._turns(row):
            prompt_ids = self._tokenize(prompt, max_length)
            too_long = max_length and len(prompt_ids) >= max_length
            joint = self._tokenize(prompt + answer, max_length) if answer and not too_long else []
            follows = joint[: len(prompt_ids)] == prompt_ids
            yield prompt_ids, joint[len(prompt_ids) :] if follows else self._tokenize(answer, max_length)
            if too_long and settled:
                return

    def _tokenize(self, text: str, limit: int | None = None) -> list[int]:
        if GUARD not in text:
            return self._embeddable(self._text.encode(text, limit))
        ids: list[int] = []
        for index, piece in enumerate(self._specials.every.split(text)):
            ids += self._text.encode(piece.replace(GUARD, ""), limit, split_special_tokens=index % 2 == 0)
            if limit and len(ids) > limit:
                break
        return self._embeddable(ids)

    def _embeddable(self, ids: list[int]) -> list[int]:
        """A tokenizer may have special tokens beyond the embedding, as long as no row uses one."""
        if self._has_spare_tokens and max(ids, default=0) >= self.vocab_size:
            raise InputError(
                f"A row needs {self.tokenizer.decode([max(ids)])}, the token id {max(ids)}, and the model has "
                f"{self.vocab_size} tokens. Use the tokenizer and the template that the model was trained with."
            )
        return ids
