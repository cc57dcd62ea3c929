"""ShareGPT and OpenAI turns as the messages that chat templates expect."""

import json
from typing import Any

from shared.data.row import Message, UnusableRowError
from shared.data.values import as_structure, as_text, normal_key, present_fields

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "functioncall"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "functionresponse"), "tool"),
}


def read_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UnusableRowError("its messages are not a list of objects")
    messages = [_message(present_fields(turn)) for turn in turns]
    messages = [message for message in messages if message["role"] != "system" or message["content"]]
    if not any(message["role"] == "user" for message in messages):
        raise UnusableRowError("it has no user turn")
    if messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # an answer that is still to be written
    if any(turn["role"] != "tool" and not turn["content"] and "tool_calls" not in turn for turn in messages):
        raise UnusableRowError("one of its turns is empty")
    return messages


def _message(fields: dict[str, Any]) -> Message:
    speaker = normal_key(fields.get("role", fields.get("from", "")))
    if speaker not in _ROLES:
        raise UnusableRowError("a turn has an unknown role (known: system, user, assistant, tool)")
    content = fields.get("content", fields.get("value"))
    calls = fields.get("toolcalls", fields.get("functioncall"))
    if speaker == "functioncall":
        content, calls = None, content
    if _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": _ROLES[speaker], "content": as_text(content)}
    if "input" in fields:
        # Chat templates read the joined content; the Alpaca prompt needs the two parts.
        parts = {"instruction": message["content"], "input": as_text(fields["input"])}
        message |= parts | {"content": "\n\n".join(parts.values())}
    if calls := as_structure(calls, "tool call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next((fields[key] for key in ("reasoningcontent", "reasoning", "thinking") if key in fields), None):
        message["reasoning_content"] = message["thinking"] = as_text(reasoning)  # templates read one or the other
    if fields.get("weight") in (0, "0"):
        message["weight"] = 0  # context only: the turn is not trained
    for key in ("tool_call_id", "name"):
        if normal_key(key) in fields:
            message[key] = as_text(fields[normal_key(key)])
    return message


def _call(call: Any) -> dict[str, Any]:
    fields = present_fields(call) if isinstance(call, dict) else {}
    function = present_fields(fields["function"]) if isinstance(fields.get("function"), dict) else fields
    if "name" not in function:
        raise UnusableRowError("a tool call has no name")
    arguments = as_structure(function.get("arguments", {}), "arguments")
    identifier = {"id": as_text(fields["id"])} if "id" in fields else {}
    return identifier | {"type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}
