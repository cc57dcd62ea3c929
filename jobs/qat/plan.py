"""Deciding what the output file holds."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from jobs.qat.gguf import codecs, container, merged, rotation
from jobs.qat.gguf.container import Gguf, Packed, Spec, Value
from jobs.qat.gguf.conversion import choose_format, converted_specs, with_file_type
from jobs.qat.gguf.converter import find_layout
from jobs.qat.gguf.grids import GRIDS
from jobs.qat.gguf.layout import FINAL_NORM, Layout
from jobs.qat.gguf.rotation import EMBEDDING, HEAD, Rotation
from jobs.qat.gguf.supported import check_supported
from jobs.qat.gguf.types import BY_NAME, F16, F32, PQ2_0, Q2_0, TensorType, candidates
from jobs.qat.settings import QatSettings
from jobs.qat.verify_student import check_match, cut_vocabulary
from shared.errors import InputError
from shared.model.loading import ModelSource
from shared.run.report import human_bytes


@dataclass(frozen=True)
class Plan:
    layers: list[int]
    layout: Layout  # the teacher's
    metadata: dict[str, Value]
    specs: dict[str, Spec]
    fresh: frozenset[str]  # tensors that this run rounds from the teacher's weights
    trained: frozenset[str]  # tensors whose values it may change; both by the names of merged tensors' parts
    budget: int | None = None  # the bytes of the file, where its types are chosen to fit them
    ternary: TensorType | None = None
    student: Gguf | None = None
    rotation: Rotation | None = None

    @property
    def refines_only(self) -> bool:
        """Whether the starting file has the student's very values."""
        return self.student is not None and not self.fresh

    @property
    def was_ternary(self) -> bool:
        """Whether all that is rounded afresh was ternary in the student, in groups that the format cannot hold."""
        tensors = merged.split(self.student.tensors, self.layout.slots) if self.student else {}
        return bool(tensors) and all(tensors[name].type.ternary for name in self.fresh)

    @property
    def keeps_layout(self) -> bool:
        """Whether the starting file is the student, byte for byte."""
        return self.student is not None and self.refines_only and self.specs == self.student.specs

    def with_specs(self, specs: dict[str, Spec]) -> "Plan":
        """The plan once its types are known. Those without a grid keep ggml's values."""
        left = {name for name in self.fresh if specs[name].type not in GRIDS}
        return replace(self, specs=specs, fresh=self.fresh - left, trained=self.trained - left)


def make_plan(settings: QatSettings, source: ModelSource, rotate_by_default: bool = False) -> Plan:
    """Everything that can be refused is refused here, before any weight is read."""
    config = source.config
    if getattr(config, "quantization_config", None):
        raise InputError("--model is a quantised checkpoint. The teacher must be the full-precision one.")
    layers = settings.layer_numbers(config.num_hidden_layers)
    student = container.read(Path(settings.student).expanduser().resolve()) if settings.student else None
    if student:
        cut_vocabulary(source, student)
    layout = find_layout(source, with_vocabulary=not student)
    check_supported(config, layout)
    trained = {name for name, slot in layout.slots.items() if slot.layer in layers and slot.role in ("matrix", "norm")}
    if not student and layers[-1] == config.num_hidden_layers - 1:
        trained |= {FINAL_NORM} & layout.slots.keys()
    if settings.is_ternary:
        if student:
            check_match(student, source, layout)
        return _ternary_plan(settings, layout, layers, trained, student, rotate_by_default)
    if settings.format in ("f16", "bf16", "f32"):
        return Plan(
            [], layout, layout.metadata, uniform_specs(layout, BY_NAME[settings.format]), frozenset(), frozenset()
        )
    if len(layers) == config.num_hidden_layers:
        trained |= {EMBEDDING, HEAD} & layout.slots.keys()
    fresh = frozenset(name for name in trained if layout.slots[name].role != "norm")
    specs = uniform_specs(layout, F16)
    return Plan(layers, layout, layout.metadata, specs, fresh, frozenset(trained), _budget(settings, layout, specs))


def uniform_specs(layout: Layout, kind: TensorType) -> dict[str, Spec]:
    """Every matrix and table in one type."""
    specs = {name: Spec(F32, tuple(tensor.shape)) for name, tensor in layout.constants.items()}
    for name, slot in layout.slots.items():
        specs[name] = Spec(kind if slot.role in ("matrix", "table") else F32, slot.shape)
    return specs


def _budget(settings: QatSettings, layout: Layout, specs: dict[str, Spec]) -> int | None:
    weights = sum(math.prod(shape) for _, shape in specs.values())
    budget = int(settings.bits * weights / 8) if settings.bits else settings.size
    smallest = dict(specs)
    for name, slot in layout.slots.items():
        if slot.role in ("matrix", "table"):
            options = (Spec(kind, slot.shape) for kind in candidates(slot.width, slot.role == "table"))
            smallest[name] = min(options, key=container.tensor_bytes)
    least = container.file_bytes(layout.metadata, smallest)
    if budget is not None and budget < least:
        narrow = " Types under 4.5 bits need widths that are multiples of 256." if least > weights * 3 / 8 else ""
        raise InputError(
            f"A file of {human_bytes(budget)} is too small for this model.{narrow} Give at least --size {least} "
            f"({human_bytes(least)}) or --bits {math.ceil(800 * least / weights) / 100}, or use --format q2_0."
        )
    return budget and int(budget)


def _ternary_plan(
    settings: QatSettings, layout: Layout, layers: list[int], trained: set[str], student: Gguf | None, rotates: bool
) -> Plan:
    kind = choose_format(settings.format, student)
    specs = converted_specs(student, kind) if student else uniform_specs(layout, BY_NAME[settings.rest])
    targets = {name for name in trained if layout.slots[name].role == "matrix"}
    targets |= {EMBEDDING, HEAD} if settings.ternary_embeddings else set()
    fresh = [
        name
        for name, spec in specs.items()
        if merged.parts_of(name)[0] in targets
        and not (student and spec.type == kind and not has_code_3(student.tensors[name]))
    ]
    specs |= {name: Spec(kind, specs[name].shape) for name in fresh}
    _check_widths(specs)

    had = rotation.read_rotation(student) if student else None
    widths = {name: specs[name].shape[-1] for name in fresh}
    rotated = _choose_rotation(settings, rotates, layout.architecture, student, had, widths)
    metadata = dict(student.metadata if student else layout.metadata)
    if not student or specs != student.specs:
        metadata = with_file_type(metadata, kind)
    if rotated and rotated is not had:
        metadata = {key: item for key, item in metadata.items() if not key.startswith(rotation.PREFIX)}
        metadata |= rotated.metadata(has_head=HEAD in specs)
    parts = frozenset(part for name in fresh for part in merged.parts_of(name))
    return Plan(layers, layout, metadata, specs, parts, parts | trained, None, kind, student, rotated)


def _check_widths(specs: dict[str, Spec]) -> None:
    for name, (kind, shape) in specs.items():
        if shape[-1] % kind.group:
            if not kind.ternary:
                mend = "Use --rest f16"
            elif smaller := [other.name.lower() for other in (PQ2_0, Q2_0) if shape[-1] % other.group == 0]:
                mend = f"Use --format {smaller[-1]}"
            else:
                mend = f"No ternary format holds it; choose a model whose widths are multiples of {Q2_0.group}"
            raise InputError(f"{name} is {shape[-1]} wide, and {kind.name} needs a multiple of {kind.group}. {mend}.")


def has_code_3(packed: Packed) -> bool:
    return any(codecs.unpack(packed.rows(rows)).codes.max() > 1 for rows in codecs.row_chunks(packed.shape))


def _choose_rotation(
    settings: QatSettings,
    by_default: bool,
    architecture: str,
    student: Gguf | None,
    had: Rotation | None,
    widths: dict[str, int],
) -> Rotation | None:
    """The student's rotation, extended to the tensors that become ternary, whose widths are given."""
    can_rotate = architecture in rotation.ARCHITECTURES
    if settings.rotate and not can_rotate:
        raise InputError(f"llama.cpp does not load rotated {architecture} files. Leave out --rotate.")
    has_ternary = student and any(packed.type.ternary for packed in student.tensors.values())
    usual = bool(had) or (by_default and can_rotate and not has_ternary)
    if not (usual if settings.rotate is None else settings.rotate):
        return had
    widths = {name: width for name, width in widths.items() if rotation.can_fold(name)}
    if had:
        widths = {name: width for name, width in widths.items() if name not in had.names and width % had.block == 0}
        return had.including(widths, settings.seed) if widths else had
    if not widths.keys() - {EMBEDDING}:
        return None
    return Rotation(rotation.largest_block(widths.values()), {}).including(widths, settings.seed)
