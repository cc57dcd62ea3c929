"""A chat template as training needs it: what comes before a turn's answer, the answer, and what would be lost."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from shared.data.reasoning import ReasoningMarks
from shared.data.rendering import Renderer, variables_of
from shared.data.rows import Message, UnusableRowError
from shared.data.template_probes import MARK, PROBES, SEVERAL_CALLS, USER, kinds_in, turn
from shared.errors import InputError, did_you_mean
from shared.run.identity import RunSpec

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
_GIVEN_BY_STROP = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

Switches = Mapping[str, Any]


class LostContentError(UnusableRowError):
    """The template has no place for a part of the row."""


@dataclass(frozen=True)
class TemplateOptions:
    """What decides a row's ids, beside the tokenizer."""

    switches: Switches = field(default_factory=dict)
    now: datetime = field(default_factory=datetime.now)  # for templates that print the date
    specials_as_text: bool = False  # every special token that a row spells stays text; true only in a migrated run

    @classmethod
    def of_run(cls, spec: RunSpec[Any], tokenizer: Any) -> "TemplateOptions":
        prints_date = "strftime_now" in str(getattr(tokenizer, "chat_template", None))
        as_text = spec.built_in.values.get("specials_as_text", False)
        return cls(spec.settings.template_kwargs, cls.date_of_run(spec) if prints_date else datetime.now(), as_text)

    @staticmethod
    def date_of_run(spec: RunSpec[Any]) -> datetime:
        """A run keeps the date on which it began."""
        return datetime.fromisoformat(
            spec.built_in.value("template_date", datetime.now().isoformat(timespec="seconds"))
        )


def _respelt(message: Message, arguments_as_text: bool, null_content: bool) -> Message:
    """A message with its tool calls in one of the forms that templates take."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls, "content": message["content"] or (None if null_content else "")}


class Template:
    """The tokenizer's chat template, or the Alpaca prompt where it has none. `switches` are a row's own."""

    def __init__(self, tokenizer: Any, options: TemplateOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._render = Renderer(tokenizer, ALPACA_TEMPLATE, options.now).render
        self._keeps: dict[str, bool] = {}
        own = getattr(tokenizer, "chat_template", None) or ALPACA_TEMPLATE
        self.is_own = own is not ALPACA_TEMPLATE
        self.source: str = "\n".join(own.values()) if isinstance(own, dict) else own
        self.marks = ReasoningMarks.of(self.source)
        self.check_switches(options.switches, "--chat-template-kwargs")

    def check_switches(self, switches: Switches, where: str) -> None:
        """Refuse a switch that the template never reads. An empty one says nothing."""
        for name, value in switches.items():
            if value not in (None, "", []) and name not in self._known_switches:
                raise InputError(
                    f"{where} sets {name}, and the chat template has no such switch."
                    f"{did_you_mean(name, self._known_switches)} Leave it out, or use a template that reads it."
                )

    def switches(self, own: Switches | None) -> dict[str, Any]:
        """The run's switches, and over them a row's own."""
        if not (own or self._options.switches):
            return {}
        given = itertools.chain(self._options.switches.items(), (own or {}).items())
        return {name: value for name, value in given if value is not None and name in self._known_switches}

    def prompt(self, messages: list[Message], tools: list[Any] | None, switches: Switches | None = None) -> str:
        return self._render(self._adapted(messages), tools, add_generation_prompt=True, **self.switches(switches))

    def last_turn(
        self, messages: list[Message], tools: list[Any] | None, switches: Switches | None = None
    ) -> tuple[str, str]:
        """The text that inference would send for the last turn, and its answer up to the token that ends it."""
        lost = [kind for kind in kinds_in(messages, tools) if not self._has_place_for(kind)]
        if lost:
            raise LostContentError(f"the chat template leaves out its {', '.join(lost)}")
        prompt, answer = self._split(messages, tools, switches)
        return prompt, self.ended(answer)

    def ended(self, answer: str) -> str:
        """An answer up to the token that ends it."""
        answer = answer.rstrip()
        if not answer:
            raise UnusableRowError("the chat template leaves out its answer")
        if self.terminator and self.terminator in answer:
            return answer[: answer.rindex(self.terminator) + len(self.terminator)]
        # Where no special token ends the turn, the model still needs one to stop with.
        return answer + ("" if answer.endswith(self._own_specials) else self._tokenizer.eos_token or "")

    def reply(self, text: str) -> Message:
        """What the model wrote, as a turn of the history: its reasoning goes in a field, if the template reads one."""
        if self.marks.end not in text or not self._has_place_for("reasoning"):
            return turn("assistant", text)
        reasoning, answer = self.marks.split(text)
        return turn("assistant", answer, reasoning_content=reasoning)

    def shown(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """The text of a chat that probes the template. It is empty where the template refuses that chat."""
        try:
            return self._render(messages, tools, add_generation_prompt=prompt, **self.switches(None))
        except UnusableRowError:
            return ""

    @cached_property
    def specials(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    @cached_property
    def _own_specials(self) -> tuple[str, ...]:
        """The special tokens that the template writes itself, some of which it may build from parts."""
        text = self.source + "".join(self.shown(self._adapted(chat), tools) for chat, tools in PROBES.values())
        return tuple(token for token in self.specials if token in text or token == self._tokenizer.eos_token)

    @cached_property
    def control_tokens(self) -> list[str]:
        """The template's special tokens, and those that begin, end or pad a text."""
        named = [getattr(self._tokenizer, f"{role}_token") for role in ("bos", "pad", "unk")]
        text_ends = filter(re.compile("(end|begin|start)_?of_?text").search, self.specials)
        return sorted({*self._own_specials, *text_ends, *named}.intersection(self.specials))

    @cached_property
    def terminator(self) -> str | None:
        """The first added token after a plain answer. It is not always the tokenizer's end-of-text token."""
        after = self.shown([USER, turn("assistant", MARK)]).rpartition(MARK)[2]
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer.encode(after, add_special_tokens=False)
        return next((added[token].content for token in ids if token in added and added[token].content.strip()), None)

    def _split(self, messages: list[Message], tools: list[Any] | None, switches: Switches | None) -> tuple[str, str]:
        options = self.switches(switches)
        if "reasoning_content" in messages[-1] or self.marks.end in messages[-1]["content"]:
            options |= self._thinking  # an answer with reasoning follows the prompt that asks for some
        messages = self._adapted(messages)
        prompt = self._render(messages[:-1], tools, add_generation_prompt=True, **options)
        whole = self._render(messages, tools, **options)
        if whole.startswith(prompt):
            before, answer = "", whole[len(prompt) :]
        else:
            # The prompt has something that a finished chat lacks, such as an open <think>. A stand-in finds the answer.
            before = self._render([*messages[:-1], turn("assistant", MARK)], tools, **options).rpartition(MARK)[0]
            answer = whole[len(os.path.commonprefix([before, whole])) :] if before else ""
        return prompt, answer.strip() and self.marks.continue_prompt(prompt, answer, before)

    def _has_place_for(self, kind: str) -> bool:
        if kind not in self._keeps:
            try:
                self._keeps[kind] = MARK in "".join(self._split(*PROBES[kind], None))
            except UnusableRowError:
                self._keeps[kind] = kind == SEVERAL_CALLS  # a template that refuses those drops only such rows
        return self._keeps[kind] or (kind == SEVERAL_CALLS and not self._has_place_for("tool calls"))

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """Messages with their reasoning in each field that templates read, and their tool calls as this one wants."""
        adapted = []
        for message in messages:
            if "reasoning_content" in message:
                message = dict.fromkeys(_REASONING_FIELDS, message["reasoning_content"]) | message
            adapted.append(_respelt(message, *self._call_form) if "tool_calls" in message else message)
        return adapted

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether the template wants a call's arguments as JSON text, and None for the content beside it."""
        (user, call), tools = PROBES["tool calls"]
        as_python = repr(call["tool_calls"][0]["function"]["arguments"])
        for null_content, as_text in itertools.product((False, True), repeat=2):
            text = self.shown([user, _respelt(call, as_text, null_content)], tools)
            if MARK in text and as_python not in text:
                return as_text, null_content
        return False, False

    @cached_property
    def _thinking(self) -> dict[str, bool]:
        """The switches that ask for reasoning. `thinking` is one in some templates, and a local name in others."""
        prompts = {self._render([USER], None, add_generation_prompt=True, thinking=on) for on in (False, True)}
        return {"enable_thinking": True} | ({"thinking": True} if len(prompts) > 1 else {})

    @cached_property
    def _known_switches(self) -> set[str]:
        return variables_of(self.source) - _GIVEN_BY_STROP
