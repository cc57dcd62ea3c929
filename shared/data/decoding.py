"""Opening a text file in whichever Unicode encoding and line ending it has."""

import codecs
import gzip
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from shared.errors import InputError

MAX_ROW_CHARACTERS = 2**24
_MAX_WHOLE_CHARACTERS = 2**26
TOO_LONG = f"a row is longer than {MAX_ROW_CHARACTERS:,} characters"


def open_text(path: Path, compressed: bool) -> TextIO:
    binary: Any = gzip.open(path) if compressed else path.open("rb")  # noqa: SIM115 (the wrapper closes it)
    encoding = json.detect_encoding(binary.peek(4)[:4])  # by the byte-order mark, or by where the zero bytes fall
    return io.TextIOWrapper(binary, encoding, errors="strop-mark")


# Bytes that do not decode become NUL, which no text file holds, so that the error can name their line.
codecs.register_error("strop-mark", lambda error: ("\0", getattr(error, "end", 0)))


def check_decoded(path: Path, text: str, line: int) -> None:
    if (position := text.find("\0")) >= 0:
        line += text.count("\n", 0, position)
        raise InputError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.")


def read_lines(path: Path, text: TextIO) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        check_decoded(path, line, number)
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LONG}. Split it.")
        yield line


def read_text(path: Path) -> str:
    """A small file whole: a template, a plan, earlier results."""
    try:
        with open_text(path, compressed=False) as file:
            text = file.read(_MAX_WHOLE_CHARACTERS + 1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a file that you can read.") from error
    if len(text) > _MAX_WHOLE_CHARACTERS:
        raise InputError(f"{path} has more than {_MAX_WHOLE_CHARACTERS:,} characters. Is it the right file?")
    check_decoded(path, text, 1)
    return text
