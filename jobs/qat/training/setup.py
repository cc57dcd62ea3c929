"""What the training stages share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from jobs.qat.batches import Batch, first_tokens
from jobs.qat.gguf.layout import Slot
from jobs.qat.models import Student, Teacher
from jobs.qat.plan import Plan
from jobs.qat.settings import QatSettings, spaced_layers
from jobs.qat.training.objective import Objective, teacher_targets
from shared.run.checkpoints import load_checkpoint, save_checkpoint
from shared.run.run import Run
from shared.training.distributed import barrier, check_same_checkpoint, get_rank, world_size


@dataclass
class Training:
    settings: QatSettings
    plan: Plan
    teacher: Teacher
    batches: list[Batch]
    validation: list[Batch]
    run: Run
    student: Student = field(init=False)  # its types may depend on what is measured first

    @cached_property
    def block_batches(self) -> list[Batch]:
        return first_tokens(self.batches, self.settings.block_tokens)

    @cached_property
    def probed_batches(self) -> list[Batch]:
        return first_tokens(self.block_batches, self.settings.sensitivity_tokens)

    @cached_property
    def step_batches(self) -> list[Batch]:
        """One batch for each end-to-end step. Those that the blocks have not seen come first."""
        seen = len(self.block_batches)
        return [self.batches[(seen + step) % len(self.batches)] for step in range(self.settings.steps)]

    @cached_property
    def objective(self) -> Objective:
        settings = self.settings
        taps = spaced_layers(self.teacher.depth, settings.distance_layers if settings.alpha else 1)
        batches = list(dict.fromkeys([*self.validation, *self.step_batches]))
        targets = self.cached("targets", batches, partial(teacher_targets, self.teacher, batches, taps, self.run.cache))
        return Objective(self.teacher, self.student, targets, taps, settings.alpha, settings.recompute)

    def trained_slots(self, *layers: int | None) -> list[Slot]:
        """The matrices and norms of these layers whose values may change. Codebook types stay as ggml wrote them."""
        slots = (slot for slot in self.student.slots.values() if slot.layer in layers and slot.role != "table")
        return [slot for slot in slots if slot.name in self.plan.trained]

    def saved(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        saved = load_checkpoint(self.run.checkpoint / f"{name}.safetensors")
        check_same_checkpoint(saved[1].get("step", 0) if saved else -1)
        return saved

    def save(self, name: str, tensors: dict[str, Tensor], **notes: Any) -> None:
        """All ranks hold the same state, and none goes on or ends before it is on disk."""
        if get_rank() == 0:
            save_checkpoint(self.run.checkpoint / f"{name}.safetensors", tensors, **notes)
        barrier()

    def cache_file(self, name: str) -> Path:
        """A file of this rank's own."""
        part = f"-{get_rank()}-of-{world_size()}" if world_size() > 1 else ""
        return self.run.cache / f"{name}{part}.safetensors"

    def cached(self, name: str, batches: Sequence[Batch], compute: Callable[[], list[Tensor]]) -> dict[Batch, Tensor]:
        """A tensor for each batch, mapped from a file that a resumed run finds again."""
        path = self.cache_file(name)
        if not (saved := load_checkpoint(path)):
            save_checkpoint(path, {str(index): tensor for index, tensor in enumerate(compute())})
            saved = load_checkpoint(path)
        assert saved
        return {batch: saved[0][str(index)] for index, batch in enumerate(batches)}
