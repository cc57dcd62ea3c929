"""Refusing a --student that was not made from --model. The generators here yield each difference in words."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jobs.qat.gguf import codecs, merged
from jobs.qat.gguf.container import Gguf
from jobs.qat.gguf.layout import Layout, Slot
from jobs.qat.gguf.rotation import EMBEDDING, HEAD
from jobs.qat.gguf.types import BF16, F16, F32, Q8_0
from jobs.qat.models import Student, Teacher, has_own_yarn
from jobs.qat.settings import spaced_layers
from shared.engines.gguf.vocabulary import TOKENS
from shared.errors import InputError
from shared.model.loading import ModelSource

TEACHER_SAMPLE = "strop.teacher_sample"
_FREE_TO_DIFFER = ("context_length", "rope.dimension_sections")
_SAMPLED_WEIGHTS, _COMPARED_ROWS, _CORRELATED_LAYERS = 8, 256, 4
_BF16_ROUNDING = 2**-8  # of a weight's size: the same teacher may be saved in another precision
_Q8_0_ROUNDING = 0.57 / 127  # of a block's largest weight: half a step, and the error of its fp16 scale
_OUTLIER_SHARE = 0.002
# Ternary rounding keeps a correlation of about 0.9, and an unrelated matrix has none.
_LEAST_CORRELATION = 0.1


def cut_vocabulary(teacher: ModelSource, student: Gguf) -> None:
    """End the teacher's vocabulary with the student's, if the rows that this lacks are only padding."""
    rows = student.tensors[EMBEDDING].shape[0] if EMBEDDING in student.tensors else math.inf
    used = max(teacher.tokenizer.get_vocab().values()) if teacher.tokenizer is not None else 0
    if max([used, *teacher.stop_ids]) < rows < teacher.config.vocab_size:
        teacher.config.vocab_size = rows


def check_match(student: Gguf, teacher: ModelSource, layout: Layout) -> None:
    """Refuse a student whose hyperparameters, shapes or tokens differ. It reads no weights."""
    _refuse(student, teacher.name, _header_differences(student, teacher, layout))


def check_same_weights(student: Student, teacher: Teacher, teacher_name: str) -> None:
    _refuse(student.file, teacher_name, _weight_differences(student, teacher))


def _refuse(student: Gguf, teacher_name: str, differences: Iterator[str]) -> None:
    difference = next(differences, None)
    if difference:
        raise InputError(
            f"--student {student.path} does not match --model {teacher_name}: {difference}. "
            "Give --model the full-precision model that the student was made from."
        )


def sample_weights(teacher: Teacher) -> list[float]:
    """The first few weights of each matrix. In a file that is all ternary, only these tell fine-tunes apart."""
    slots = (slot for slot in teacher.slots.values() if slot.role == "matrix")
    return torch.cat([teacher.parameter_rows(slot)[0, :_SAMPLED_WEIGHTS].float() for slot in slots]).tolist()


def _differ(stored: Tensor, wanted: Tensor, rounding: Tensor | float = 0) -> bool:
    """Whether more than a few values lie further apart than rounding puts them."""
    apart = (stored - wanted).abs() > 1.01 * _BF16_ROUNDING * wanted.abs() + rounding + 1e-7
    return bool(apart.float().mean() > _OUTLIER_SHARE)


def _weight_differences(student: Student, teacher: Teacher) -> Iterator[str]:
    """What was never trained must be the teacher's up to rounding, and what was must still resemble it."""
    sample, wanted = student.file.get(TEACHER_SAMPLE), sample_weights(teacher)
    has_sample = isinstance(sample, list) and len(sample) == len(wanted) and all(type(each) is float for each in sample)
    if not has_sample:
        slots = [slot for name, slot in student.slots.items() if name in teacher.slots]
        trained = {slot.layer for slot in slots if student.tensors[slot.name].type.ternary}
        for slot in slots:
            untrained = slot.role == "table" or (slot.layer not in (None, *trained) and slot.role != "other")
            if untrained and _was_rounded_from_other_weights(student, teacher, slot):
                yield f"its {slot.name} was rounded from other weights"
    elif _differ(torch.tensor(sample), torch.tensor(wanted)):
        yield f"it was made from {student.file.get('general.name')!s:.80}, which had other weights"

    layers = spaced_layers(student.depth, _CORRELATED_LAYERS)
    matrices = (student.layer_slots(layer, "matrix")[-1] for layer in layers)
    pairs = (torch.stack([student.rows(slot), teacher.rows(teacher.slots[slot.name])]) for slot in matrices)
    correlation = max(torch.corrcoef(pair.flatten(1))[0, 1].item() for pair in pairs)
    if not correlation >= _LEAST_CORRELATION:  # or NaN
        yield f"its matrices have a correlation of {correlation:.2f} with the teacher's"


def _was_rounded_from_other_weights(student: Student, teacher: Teacher, slot: Slot) -> bool:
    """Compare a sample of the tensor's rows. Only types whose rounding error has a tight bound are compared."""
    packed, origin = student.tensors[slot.name], teacher.slots[slot.name]
    if packed.type not in (F32, F16, BF16, Q8_0):
        return False
    if slot.role == "norm":
        return _differ(student.rows(slot), teacher.rows(origin), _BF16_ROUNDING if slot.transform else 0)
    rows = torch.linspace(0, len(packed.data) - 1, min(_COMPARED_ROWS, len(packed.data))).long()
    wanted = slot.inputs_to_file(teacher.rows(origin, rows)).cpu()
    stored = codecs.decode(packed.rows(rows.to(packed.data.device))).cpu()
    if packed.type != Q8_0:
        return _differ(stored, wanted)
    stored, wanted = (each.view(-1, Q8_0.group) for each in (stored, wanted))
    return _differ(stored, wanted, _Q8_0_ROUNDING * stored.abs().amax(1, keepdim=True))


def _header_differences(student: Gguf, teacher: ModelSource, layout: Layout) -> Iterator[str]:
    architecture, depth, slots = layout.architecture, teacher.config.num_hidden_layers, layout.slots
    wanted: dict[str, Any] = {"general.architecture": architecture}
    wanted |= {key: item.data for key, item in layout.metadata.items() if key.startswith(f"{architecture}.")}
    # Multi-token-prediction blocks follow the last layer. They are carried along untouched.
    spare = student.get(f"{architecture}.nextn_predict_layers")
    spare = max(spare, 0) if type(spare) is int else 0
    wanted[f"{architecture}.block_count"] += spare
    scaling = f"{architecture}.rope.scaling.type"
    wanted.setdefault(scaling, "yarn" if has_own_yarn(teacher.config, student) else "none")
    for key, value in wanted.items():
        required = key in ("general.architecture", scaling)
        found = student.get(key, "none" if required else value)
        close = isinstance(found, float) and isinstance(value, float) and math.isclose(found, value, rel_tol=1e-5)
        if found != value and not close and not key.endswith(_FREE_TO_DIFFER):
            yield f"its {key} is {found!s:.40}, and the teacher's is {value}"

    tensors = merged.split(student.tensors, slots)
    shapes = {name: slot.shape for name, slot in slots.items()} | {HEAD: slots[EMBEDDING].shape}
    for name, shape in shapes.items():
        if name not in tensors and name != HEAD:
            yield f"it has no {name}"
        if name in tensors and tensors[name].shape != shape:
            yield f"its {name} has the shape {tensors[name].shape}, and the teacher's {shape}"
    for name, factors in layout.constants.items():
        stored = codecs.decode(tensors[name]) if name in tensors else torch.empty(0)
        if stored.shape != factors.shape or not torch.allclose(stored, factors, rtol=1e-3):
            yield f"it lacks the teacher's RoPE factors, {name}"
    for name in tensors.keys() - shapes.keys() - layout.constants.keys():
        if not any(name.startswith(f"blk.{layer}.") for layer in range(depth, depth + min(spare, 64))):
            yield f"it has {name}, and the teacher has nothing like it"

    tokens = student.get(TOKENS)
    if isinstance(tokens, list) and teacher.tokenizer is not None:
        added = teacher.tokenizer.added_tokens_decoder  # converters rename these
        for token, index in teacher.tokenizer.get_vocab().items():
            if index not in added and tokens[index : index + 1] != [token]:
                yield f"its token {index} is not the teacher's {token!r}"
