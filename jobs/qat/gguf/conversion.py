"""Moving a file's ternary tensors to another ternary type, without changing a value."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from jobs.qat.gguf import codecs, container
from jobs.qat.gguf.container import Gguf, Packed, Spec, Value, value
from jobs.qat.gguf.types import BY_NAME, FILE_TYPES, Q2_0, SUCCESSORS, TensorType


def choose_format(name: str | None, student: Gguf | None) -> TensorType:
    if name:
        return BY_NAME[name]
    kinds = [packed.type for packed in student.tensors.values() if packed.type.ternary] if student else []
    commonest = max(kinds, key=kinds.count, default=Q2_0)
    return SUCCESSORS.get(commonest, commonest)


def converted_specs(student: Gguf, kind: TensorType) -> dict[str, Spec]:
    """The student's tensors, each ternary one in `kind` if that loses nothing."""
    specs = {}
    for name, packed in student.tensors.items():
        new = packed.type
        if new.ternary and new != kind:
            fits = len(packed.shape) == 2 and (new.group >= kind.group or codecs.recode(packed, kind) is not None)
            new = kind if fits else SUCCESSORS.get(new, new)
        specs[name] = Spec(new, packed.shape)
    return specs


def converted_bytes(packed: Packed, kind: TensorType) -> Iterator[Tensor]:
    if kind == packed.type:
        yield packed.data
        return
    for rows in codecs.row_chunks(packed.shape):
        recoded = codecs.recode(packed.rows(rows), kind)
        assert recoded is not None
        yield recoded.data


def with_file_type(metadata: dict[str, Value], kind: TensorType) -> dict[str, Value]:
    return metadata | {"general.file_type": value(FILE_TYPES[kind])}


def write_converted(file: Gguf, kind: TensorType, path: Path) -> None:
    specs = converted_specs(file, kind)
    changed = specs != file.specs
    metadata = with_file_type(file.metadata, kind) if changed else file.metadata
    container.write(
        path, metadata, specs, lambda name: converted_bytes(file.tensors[name], specs[name].type), file.version
    )
