"""The two networks: the teacher, streamed from its safetensors files, and a student, which is a GGUF file."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.qat.gguf import codecs, container, merged
from jobs.qat.gguf.container import Gguf, Packed
from jobs.qat.gguf.layout import Layout, Slot
from jobs.qat.gguf.rotation import EMBEDDING, HEAD, read_rotation
from jobs.qat.network import Linear, Network
from jobs.qat.skeleton import layers_name, module_name
from shared.errors import InputError
from shared.model.devices import Compute, upload
from shared.model.loading import ModelSource, load_model
from shared.model.stock import Activations
from shared.model.weights import StoredWeights

GPU_SHARE = 0.12  # a student whose file fits in this share of the GPU's memory stays there, packed


class Teacher(Network):
    def __init__(self, source: ModelSource, stored: StoredWeights, layout: Layout, compute: Compute) -> None:
        super().__init__(source.config, layout.slots.values(), compute)
        decoder, layers = f"{module_name(self.skeleton, self.skeleton.get_decoder())}.", layers_name(self.skeleton)
        self._mapped = {EMBEDDING: stored.embedding, HEAD: stored.head}
        tensors = stored.tensors
        for slot in filter(lambda slot: slot.role != "table", self.slots.values()):
            name = slot.parameter if slot.layer is None else f"{layers}.{slot.layer}.{slot.parameter}"
            key = f"model.{name.removeprefix(decoder)}" if name.startswith(decoder) else name
            if key not in tensors and slot.experts:  # stored one by one, and transformers stacks them in memory
                tensors = load_model(source.folder, False, dtype="auto").state_dict() | tensors
            found = tensors.get(key)
            if found is None or tuple(found.shape) != slot.parameter_shape:
                raise InputError(
                    f"--model {source.name}: config.json asks for {name} of shape {slot.parameter_shape}, and the "
                    f"weights have {'none' if found is None else tuple(found.shape)}. Use the config that belongs "
                    "to them."
                )
            self._mapped[slot.name] = found

    def stored_dtype(self, slot: Slot) -> torch.dtype:
        return self._mapped[slot.name].dtype

    def parameter_rows(self, slot: Slot) -> Tensor:
        """All of the slot's parameter [rows, width], as it is mapped. A table ends where the vocabulary does."""
        return self._mapped[slot.name][: slot.parameter_shape[0]].reshape(-1, slot.width)

    def rows(self, slot: Slot, index: slice | Tensor = slice(None)) -> Tensor:
        if slot.rows is not None:
            return upload(self.parameter_rows(slot), self.compute.device).index_select(0, slot.rows[index]).float()
        rows = self.parameter_rows(slot)[index.cpu() if isinstance(index, Tensor) else index]
        return upload(rows, self.compute.device).float()

    def exact(self) -> "Teacher":
        """The same teacher in fp32."""
        other = copy.copy(self)
        other.compute = self.compute.exact()
        other.release_head()
        return other

    def activations(self, ids: Tensor) -> Activations:
        """Of one row [tokens], by the steps that training and scoring take."""
        normed = []

        def record(_: str, __: int, x: Tensor, linear: Linear) -> Tensor:
            normed.append(x[0])
            return linear(x)

        logits = self.logits(self.final_states(ids), hook=record)
        return Activations(self.look_up(ids), normed[0], logits)


def has_own_yarn(config: Any, file: Gguf) -> bool:
    """Whether a student stretches the context of a teacher that has no RoPE scaling, as Ternary Bonsai 8B does."""
    prefix, rope = f"{file.get('general.architecture')}.rope.scaling.", getattr(config, "rope_parameters", None) or {}
    factor, original = file.get(prefix + "factor"), file.get(prefix + "original_context_length")
    is_whole = type(factor) is float and factor >= 1 and type(original) is int and original > 0
    return is_whole and file.get(prefix + "type") == "yarn" and rope.get("rope_type") == "default"


def _with_own_yarn(config: Any, file: Gguf) -> Any:
    if not has_own_yarn(config, file):
        return config
    config, prefix = copy.deepcopy(config), f"{file.get('general.architecture')}.rope.scaling."
    factor, original = file.get(prefix + "factor"), file.get(prefix + "original_context_length")
    config.rope_parameters |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    config.max_position_embeddings = int(factor * original)
    return config


class Student(Network):
    """Its tensors stay packed, and are decoded a block at a time."""

    def __init__(self, file: Gguf, config: Any, layout: Layout, compute: Compute) -> None:
        slots = {name: slot for name, slot in layout.slots.items() if name != HEAD}
        if HEAD in file.tensors:
            slots[HEAD] = layout.slots.get(HEAD) or replace(slots[EMBEDDING], name=HEAD)
        rotation = read_rotation(file)
        rotation = rotation and rotation.to(compute.device)
        super().__init__(_with_own_yarn(config, file), (slot.rotated_by(rotation) for slot in slots.values()), compute)
        self.file = file
        self.tensors = merged.split(file.tensors, self.slots)
        if compute.device.type == "cuda":
            room = GPU_SHARE * torch.cuda.get_device_properties(compute.device).total_memory
            if sum(packed.data.numel() for packed in self.tensors.values()) <= room:
                self.tensors = {name: self._on_device(packed) for name, packed in self.tensors.items()}

    def _on_device(self, packed: Packed) -> Packed:
        return replace(packed, data=upload(packed.data, self.compute.device))

    def packed(self, name: str) -> Packed:
        return self._on_device(self.tensors[name])

    def rows(self, slot: Slot, index: slice | Tensor = slice(None)) -> Tensor:
        packed = self.tensors[slot.name]
        rows = packed.rows(upload(index, packed.data.device) if isinstance(index, Tensor) else index)
        return slot.from_file(codecs.decode(self._on_device(rows)))

    def update(self, data: dict[str, Tensor]) -> None:
        """Replace the bytes of some tensors. Types and shapes never change."""
        for name, new in data.items():
            old = self.tensors[name]
            assert new.shape == old.data.shape, name
            self.tensors[name] = replace(old, data=new.to(old.data.device))
        if self.head_slot.name in data:
            self.release_head()

    def write(self, path: Path) -> None:
        container.write(
            path,
            self.file.metadata,
            self.file.specs,
            lambda name: merged.stored_parts(name, self.tensors),
            self.file.version,
        )
