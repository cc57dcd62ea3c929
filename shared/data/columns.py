"""Which column of a record fills which role, and the refusal of a row that would lose one."""

from collections.abc import Iterable
from typing import Any

from shared.data.marks import TOKEN_MASKS, as_flag, masking_column
from shared.data.messages import MEDIA, as_context, is_chat, parsed_turns, read_tools
from shared.data.rows import ColumnError, Row
from shared.data.values import normal_key, present_fields

# For each role, the keys that can fill it, best first.
KEYS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "turns", "input", "context"),
    "input": ("input", "context"),
    "answer": ("output", "response", "completion", "answer", "solution", "continuation", "chosen", "chosenresponse"),
    "system": ("system", "systemprompt", "systemmessage"),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
_DECISIVE = ("messages", "prompt", "text")
_DECISIVE_KEYS = frozenset(key for role in _DECISIVE for key in KEYS[role]) | {"inputids", "chosen"}
_ROLE_OF_KEY = {key: role for role, keys in KEYS.items() for key in keys}
_LEAST_PROMPT_WORDS = 3
_WITH_ANSWERS = ("answer", "messages", "text")
_UNREAD = MEDIA | {"documents", "segments", "toolcalls", "functioncall"}
_ACTED_ON = _UNREAD | {*_ROLE_OF_KEY, *TOKEN_MASKS}


def has_known_fields(keys: Iterable[Any], columns: dict[str, str]) -> bool:
    wanted = {normal_key(columns[role]) for role in _DECISIVE if role in columns}
    return not (wanted or _DECISIVE_KEYS).isdisjoint(map(normal_key, keys))


def take_roles(fields: dict[str, Any], keys: set[str], columns: dict[str, str]) -> dict[str, Any]:
    """Remove from `fields` the value of each role."""
    roles = {role: fields.pop(normal_key(name), None) for role, name in columns.items()}
    mapped = not columns.keys().isdisjoint(_DECISIVE)
    if "inputids" in fields and not mapped and _DECISIVE_KEYS.intersection(fields) == {"inputids"}:
        return {"input_ids": fields.pop("inputids")}
    if mapped and normal_key(columns.get("prompt", "")) == "inputids" and "answer" not in columns and roles["prompt"]:
        return {"input_ids": roles["prompt"]} if masking_column(fields) else roles
    if "chosen" in fields and not (mapped or "answer" in columns or "messages" in fields) and is_chat(fields["chosen"]):
        *context, answer = parsed_turns(fields.pop("chosen"))
        roles["messages"], mapped = [*map(as_context, context), answer], True
    elif not (mapped or "answer" in columns) and keys & _DECISIVE_KEYS == {"chosen"} and _begin_alike(fields):
        roles["text"], mapped = fields.pop("chosen"), True
    for role, names in KEYS.items():
        if role in columns or (mapped and role in _DECISIVE) or fields.keys().isdisjoint(names):
            continue
        if role == "prompt" and not keys.isdisjoint(names[:-2]):
            names = names[:-2]  # beside an empty question, the context is still only context
        if not _has_place_for(role, roles):
            continue
        for name in names:
            if name in fields:
                roles[role] = fields.pop(name)
                break
    return {role: value for role, value in roles.items() if value is not None}


def _begin_alike(fields: dict[str, Any]) -> bool:
    """Whether a pair's texts both begin with their prompt, as TRL allows. Otherwise its prompt is missing."""
    chosen, rejected = (str(fields.get(key, "")).split()[:_LEAST_PROMPT_WORDS] for key in ("chosen", "rejected"))
    return len(chosen) == _LEAST_PROMPT_WORDS and chosen == rejected


def _has_place_for(role: str, roles: dict[str, Any]) -> bool:
    """Whether the shape that `roles` have so far reads this role. A chat reads its other columns itself."""
    prompt = roles.get("prompt")
    if roles.get("messages") is not None:
        return role == "tools"
    if prompt is None:
        return role in _DECISIVE
    return role not in ("text", "system") and not (role == "input" and isinstance(parsed_turns(prompt), list))


def pop_role(role: str, rest: dict[str, Any]) -> Any:
    return next((rest.pop(key) for key in KEYS[role] if key in rest), None)


def check_nothing_is_lost(row: Row, rest: dict[str, Any], keys: set[str], columns: dict[str, str]) -> None:
    """Refuse a row whose `rest` has a column that trainers act on, unless it repeats the row or --columns chose."""
    if _ACTED_ON.isdisjoint(rest) or "text" in columns:
        return
    for key in sorted(_UNREAD.intersection(rest)):
        if rest[key] != "[]":
            raise ColumnError(f"it has the column {key}, which Strop cannot train; remove it to train the rest")
    if "messages" in columns or row.prompt_ids:
        return
    if masking_column(rest):
        raise ColumnError("its labels or loss mask need token ids; add --columns prompt=input_ids, or mark its turns")
    chosen = {*columns, *(_DECISIVE if "prompt" in columns else ())}
    for key, value in rest.items():
        role = _ROLE_OF_KEY.get(key)
        if role and role not in chosen and not _repeats(key, value, row):
            names = ", ".join(sorted(keys.intersection(_ROLE_OF_KEY) | {key}))
            raise ColumnError(
                f"of its columns {names}, {key} would be left out; say which to use, as in --columns "
                "prompt=NAME,input=NAME,answer=NAME, or messages=NAME, or text=NAME"
            )


def _repeats(key: str, value: Any, row: Row) -> bool:
    """Whether a column says nothing beyond the row, as a `prompt` that is also the first of its messages."""
    if key in KEYS["tools"]:
        return all(tool in (row.tools or ()) for tool in read_tools(value) or ())
    if key == "turns" and as_flag(value) is not None:  # their number
        return True
    if key == "text" and row.messages:  # the same row, rendered by some template
        prompt = next(turn.get("instruction", turn["content"]) for turn in row.messages if turn["role"] == "user")
        if _squeezed(str(prompt)) in _squeezed(str(value)):
            return True
    # A question that only the answer repeats is still missing from the prompt.
    own = [turn for turn in row.messages or () if turn["role"] != "assistant" or _ROLE_OF_KEY[key] in _WITH_ANSWERS]
    whole = _squeezed(row.text or "".join(turn.get("thinking", "") + turn["content"] for turn in own))
    value = parsed_turns(value)
    items = value if isinstance(value, list) else [value]
    turns = (present_fields(item) if isinstance(item, dict) else {"content": item} for item in items)
    return all(_squeezed(str(turn.get("content", turn.get("value", turn)))) in whole for turn in turns)


def _squeezed(text: str) -> str:
    return "".join(text.split())
