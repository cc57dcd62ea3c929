"""Writing a planned file from a network's weights, each tensor plainly rounded."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from jobs.qat.gguf import codecs, container, merged
from jobs.qat.gguf.conversion import converted_bytes
from jobs.qat.gguf.layout import Slot
from jobs.qat.gguf.types import TensorType
from jobs.qat.network import Network
from jobs.qat.plan import Plan


def write_start(plan: Plan, origin: Network, path: Path) -> None:
    """`origin` is the student if there is one, else the teacher."""
    rotation = plan.rotation.to(origin.compute.device) if plan.rotation else None

    def from_origin(slot: Slot, kind: TensorType) -> Iterator[Tensor]:
        for rows in codecs.row_chunks(slot.shape) if slot.role == "table" else [slice(None)]:
            yield codecs.encode(slot.rotated_by(rotation).to_file(origin.rows(slot, rows)), kind).data

    def produce(name: str) -> Iterator[Tensor]:
        kind, parts = plan.specs[name].type, merged.parts_of(name)
        if plan.student and parts[0] not in plan.fresh:
            yield from converted_bytes(plan.student.tensors[name], kind)
        elif name in plan.layout.constants:
            yield codecs.encode(plan.layout.constants[name], kind).data
        else:
            for part in parts:
                yield from from_origin(origin.slots[part], kind)

    container.write(path, plan.metadata, plan.specs, produce, plan.student.version if plan.student else 3)
