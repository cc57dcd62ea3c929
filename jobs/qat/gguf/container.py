"""Reading and writing the GGUF container.

The `gguf` package's reader raises on Q2_0, PQ2_0 and PTQ1_0, and its writer encodes metadata anew.
Here each value keeps its bytes, so that what was not changed is written back as it came.
"""

import mmap
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from torch import Tensor

from jobs.qat.gguf.types import BY_ID, OLD_Q2_0, Q2_0, TensorType
from shared.errors import InputError
from shared.files import atomic

_MAX_ENTRIES = 2**16  # of metadata keys, and of tensors
_MAX_ARRAY = 2**24
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class Value(NamedTuple):
    """One metadata value, with its encoding (type id first)."""

    data: Any
    raw: bytes


class Spec(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's


@dataclass(frozen=True)
class Packed:
    """A tensor as it is stored: `data` holds one row of bytes for each row of weights."""

    type: TensorType
    shape: tuple[int, ...]
    data: Tensor

    @property
    def spec(self) -> Spec:
        return Spec(self.type, self.shape)

    def rows(self, index: slice | Tensor) -> "Packed":
        data = self.data[index]
        return Packed(self.type, (len(data), self.shape[-1]), data)


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: dict[str, Value]
    tensors: dict[str, Packed]
    version: int = 3

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].data if key in self.metadata else default

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: packed.spec for name, packed in self.tensors.items()}


def value(data: Any) -> Value:
    """Encode a value with the type that llama.cpp expects: u32, f32, bool, string, or an array (of i32)."""
    if not isinstance(data, list):
        kind = GGUFValueType.UINT32 if type(data) is int else GGUFValueType.get_type(data)
        return Value(data, struct.pack("<I", kind) + _encode(kind, [data]))
    kind = GGUFValueType.get_type(data[0]) if data else GGUFValueType.STRING
    return Value(data, struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(data)) + _encode(kind, data))


def _encode(kind: int, items: list[Any]) -> bytes:
    if kind != GGUFValueType.STRING:
        return struct.pack(f"<{len(items)}{_SCALARS[kind]}", *items)
    texts = (item.encode(errors="surrogateescape") for item in items)
    return b"".join(struct.pack("<Q", len(text)) + text for text in texts)


class _Cursor:
    def __init__(self, path: Path, buffer: mmap.mmap) -> None:
        self.path, self.buffer, self.position = path, buffer, 0

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.path} is not a whole GGUF file: {problem}. Download or copy it again.")

    def take(self, size: int) -> bytes:
        if size > len(self.buffer) - self.position:
            self.refuse(f"its header needs {size} bytes at byte {self.position}, past the end of the file")
        self.position += size
        return self.buffer[self.position - size : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            self.refuse(f"its header claims {count} {what}")
        return count

    def text(self) -> str:
        return self.take(self.count("bytes in one string", _MAX_ARRAY * 8)).decode(errors="surrogateescape")

    def items(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _SCALARS:
            self.refuse(f"its header has the value type {kind} at byte {self.position}")
        layout = f"<{count}{_SCALARS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def value(self) -> Value:
        start, kind = self.position, self.number("I")
        if kind == GGUFValueType.ARRAY:
            data = self.items(self.number("I"), self.count("items in one array", _MAX_ARRAY))
        else:
            data = self.items(kind, 1)[0]
        return Value(data, self.buffer[start : self.position])

    def tensor(self) -> tuple[str, Spec, int]:
        name = self.text()
        dims = self.items(GGUFValueType.UINT64, self.count(f"dimensions for {name[:80]}", 4, "I"))
        type_id, offset = self.number("I"), self.number("Q")
        if type_id not in BY_ID:
            raise InputError(f"{self.path}: {name[:80]} has the unknown type {type_id}. Requantise it to Q8_0.")
        if not dims or 0 in dims or dims[0] % BY_ID[type_id].group:
            self.refuse(f"{name[:80]} has the shape {dims}, which {BY_ID[type_id].name} cannot hold")
        return name, Spec(BY_ID[type_id], tuple(reversed(dims))), offset


def read(path: Path) -> Gguf:
    """Parse and validate the header, and map the tensors without loading them."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path} is not a GGUF file: it does not start with 'GGUF'. Name a .gguf file.")
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a .gguf file that you can read.") from error
    cursor = _Cursor(path, buffer)
    cursor.take(4)
    version = cursor.number("I")
    if version not in (2, 3):
        cursor.refuse(f"its version reads {version}, and only little-endian versions 2 and 3 are known")
    tensor_count, key_count = cursor.count("tensors", _MAX_ENTRIES), cursor.count("metadata keys", _MAX_ENTRIES)
    metadata = {cursor.text(): cursor.value() for _ in range(key_count)}
    entries = [cursor.tensor() for _ in range(tensor_count)]
    specs = {name: spec for name, spec, _ in entries}
    if len(metadata) != key_count or len(specs) != tensor_count:
        cursor.refuse("a metadata key or tensor name occurs twice")
    alignment = _alignment(metadata)
    if type(alignment) is not int or not 0 < alignment <= 2**20 or alignment & (alignment - 1):
        cursor.refuse(f"general.alignment is {alignment!r:.40}, not a power of two")

    start = _align(cursor.position, alignment)
    offsets = {name: offset for name, _, offset in entries}
    specs = _settle_type_42(cursor, specs, offsets, alignment, len(buffer) - start)
    everything = torch.frombuffer(buffer, dtype=torch.uint8)
    tensors = {}
    for name, (kind, shape) in specs.items():
        data = everything[start + offsets[name] :][: kind.size(shape)]
        tensors[name] = Packed(kind, shape, data.view(-1, kind.size(shape[-1:])))
    return Gguf(path, metadata, tensors, version)


def _settle_type_42(
    cursor: _Cursor, specs: dict[str, Spec], offsets: dict[str, int], alignment: int, available: int
) -> dict[str, Spec]:
    """Check offsets and length. They are also all that tells Q2_0 from the old 128-wide type with its id."""
    expected, end = _lay_out(specs, alignment)
    if expected == offsets and (end <= available or not specs):
        return specs
    old = {name: Spec(OLD_Q2_0, spec.shape) if spec.type == Q2_0 else spec for name, spec in specs.items()}
    old_offsets, old_end = _lay_out(old, alignment)
    if old_offsets == offsets and all(spec.shape[-1] % spec.type.group == 0 for spec in old.values()):
        # Where both layouts have the same offsets, only an exact length rules out a cut-off Q2_0 file.
        if old_end <= available and (expected != offsets or available <= _align(old_end, alignment)):
            return old
        if expected != offsets:
            expected, end = old_offsets, old_end
    if expected == offsets:
        cursor.refuse(f"it is cut off, {end - available} bytes short")
    name = next(name for name in specs if expected[name] != offsets[name])
    cursor.refuse(f"{name[:80]} starts at {offsets[name]} where {expected[name]} is expected")


def write(
    path: Path,
    metadata: dict[str, Value],
    specs: dict[str, Spec],
    produce: Callable[[str], Iterable[Tensor]],
    version: int = 3,
) -> None:
    """Write a file one tensor at a time. `produce(name)` yields that tensor's bytes, in runs of rows."""
    alignment = _alignment(metadata)
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(_header(metadata, specs, version))
        for name, (kind, shape) in specs.items():
            file.write(bytes(-file.tell() % alignment))
            written = sum(file.write(np.ascontiguousarray(part.cpu().numpy()).data) for part in produce(name))
            assert written == kind.size(shape), name
        file.write(bytes(-file.tell() % alignment))


def _header(metadata: dict[str, Value], specs: dict[str, Spec], version: int) -> bytes:
    offsets, _ = _lay_out(specs, _alignment(metadata))
    parts = [struct.pack("<4sIQQ", b"GGUF", version, len(specs), len(metadata))]
    parts += [_encode(GGUFValueType.STRING, [key]) + item.raw for key, item in metadata.items()]
    for name, (kind, shape) in specs.items():
        parts.append(_encode(GGUFValueType.STRING, [name]))
        parts.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind.id, offsets[name]))
    return b"".join(parts)


def tensor_bytes(spec: Spec, alignment: int = GGUF_DEFAULT_ALIGNMENT) -> int:
    """The room that a tensor takes in a file."""
    return _align(spec.type.size(spec.shape), alignment)


def file_bytes(metadata: dict[str, Value], specs: dict[str, Spec]) -> int:
    alignment = _alignment(metadata)
    header = _align(len(_header(metadata, specs, 3)), alignment)
    return header + sum(tensor_bytes(spec, alignment) for spec in specs.values())


def _alignment(metadata: dict[str, Value]) -> Any:
    return metadata["general.alignment"].data if "general.alignment" in metadata else GGUF_DEFAULT_ALIGNMENT


def _align(position: int, alignment: int) -> int:
    return position + -position % alignment


def _lay_out(specs: dict[str, Spec], alignment: int) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for name, (kind, shape) in specs.items():
        offsets[name] = _align(end, alignment)
        end = offsets[name] + kind.size(shape)
    return offsets, end
