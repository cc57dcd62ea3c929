"""Reading text, writing files whole or not at all, and their digests."""

import codecs
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from shared.errors import InputError

CARD, CARD_TAG = "README.md", "strop"
_MAX_WHOLE_CHARACTERS = 2**26
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with the second


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    """Open a file, and decompress it if its first bytes are those of gzip or zstd."""
    with path.open("rb") as file:
        magic = file.peek(4)[:4]
        if magic.startswith(b"\x1f\x8b"):
            kind, unpacked = "gzip", gzip.GzipFile(fileobj=file)
        elif magic in _ZSTD:
            import pyarrow

            kind, unpacked = "zstd", pyarrow.CompressedInputStream(file, "zstd")
        else:
            yield file
            return
        try:
            with io.BufferedReader(unpacked) as buffered:
                yield buffered
        except (EOFError, zlib.error, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, and not the file's
                raise
            raise InputError(f"{path} is a damaged {kind} file: {error}. Download or copy it again.") from error


def decoded(binary: Any) -> TextIO:
    """A buffered stream as text, in the Unicode encoding that its first bytes tell."""
    return io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32 text with any line ending. Anything else is an error that names the line."""
    with _open_bytes(path) as binary, decoded(binary) as text:
        try:
            yield text
        except UnicodeDecodeError:
            line = _undecodable_line(path, text.encoding)
            raise InputError(
                f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8."
            ) from None


def _undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    if not path.is_file():  # a pipe cannot be read again
        return line
    with _open_bytes(path) as binary:
        try:
            for text in codecs.iterdecode(iter(lambda: binary.read(2**20), b""), encoding):
                line += text.count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
    return line


def read_text(path: Path) -> str:
    """Read a small file whole: settings, a template, a plan."""
    try:
        with open_text(path) as file:
            text = file.read(_MAX_WHOLE_CHARACTERS + 1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a file that you can read.") from error
    if len(text) > _MAX_WHOLE_CHARACTERS:
        raise InputError(f"{path} has more than {_MAX_WHOLE_CHARACTERS:,} characters. Is it the right file?")
    return text


def suffix_of(path: Path) -> str:
    """The suffix that tells a file's format: in lower case, and without .gz or .zst."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It becomes `path` only if the block ends well."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """A private folder, by default under TMPDIR. It goes when the block ends or this process does, even by kill -9."""
    folder = tempfile.mkdtemp(prefix="strop-", dir=parent)
    command = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r line; command -p rm -rf -- "$0"', folder]
    null = subprocess.DEVNULL
    remover = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True)
    try:
        yield Path(folder)
    finally:
        remover.communicate(b"\n")


def apply_umask(path: Path) -> None:
    """Give the safetensors files at or under a path the mode of any new file. That library writes them as 0600."""
    umask = os.umask(0o077)
    os.umask(umask)
    for file in path.rglob("*.safetensors") if path.is_dir() else [path]:
        with suppress(OSError):  # some volumes have no modes
            if not file.is_symlink():
                file.chmod(0o666 & ~umask)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one where the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document).encode()).hexdigest()


def write_checked_json(path: Path, document: dict[str, Any]) -> None:
    write_json(path, document | {"checksum": _checksum(document)})


def read_checked_json(path: Path) -> dict[str, Any]:
    """Read what `write_checked_json` wrote. Empty if it is missing, damaged or differs from its checksum."""
    document = read_json_or_empty(path)
    stored = document.pop("checksum", None)
    return document if stored in (None, _checksum(document)) else {}


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_own_card(file: Path) -> bool:
    return file.name == CARD and f"- {CARD_TAG}".encode() in file.read_bytes().splitlines()


def sha256(path: Path) -> str:
    """The digest of a file, or of the names and contents of a folder's files. A model card is there to be edited."""
    if path.is_dir():
        files = (file for file in sorted(path.iterdir()) if file.is_file() and not _is_own_card(file))
        listing = "".join(f"{sha256(file)}  {file.name}\n" for file in files)
        return hashlib.sha256(listing.encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digests(paths: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each file, by its absolute path."""
    return {str(path.absolute()): sha256(path) for path in paths}
