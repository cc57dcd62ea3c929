"""Rows to token ids, with the answer tokens marked, for any chat template."""

import os
import re
from functools import cached_property
from typing import Any

import jinja2

from shared.data.example import Example
from shared.data.row import Message, Row, Tally, UnusableRowError
from shared.errors import InputError

ALPACA_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}"
    "{% else %}Below is an instruction that describes a task"
    "{{ ', paired with an input that provides further context' if messages[0].input }}. "
    "Write a response that appropriately completes the request.{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'user' %}{{ '\n\n### Instruction:\n' + (message.instruction or message.content) }}"
    "{{ '\n\n### Input:\n' + message.input if message.input }}"
    "{% elif message.role == 'assistant' %}{{ '\n\n### Response:\n' + message.content + (eos_token or '') }}"
    "{% endif %}{% endfor %}"
    "{{ '\n\n### Response:\n' if add_generation_prompt }}"
)
# A Unicode noncharacter. Put inside a special token that a row spells out, it keeps the template's own apart.
_GUARD = "\ufdd0"
_MARK = "stropmark"


class LostContentError(UnusableRowError):
    """The template has no place for a part of the row."""


def fitted(examples: list[Example], max_length: int, row: Row, tally: Tally) -> list[Example]:
    """A row's examples cut to `max_length`. The row is counted if it is cut, and unusable if no answer is left."""
    fitting = [example for example in examples if len(example.prompt) < max_length]
    if not fitting:
        raise UnusableRowError(f"its prompt fills --max-length {max_length}")
    if len(fitting) < len(examples) or any(len(example.ids) > max_length for example in examples):
        tally.cut(f"it is longer than --max-length {max_length}", row.where)
    return [Example(example.ids[:max_length], example.is_answer[:max_length]) for example in fitting]


class Encoder:
    """Uses the model's chat template, or the Alpaca prompt where it has none."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_texts: bool = False) -> None:
        """With `end_texts`, a whole text gets the end-of-text token."""
        self._tokenizer, self._vocab_size, self._end_texts = tokenizer, vocab_size, end_texts
        self._whole_kinds: set[frozenset[str]] = set()
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        specials = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("(" + ("|".join(map(re.escape, specials)) or "(?!)") + ")")

    def encode(self, row: Row, text_window: int) -> list[Example]:
        """A row's examples. One with no answer yet is a prompt; a long text gives one for each window."""
        if row.prompt_ids is not None:
            example = Example.of(row.prompt_ids, row.answer_ids or [])
            if max(example.ids) >= self._vocab_size:
                raise InputError(
                    f"{row.where} has the token id {max(example.ids)}, and the model has {self._vocab_size} tokens. "
                    "Tokenise the data with this model's tokenizer."
                )
            return [example]
        if self._tokenizer is None:
            raise InputError(
                f"{row.where} is text, and --model has no tokenizer. Add one to its folder, or give --data as "
                '{"prompt": [ids], "answer": [ids]} rows.'
            )
        if row.messages is not None:
            return self._conversation(row.messages, row.tools)
        ids = self._tokenizer.encode(row.text, split_special_tokens=True)
        if self._end_texts and not row.passage and self._tokenizer.eos_token_id not in (None, *ids[-1:]):
            ids.append(self._tokenizer.eos_token_id)
        if len(ids) < 2:
            raise UnusableRowError("its text is a single token")
        windows = (ids[start : start + text_window] for start in range(0, len(ids) - 1, text_window - 1))
        return [Example.of(window[:1], window[1:]) for window in windows]

    def _conversation(self, messages: list[Message], tools: list[Any] | None) -> list[Example]:
        messages, tools = self._guard(messages), self._guard(tools)
        roles = [message["role"] for message in messages]
        first_user = roles.index("user")
        answers = [index for index, role in enumerate(roles) if role == "assistant" and index > first_user]
        if not answers:
            return [Example.of(self._tokenize(self._render(messages[: first_user + 1], tools, True)), [])]
        self._check_nothing_is_lost(messages[: answers[-1] + 1], tools)
        examples: list[Example] = []
        for index in answers:
            prompt, answer = self._turn(messages[: index + 1], tools)
            example = Example.of(prompt, answer)
            # Turns share one example unless the template rewrites earlier ones, as Qwen3's does with reasoning.
            if examples and prompt[: len(examples[-1].ids)] == examples[-1].ids:
                earlier = examples.pop().is_answer
                example.is_answer[: len(earlier)] = earlier
            examples.append(example)
        return examples

    def _turn(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[int], list[int]]:
        """The ids that inference would send for the last turn, and its answer up to the token that ends it."""
        prompt, whole = self._render(messages[:-1], tools, True), self._render(messages, tools, False)
        shared = len(os.path.commonprefix([prompt, whole]))
        if shared < len(prompt):
            # The generation prompt ends in something that a finished turn lacks, such as an open <think>.
            shared = whole.rfind(messages[-1]["content"].strip()) if messages[-1]["content"] else shared
        answer = whole[shared:].rstrip() if shared >= 0 else ""
        if not answer:
            raise UnusableRowError("the chat template leaves out its answer")
        if self._terminator and self._terminator in answer:
            answer = answer[: answer.rindex(self._terminator) + len(self._terminator)]
        elif self._special.split(answer)[-1]:
            answer += self._tokenizer.eos_token or ""  # no special token ends the turn, and the model needs one
        prompt_ids, joint = self._tokenize(prompt), self._tokenize(prompt + answer)
        if joint[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, joint[len(prompt_ids) :]
        return prompt_ids, self._tokenize(answer)

    @cached_property
    def _terminator(self) -> str | None:
        """The first added token after a plain answer. It is not always the tokenizer's end-of-text token."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        added = self._tokenizer.added_tokens_decoder
        after = self._tokenize(self._render(turns, None, False).rpartition(_MARK)[2])
        return next((added[token].content for token in after if token in added and added[token].content.strip()), None)

    def _check_nothing_is_lost(self, messages: list[Message], tools: list[Any] | None) -> None:
        """Render the row with a mark for each kind of content. A template may respell content, but not these."""
        marks: dict[str, str] = {}

        def mark(kind: str) -> str:
            return marks.setdefault(kind, f"{_MARK}{len(marks)}x")

        def named(item: Any, kind: str) -> Any:
            return item | {"function": item["function"] | {"name": mark(kind)}}

        marked_tools, marked = tools and [named(tool, "tools") for tool in tools], []
        for message in messages:
            turn = {key: item for key, item in message.items() if key not in ("instruction", "input")}
            if calls := message.get("tool_calls"):
                turn["tool_calls"] = [named(call, "tool calls") for call in calls]
            elif message["content"]:
                turn["content"] = mark(f"{message['role']} turns")
            if "reasoning_content" in message and message is messages[-1]:
                turn["reasoning_content"] = mark("reasoning")
            marked.append(turn)
        if frozenset(marks) not in self._whole_kinds:
            text = self._render(marked, marked_tools, False)
            if lost := [kind for kind, spelling in marks.items() if spelling not in text]:
                raise LostContentError(f"the chat template leaves out its {', '.join(lost)}")
            self._whole_kinds.add(frozenset(marks))

    def _render(self, messages: list[Message], tools: list[Any] | None, for_generation: bool) -> str:
        template = None if self._tokenizer.chat_template else ALPACA_TEMPLATE
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=for_generation, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UnusableRowError(f"the chat template refuses it: {error!s:.120}") from error
        return text

    def _guard(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + _GUARD + match[0][1:], value)
        if isinstance(value, dict):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        return [self._guard(item) for item in value] if isinstance(value, list) else value

    def _tokenize(self, text: str) -> list[int]:
        if _GUARD not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        ids: list[int] = []
        for index, piece in enumerate(self._special.split(text)):
            plain = piece.replace(_GUARD, "")
            ids += self._tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=index % 2 == 0)
        return ids
