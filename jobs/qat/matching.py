"""Refusing a student that is not a version of the teacher."""

import math
from collections.abc import Iterator

from jobs.qat.gguf import merged
from jobs.qat.gguf.container import Gguf
from jobs.qat.gguf.layout import Slot
from jobs.qat.gguf.metadata import ROPE_FACTORS, hyperparameters
from jobs.qat.gguf.rotation import EMBEDDING, HEAD
from jobs.qat.gguf.vocabulary import TOKENS
from shared.errors import InputError
from shared.models import ModelSource

_FREE_TO_DIFFER = ("context_length", "rope.dimension_sections")


def check_match(student: Gguf, teacher: ModelSource, slots: dict[str, Slot]) -> None:
    if difference := next(_differences(student, teacher, slots), None):
        raise InputError(
            f"--student {student.path} does not match --model {teacher.name}: {difference}. "
            "Give --model the full-precision model that the student was made from."
        )


def _differences(student: Gguf, teacher: ModelSource, slots: dict[str, Slot]) -> Iterator[str]:
    wanted = hyperparameters(teacher.config)
    architecture, depth = wanted["general.architecture"], teacher.config.num_hidden_layers
    # Multi-token-prediction blocks follow the last layer. They are carried along untouched.
    spare = student.get(f"{architecture}.nextn_predict_layers")
    spare = max(spare, 0) if type(spare) is int else 0
    wanted[f"{architecture}.block_count"] += spare
    wanted.setdefault(scaling := f"{architecture}.rope.scaling.type", "none")
    for key, value in wanted.items():
        required = key in ("general.architecture", scaling)
        found = student.get(key, "none" if required else value)
        close = isinstance(found, float) and isinstance(value, float) and math.isclose(found, value, rel_tol=1e-5)
        if found != value and not close and not key.endswith(_FREE_TO_DIFFER):
            yield f"its {key} is {found!s:.40}, and the teacher's is {value}"

    tensors = merged.split(student.tensors, slots)
    shapes = {name: slot.file_shape for name, slot in slots.items()} | {HEAD: slots[EMBEDDING].shape}
    for name, shape in shapes.items():
        if name not in tensors and name != HEAD:
            yield f"it has no {name}"
        if name in tensors and tensors[name].shape != shape:
            yield f"its {name} has the shape {tensors[name].shape}, and the teacher's {shape}"
    for name in tensors.keys() - shapes.keys() - {ROPE_FACTORS}:
        if not any(name.startswith(f"blk.{layer}.") for layer in range(depth, depth + min(spare, 64))):
            yield f"it has {name}, and the teacher has nothing like it"

    tokens = student.get(TOKENS)
    if isinstance(tokens, list) and teacher.tokenizer is not None:
        added = teacher.tokenizer.added_tokens_decoder  # converters respell these
        for token, index in teacher.tokenizer.get_vocab().items():
            if index not in added and tokens[index : index + 1] != [token]:
                yield f"its token {index} is not the teacher's {token!r}"
