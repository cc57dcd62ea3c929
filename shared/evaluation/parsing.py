"""What an answer's text says: its last number, its JSON, or its tool calls."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

# A minus counts unless it follows a term, as in 10-5. A comma counts only before three digits.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])[-\u2212][$€£]?)?"
    r"(?P<digits>\d+/[1-9]\d*|(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_MARK = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\]|[{}]")
_OBJECT_START = re.compile(r'\{\s*["}]')
NOT_JSON = object()

Call = dict[str, Any]  # its name and its arguments


def last_number(text: str) -> Fraction | None:
    for match in list(_NUMBER.finditer(text))[-1:]:
        with suppress(ValueError):  # thousands of digits
            return Fraction(match["digits"].replace(",", "")) * (-1 if match["minus"] else 1)
    return None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip().lstrip("$€£").rstrip(".%")))


def json_value(text: str) -> Any:
    """The value of a text that is JSON, perhaps in a code fence, or else NOT_JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return NOT_JSON


def canonical(value: Any) -> str:
    """One spelling for equal values: keys are sorted, 1.0 is 1, and neither is true."""

    def number(spelling: str) -> float:
        return int(float(spelling)) if float(spelling).is_integer() else float(spelling)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True, ensure_ascii=False)


def _split_at_objects(text: str) -> Iterator[str | dict[str, Any]]:
    """Yield the JSON objects of a text, and the text between them."""
    done = 0
    for match in _OBJECT_START.finditer(text):
        if match.start() >= done:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, match.start())
                yield from (text[done : match.start()], value)
                done = end
    yield text[done:]


def with_canonical_objects(text: str) -> str:
    """A text without spaces between its JSON objects, and with those in one spelling."""
    return "".join(
        "".join(part.split()) if isinstance(part, str) else canonical(part) for part in _split_at_objects(text)
    )


def _typed(value: Any) -> Any:
    parsed = json_value(value) if isinstance(value, str) else value
    return value if parsed is NOT_JSON else parsed


def as_call(function: dict[str, Any]) -> Call:
    """From an OpenAI `function`, whose arguments may be JSON text."""
    arguments = function.get("arguments", function.get("parameters"))
    return {"name": function.get("name"), "arguments": _typed(arguments) or {}}


def tool_calls(text: str) -> tuple[list[Call], list[str]]:
    """The calls of a text, as JSON or in Qwen's XML, and the tags and stray braces around them."""
    calls, rest = [], ""
    for name, body in _XML_CALL.findall(text):
        calls.append({"name": name, "arguments": {key: _typed(value) for key, value in _XML_ARGUMENT.findall(body)}})
    for part in _split_at_objects(_XML_CALL.sub("", text)):
        if isinstance(part, str):
            rest += part
        elif "name" in part and part.keys() & {"arguments", "parameters"}:
            calls.append(as_call(part))
        else:
            rest += "{}"
    return calls, _MARK.findall(rest)
