"""Block-wise training: each block learns to turn the student's own input into the teacher's output.

As in EfficientQAT's Block-AP (Chen et al., 2024), codes and scales train together, one block at a time. The loss
differs: it weighs the output's error by a Fisher matrix, so that it is the model's KL to second order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from jobs.qat.batches import Batch, States
from jobs.qat.gguf import codecs
from jobs.qat.network import Weights
from jobs.qat.training.best import BestState, noise_margin
from jobs.qat.training.objective import mean_over_answers
from jobs.qat.training.rounding import damped
from jobs.qat.training.sensitivity import Sensitivity, block_sensitivity
from jobs.qat.training.setup import Training
from jobs.qat.training.solver import solve_block, solve_table
from jobs.qat.training.trainable import Trainable, schedule
from shared.logs import logger, track
from shared.model.devices import tf32
from shared.model.losses import relative_distance

_FISHER_DAMPING = 0.3  # it is measured on few tokens, so no direction is taken to be free


def train_tables(training: Training, statistics: dict[str, Tensor]) -> None:
    """Round the embedding and the head. They come first, because every layer builds on the embedding."""
    student = training.student
    slots = [slot for slot in student.layer_slots(None, "table") if slot.name in training.plan.fresh]
    saved = training.saved("head")
    if saved:
        student.update(saved[0])
    elif slots:
        rounded = {slot.name: solve_table(student, training.teacher, slot, statistics) for slot in slots}
        student.update(rounded)
        training.save("head", rounded)


def train_blocks(training: Training) -> None:
    """Train the planned layers in order. Those that have a checkpoint are loaded."""
    student, run = training.student, training.run
    layers = list(training.plan.layers)
    while layers and (saved := training.saved(f"layer-{layers[0]}")):
        student.update(saved[0])
        layers.pop(0)
    if not layers:
        return
    batches = [*training.block_batches, *training.validation]
    student_states, teacher_states = States(student, batches, run.cache), States(training.teacher, batches, run.cache)
    for layer in layers:
        student_states.advance_to(layer)
        teacher_states.advance_to(layer)
        best, teacher_states = _train_block(training, student_states, teacher_states)
        run.log("block", layer, **best.history)
        training.save(f"layer-{layer}", best.data)
        logger.info(f"Layer {layer}: validation loss " + ", ".join(f"{v:.4g} {k}" for k, v in best.history.items()))


def _train_block(training: Training, student_states: States, teacher_states: States) -> tuple[BestState, States]:
    """Leave the student with the block's best state. Also returns the teacher's states after the block."""
    student, settings, layer = training.student, training.settings, student_states.layer
    slots = training.trained_slots(layer)
    matrices = [slot for slot in slots if slot.role == "matrix"]
    sensitivity = block_sensitivity(training, teacher_states)
    targets = teacher_states.fork(teacher_states.batches).advance_to(layer + 1)
    loss = _BlockLoss(student_states, targets, sensitivity, damped(sensitivity.fisher, _FISHER_DAMPING), settings.alpha)

    # A finished student's later layers have adapted to this one, so there only the whole model can show a gain.
    validation_loss: Callable[[], float] = partial(loss.mean, training.validation)
    margin = 0.0
    if training.plan.refines_only:
        validation_loss = partial(training.objective.mean, training.validation, student_states)
        margin = noise_margin(training.validation)
    start = {slot.name: student.tensors[slot.name].data for slot in slots}
    best = BestState(start, {"start": validation_loss()}, margin)

    latents = {slot.name: codecs.unpack(student.packed(slot.name)).codes for slot in matrices}
    for name in ["initialised"] if training.plan.fresh & start.keys() else ["adjusted", "initialised"]:
        student.update(start)
        made = solve_block(training, matrices, sensitivity, student_states, teacher_states, targets, name == "adjusted")
        if best.offer(name, validation_loss(), {slot.name: student.tensors[slot.name].data for slot in slots}):
            latents = made
        del made
    student.update(best.data)
    sensitivity.matrices.clear()  # gigabytes at 27B, which the optimiser needs next

    steps = training.block_batches * settings.block_epochs
    if steps:
        trainable = Trainable(student, slots, latents)
        optimizer = trainable.optimizer(settings.block_lr, settings.code_lr)
        for step, batch in enumerate(track(steps, f"Layer {layer}")):
            with tf32(student.compute.device):
                (loss.total(batch, student.block(layer, trainable.overrides)) / batch.tokens).backward()
            trainable.step(optimizer, schedule(step, len(steps)))
        student.update(trained := trainable.packed())
        best.offer("trained", validation_loss(), trained)
    student.update(best.data)
    return best, targets


@dataclass(frozen=True)
class _BlockLoss:
    """The objective as one block sees it: the KL to second order, and the distance at its own output."""

    inputs: States
    targets: States
    sensitivity: Sensitivity
    fisher: Tensor
    alpha: float

    def total(self, batch: Batch, weights: Weights) -> Tensor:
        output = self.inputs.network.run_block(self.inputs.layer, weights, self.inputs[batch]).flatten(0, 1)
        target = self.targets[batch].flatten(0, 1)
        error = (output - target) / target.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        each = (error @ self.fisher * error).sum(-1) / 2 + self.alpha * relative_distance(output, target)
        return each @ self.sensitivity.token_weights(batch)

    @torch.no_grad()
    def mean(self, batches: Sequence[Batch]) -> float:
        weights = self.inputs.network.block(self.inputs.layer)
        return mean_over_answers(lambda batch: self.total(batch, weights), batches)
