"""Records to rows: recognising Alpaca, ShareGPT, OpenAI messages, a question, a text or token ids."""

from collections.abc import Callable, Iterator
from typing import Any

from shared.data.columns import KEYS, check_nothing_is_lost, has_known_fields, pop_role, take_roles
from shared.data.marks import as_flag, check_row_marks, is_off, prompt_and_answer
from shared.data.messages import (
    REASONING,
    as_context,
    content_text,
    is_list_of_objects,
    parsed_turns,
    read_messages,
    read_tools,
    role_of,
)
from shared.data.rows import ColumnError, ExcludedRowError, Message, Record, Row, UnusableRowError
from shared.data.values import as_structure, as_text, check_nesting, is_blank, normal_key, present_fields

_REJECTED = frozenset(("rejected", "rejectedresponse", "rejectedmessages"))
_CHOSEN = ("chosen", "chosenresponse", *KEYS["answer"], *KEYS["messages"])
_SWITCHES = {"enablethinking": "enable_thinking", "reasoningeffort": "reasoning_effort"}
_REASONING_MODES = ("on", "off", "none", "low", "medium", "high")  # in a `reasoning` column that holds no reasoning


class UnknownShapeError(UnusableRowError):
    pass


def has_rejected_answer(record: Record) -> bool:
    if not isinstance(record.value, dict) or _REJECTED.isdisjoint(map(normal_key, record.value)):
        return False
    return not _REJECTED.isdisjoint(present_fields(record.value))


def with_rejected_answer(record: Record, columns: dict[str, str]) -> Record:
    """The record with its rejected answer in the place of the chosen one."""
    if not has_rejected_answer(record):
        raise UnusableRowError("it has no rejected answer, which --loss dpo needs")
    fields = present_fields(record.value)
    mapped = (normal_key(columns[role]) for role in ("answer", "messages") if role in columns)
    chosen = next((key for key in (*mapped, *_CHOSEN) if key in fields), None)
    if not chosen:
        raise UnusableRowError("it has no chosen answer, which --loss dpo needs")
    # Some data sets have the chosen chat a second time, as `messages`.
    copies = {key for key in KEYS["messages"] if fields.get(key) == fields[chosen]}
    rejected = fields[min(_REJECTED.intersection(fields))]
    return record._replace(value=fields | dict.fromkeys({chosen, *copies}, rejected))


def to_rows(
    record: Record, columns: dict[str, str], label_rates_answers: Callable[[], bool] = lambda: False
) -> Iterator[Row]:
    """Recognise a record's shape, and yield its row, or its several rows for Self-Instruct.

    `label_rates_answers` tells whether the source's `label` column is KTO's, and not a class.
    """
    value = record.value
    check_nesting(value)
    if isinstance(value, str | list):
        value = {"prompt" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        raise UnusableRowError("it is not an object")
    if not has_known_fields(value, columns):
        raise UnknownShapeError("it has no known columns")
    fields, keys = present_fields(value), set(map(normal_key, value))
    # Self-Instruct keeps input and output one level down.
    instances = fields.get("instances")
    for instance in instances if isinstance(instances, list) else [{}]:
        rest = fields | (present_fields(instance) if isinstance(instance, dict) else {})
        roles = take_roles(rest, keys, columns)
        check_row_marks(rest)
        row = _row(record, roles, rest)
        if is_off(roles.get("label")) or (is_off(rest.get("label")) and row.last_answer and label_rates_answers()):
            raise ExcludedRowError("its label marks it as a bad answer")
        check_nothing_is_lost(row, rest, keys, columns)
        yield row


def _row(record: Record, roles: dict[str, Any], rest: dict[str, Any]) -> Row:
    """Make the row, and remove from `rest` the further fields that it takes."""
    where, prompt, answer = record.where, parsed_turns(roles.get("prompt")), parsed_turns(roles.get("answer"))
    if "input_ids" in roles:
        prompt, answer = prompt_and_answer(_token_ids(as_structure(roles["input_ids"], "input_ids")), rest)
        return Row(where, prompt_ids=prompt, answer_ids=answer)
    if "messages" in roles:
        turns = as_structure(roles["messages"], "messages")
        if (answer is not None or not rest.keys().isdisjoint(KEYS["answer"])) and _awaits_answer(turns):
            answer = parsed_turns(pop_role("answer", rest)) if answer is None else answer
            turns = [*map(as_context, turns), *_turns(answer, "assistant")]
    elif isinstance(prompt, list) and not isinstance(prompt[0], str | dict):
        reply = as_text(rest["reply"]) if "reply" in rest and "finishreason" in rest else None
        answer_ids = _token_ids([] if answer is None else answer)
        return Row(where, prompt_ids=_token_ids(prompt), answer_ids=answer_ids, reply=reply)
    elif prompt is not None:
        asked = _turns(prompt, "user")
        if isinstance(prompt, list) and answer is not None:
            asked = list(map(as_context, asked))  # beside a completion, the prompt's own answers are not trained
        if "input" in roles and not isinstance(prompt, list):
            asked[0]["input"] = roles["input"]
        turns = [*asked, *_turns(answer, "assistant")]
    elif not is_blank(content_text(roles.get("text"))):
        return Row(where, text=content_text(roles["text"]), passage=record.passage)
    else:
        raise UnusableRowError("its prompt or text is empty")
    return _chat(where, turns, roles, rest)


def _chat(where: str, turns: Any, roles: dict[str, Any], rest: dict[str, Any]) -> Row:
    if "history" in rest and isinstance(turns, list):
        start = int(bool(turns) and isinstance(turns[0], dict) and role_of(turns[0]) == "system")
        turns = [*turns[:start], *_history(rest.pop("history")), *turns[start:]]
    masked = rest.get("mask")  # NeMo names the speakers that are not trained
    messages = read_messages(turns, normal_key(masked).split(",") if isinstance(masked, str) else ())
    if messages[0]["role"] != "system":
        system = roles["system"] if "system" in roles else pop_role("system", rest)
        messages[:0] = [] if system is None else [{"role": "system", "content": content_text(system)}]
    elif "system" in roles and content_text(roles["system"]).strip() not in messages[0]["content"]:
        raise ColumnError("its system column differs from its system turn; remove one")

    last = messages[-1]
    if last["role"] == "assistant":
        answers = [message for message in messages if message["role"] == "assistant"]
        for message in answers[:-1] if as_flag(rest.get("onlylast")) else ():  # mistral-finetune's mark
            message["weight"] = 0
        if not any(message.get("weight", 1) for message in answers):
            raise ExcludedRowError("all its answers are marked as not to be trained")
        reasoning = _reasoning(rest)
        if reasoning and reasoning.strip() not in last["content"] + last.get("reasoning_content", ""):
            if "reasoning_content" in last:
                raise ColumnError("its reasoning column differs from the reasoning of its answer; remove one")
            last["reasoning_content"] = last["thinking"] = reasoning
    # Some data sets keep the tools in the system turn.
    tools = roles.get("tools") or turns[0].get("tools") or turns[0].get("functions")
    return Row(where, messages, read_tools(tools), template_kwargs=_template_kwargs(rest))


def _awaits_answer(turns: Any) -> bool:
    return bool(turns) and is_list_of_objects(turns) and role_of(turns[-1]) in ("user", "tool")


def _turns(value: Any, role: str) -> list[Message]:
    if value is None or value == []:
        return []
    if isinstance(value, dict) and role_of(value):
        return [value]
    if isinstance(value, list) and (role == "user" or isinstance(value[0], dict)):
        return [turn if isinstance(turn, dict) else {"role": role, "content": turn} for turn in value]
    return [{"role": role, "content": as_text(value)}]


def _history(value: Any) -> list[Message]:
    pairs = as_structure(value, "history")
    if is_list_of_objects(pairs):
        return list(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UnusableRowError("its history is neither turns nor a list of [prompt, answer] pairs")
    return [turn for asked, answered in pairs for turn in _turns(asked, "user") + _turns(answered, "assistant")]


def _reasoning(fields: dict[str, Any]) -> str | None:
    for value in map(fields.get, REASONING):
        if isinstance(value, str) and as_flag(value) is None and value.lower() not in _REASONING_MODES:
            return value
    return None


def _template_kwargs(fields: dict[str, Any]) -> dict[str, Any] | None:
    given = as_structure(fields.get("chattemplatekwargs"), "chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise UnusableRowError("its chat_template_kwargs are not an object")
    switches = {name: fields[key] for key, name in _SWITCHES.items() if key in fields}
    if "enable_thinking" in switches:
        switches["enable_thinking"] = not is_off(switches["enable_thinking"])
    return switches | given or None


def _token_ids(value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(item) is int and item >= 0 for item in value):
        raise UnusableRowError("its token ids are not all whole numbers from 0 up")
    return value
