"""JSON and JSON Lines as a stream of records."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from shared.data.decoding import MAX_ROW_CHARACTERS, TOO_LONG, check_decoded
from shared.data.row import Record
from shared.data.shapes import has_known_fields
from shared.data.values import JSON
from shared.errors import InputError

_READ_SIZE = 2**16
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


class JsonStream:
    """One parser for a JSON list and for JSON Lines, which holds a single row at a time."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path, self.text = path, text
        self.buffer, self.position, self.line = "", 0, 1

    def records(self) -> Iterator[Record]:
        while start := self._peek():
            if start != "[":
                yield from _unwrap(self._value())
                continue
            self.position += 1
            while (following := self._peek()) != "]":
                if not following:
                    raise InputError(f"{self.path} ends inside its list, so it is cut off. Download or copy it again.")
                yield self._value()
                if self._peek() == ",":
                    self.position += 1
            self.position += 1

    def _read_more(self) -> bool:
        self.buffer, self.position = self.buffer[self.position :], 0
        more = self.text.read(max(_READ_SIZE, len(self.buffer)))
        check_decoded(self.path, more, self.line + self.buffer.count("\n"))
        self.buffer += more
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            blank = _BLANK.match(self.buffer, self.position)
            self._move_to(blank.end() if blank else self.position)
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _value(self) -> Record:
        where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = JSON.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                line = self.line + self.buffer.count("\n", self.position, error.pos)
                may_continue = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if may_continue and len(self.buffer) - self.position > MAX_ROW_CHARACTERS:
                    raise InputError(f"{where}: {TOO_LONG}. Split it, or save one row a line.") from error
                if not (may_continue and self._read_more()):
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InputError(f"{self.path}, line {line} is not JSON: {problem}. Mend or remove it.") from error
            except RecursionError as error:
                raise InputError(f"{where} is nested too deeply to be a row. Mend or remove it.") from error
            except ValueError as error:
                raise InputError(f"{where}: {error}. Mend or remove it.") from error
            else:
                self._move_to(end)
                return Record(where, value)


def _unwrap(record: Record) -> Iterator[Record]:
    """Exports often wrap their rows in an object, as in {"data": [...]}."""
    if isinstance(record.value, dict) and not has_known_fields(record.value, {}):
        for key in ("data", "rows", "records", "examples", "items", "train"):
            if isinstance(rows := record.value.get(key), list) and rows and has_known_fields(_keys(rows[0]), {}):
                yield from (Record(f"{record.where}, row {number}", row) for number, row in enumerate(rows, 1))
                return
    yield record


def _keys(value: Any) -> list[str]:
    return list(value) if isinstance(value, dict) else []
