"""What an answer's text says: its last number, its JSON, or its tool calls."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

# Other spellings of a number: LaTeX's separators, currency and fractions, a unit's power, and a decimal comma.
_RESPELLINGS = {
    re.compile(r"(?<=\d)(\{,\}|,\\!|\\,)(?=\d{3})"): ",",
    re.compile(r"\\\$"): "$",
    re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}"): r"\1/\2",
    re.compile(r"(?<=[A-Za-z}])\^\{?-?\d+"): "",
    re.compile(r"(?<![\d,.])(\d+),(\d{1,2})(?![,.]?\d)"): r"\1.\2",
}
# A minus counts unless it follows a term, as in 10-5. A comma counts only before three digits.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])[-\u2212\u2013][$€£]?)?"
    r"(?P<digits>\d+/[1-9]\d*|(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,30}\]"
_CALL_TAG = re.compile(r"<[^<>\s]{0,20}call[^<>\s]{0,20}>|\[/?[A-Z_]{0,20}CALL[A-Z_]{0,20}\]", re.IGNORECASE)
_CALLS_IN_TAGS = re.compile(rf"(?:{_TAG}|\[){{0,8}}\0.*\0(?:{_TAG}|\])*")
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_SPACE_OUTSIDE_QUOTES = re.compile(r"""("[^"]*"|'[^']*')|\s+""")
_OBJECT_START = re.compile(r'\{\s*["}]')
NOT_JSON = object()

Call = dict[str, Any]  # its name and its arguments


def last_number(text: str) -> Fraction | None:
    for pattern, spelling in _RESPELLINGS.items():
        text = pattern.sub(spelling, text)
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
    """A text without spaces outside quotes, and with its JSON objects in one spelling."""
    parts = _split_at_objects(text)
    return "".join(_SPACE_OUTSIDE_QUOTES.sub(r"\1", x) if isinstance(x, str) else canonical(x) for x in parts)


def _typed(value: Any) -> Any:
    parsed = json_value(value) if isinstance(value, str) else value
    return value if parsed is NOT_JSON else parsed


def as_call(function: dict[str, Any]) -> Call:
    """From an OpenAI `function`, whose arguments may be JSON text."""
    arguments = function.get("arguments", function.get("parameters"))
    return {"name": function.get("name"), "arguments": _typed(arguments) or {}}


def _is_call(value: dict[str, Any]) -> bool:
    has_keys = "name" in value and value.keys() & {"arguments", "parameters"} and value.keys() <= _CALL_KEYS
    return bool(has_keys) and isinstance(as_call(value)["arguments"], dict)


def tool_calls(text: str) -> tuple[list[Call], str]:
    """The calls of a text, as JSON or in Qwen's XML, and its frame: the rest without spaces, with a mark for each."""
    calls, frame = [], ""
    for name, body in _XML_CALL.findall(text):
        calls.append({"name": name, "arguments": {key: _typed(value) for key, value in _XML_ARGUMENT.findall(body)}})
    for part in _split_at_objects(_XML_CALL.sub("\0xml\0", text)):
        if isinstance(part, str):
            frame += "".join(part.split())
        elif _is_call(part):
            calls.append(as_call(part))
            frame += "\0arguments\0" if "arguments" in part else "\0parameters\0"
        else:
            frame += "{}"
    return calls, frame


def is_framed_alike(frame: str, reference: str) -> bool:
    """Whether calls stand within the reference's tags, with no more than prose around those."""
    wanted = _CALLS_IN_TAGS.search(reference)
    assert wanted
    before, found, after = frame.partition(wanted[0])
    is_prose = all(part.count("{") == part.count("}") and not _CALL_TAG.search(part) for part in (before, after))
    return bool(found) and is_prose


def attempts_call(text: str, names: list[str]) -> bool:
    """Whether a text calls a tool or begins to, in any syntax. `names` are those of the tools at hand."""
    name = "|".join(map(re.escape, names))
    is_named = names and re.search(rf'\b(?:{name})\s*[({{]|(?:functions\.|"name":\s*")(?:{name})\b', text)
    return bool(is_named or _CALL_TAG.search(text) or tool_calls(text)[0])
