"""Rows to token ids, with the answer tokens marked, for any chat template."""

import os
import re
from typing import Any

import jinja2

from shared.data.example import Example
from shared.data.row import Message, Row, UnusableRowError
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


class Encoder:
    """Uses the model's chat template, or the Alpaca prompt where it has none."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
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
        names = [call["function"]["name"] for call in messages[-1].get("tool_calls", ())]
        if not all(name in answer for name in names):
            raise UnusableRowError("the chat template leaves out its tool calls")
        if not answer:
            raise UnusableRowError("the chat template leaves out its answer")
        prompt_ids, joint = self._tokenize(prompt), self._tokenize(prompt + answer)
        if joint[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, joint[len(prompt_ids) :]
        return prompt_ids, self._tokenize(answer)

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
