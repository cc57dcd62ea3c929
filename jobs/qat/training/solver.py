"""The values of a block's matrices, in closed form, one after another.

Each matrix is first solved by ridge regression to give the teacher's output from the student's own, imperfect input,
so it also repairs what earlier matrices lost, as in Quantization Error Propagation (Arai and Ichikawa, 2025). As much
of that change is kept as helps on the validation rows. Then the matrix is rounded with error feedback.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from jobs.qat.batches import Batch, States
from jobs.qat.gguf import codecs
from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.layout import Slot
from jobs.qat.models import Student
from jobs.qat.network import Linear, Network, ReachedError, Weights
from jobs.qat.training.descent import descend
from jobs.qat.training.rounding import (
    Matrix,
    add_outer_products,
    damped,
    damped_fisher,
    damped_hessian,
    round_with_feedback,
    symmetric,
)
from jobs.qat.training.sensitivity import Sensitivity
from jobs.qat.training.setup import Training
from shared.model.devices import tf32, upload
from shared.training.distributed import all_reduce_sum, broadcast, get_rank, world_size

_RIDGE = 0.05  # pulls the solution towards known weights where the tokens say little; more so when they are few
_TABLE_DAMPING = 0.1  # each row is used on other states than the mean
_TABLE_WEIGHTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**28}


@dataclass(frozen=True)
class Stage:
    """The parameters of a block that share one input."""

    parameters: list[str]
    later: list[str]  # those that the block uses afterwards
    gain: float  # the factor with which its output is added to the residual stream; 0 where it is not


def _run(
    network: Network, layer: int, weights: Weights, hidden: Tensor, stage: Stage, output: Tensor | None = None
) -> tuple[list[tuple[int, Tensor]], Tensor]:
    """The stage's inputs by expert, and the residual stream after it, which is the block's output with no later stage.

    `output` takes the place of the stage's own. A single matrix that does not add to the stream ends the run.
    """
    inputs = []

    def hook(parameter: str, expert: int, x: Tensor, linear: Linear) -> Tensor:
        if parameter in stage.later:
            return x.new_zeros((*x.shape[:-1], weights[parameter].shape[-2]))
        if parameter == stage.parameters[0]:
            inputs.append((expert, x.flatten(0, -2).float()))
            if output is not None:
                return output.view(*x.shape[:-1], -1)
            if not stage.gain and weights[parameter].ndim == 2:
                raise ReachedError
        return linear(x)

    with suppress(ReachedError):
        hidden = network.run_block(layer, weights, hidden, hook)
    return inputs, hidden


def find_stages(network: Network, layer: int, weights: Weights) -> list[Stage]:
    """Run the block on a few random states, to see the order of its matrices and which add to the residual stream."""
    generator = torch.Generator().manual_seed(0)
    hidden, change = torch.randn(2, 1, 4, network.config.hidden_size, generator=generator).to(network.compute.device)
    inputs: dict[str, Tensor] = {}

    def record(parameter: str, _: int, x: Tensor, linear: Linear) -> Tensor:
        inputs.setdefault(parameter, x)
        return linear(x)

    network.run_block(layer, weights, hidden, record)
    stages, later = [], list(inputs)
    while later:
        parameters = [name for name in later if inputs[name] is inputs[later[0]]]
        later = [name for name in later if name not in parameters]
        stage = Stage(parameters, later, 0.0)
        if len(parameters) == 1 and weights[parameters[0]].shape[:-1] == hidden.shape[-1:]:
            changed, plain = (_run(network, layer, weights, hidden, stage, each)[1] for each in (change, 0 * change))
            gain = ((changed - plain) * change).sum() / change.square().sum()
            if (changed - plain - gain * change).norm() < 1e-3 * (gain * change).norm():
                stage = Stage(parameters, later, gain.item())
        stages.append(stage)
    return stages


@dataclass(frozen=True)
class _Moments:
    """Weighted sums over tokens, for the student's input x to a stage."""

    hessian: Tensor  # x x^T, for each expert if there are any
    missing: Tensor  # d x^T, where d is what the student lacks: in the stream after the stage, or else in x
    tokens: Tensor


def _moments(
    stage: Stage,
    student: States,
    teacher: States,
    targets: States,
    weights: Sequence[Weights],
    batches: Collection[Batch],
) -> _Moments:
    """`student` and `teacher` stand before the layer, and `targets` are the teacher's states after it."""
    layer, matrix = student.layer, weights[0][stage.parameters[0]]
    *experts, rows, width = matrix.shape
    zeros = torch.zeros((), device=matrix.device).new_zeros
    hessian, tokens = zeros((*experts, width, width)), zeros((*experts, 1))
    missing = zeros(0 if experts else (rows if stage.gain else width, width))
    for batch in batches:
        inputs, stream = _run(student.network, layer, weights[0], student[batch], stage)
        if experts:  # the two networks route differently, so nothing of the teacher's is comparable
            for expert, x in inputs:
                add_outer_products(hessian[expert], x)
                tokens[expert] += len(x)
            continue
        [(_, x)], importance = inputs, upload(batch.mask, matrix.device)
        tokens += importance.sum()
        if rows == stream.shape[-1] and len(stage.parameters) == 1:
            # Errors count relative to the stream, which at an attention sink is a thousand times as large.
            sizes = torch.maximum(*(each[batch].square().sum(-1) for each in (teacher, targets)))
            importance = importance / sizes.clamp_min(1e-12)
        if stage.gain and not stage.later:
            difference = (targets[batch] - stream) / stage.gain
        else:
            [(_, wanted_x)], wanted_stream = _run(teacher.network, layer, weights[1], teacher[batch], stage)
            difference = (wanted_stream - stream) / stage.gain if stage.gain else wanted_x - x
        add_outer_products(hessian, x, importance.view(-1, 1))
        with tf32(x.device):
            missing.addmm_((difference.flatten(0, -2) * importance.view(-1, 1)).T, x)
    all_reduce_sum(symmetric(hessian), tokens, *([] if experts else [missing]))
    return _Moments(hessian, missing, tokens)


@torch.no_grad()
def solve_block(
    training: Training,
    slots: list[Slot],
    sensitivity: Sensitivity,
    student_states: States,
    teacher_states: States,
    targets: States,
    keep_codes: bool,
) -> dict[str, Tensor]:
    """Round these matrices of a block, update the student, and return their latents.

    With `keep_codes`, the student's present weights are the starting point, and only single codes are flipped.
    """
    student, teacher, layer = training.student, training.teacher, student_states.layer
    teacher_weights = teacher.block(layer)
    latents = {slot.name: codecs.unpack(student.packed(slot.name)).codes.float() for slot in slots}
    for stage in find_stages(teacher, layer, teacher_weights):
        own = [slot for slot in slots if slot.parameter in stage.parameters]
        if not own:
            continue
        states = student_states, teacher_states, targets, (student.block(layer), teacher_weights)
        moments, validation = (_moments(stage, *states, each) for each in (training.block_batches, training.validation))
        local = own[get_rank() :: world_size()]
        matrices = [_solved(training, slot, stage, sensitivity, moments, validation, keep_codes) for slot in local]
        rounded = [matrix.start for matrix in matrices] if keep_codes else round_with_feedback(matrices)
        for slot, packed in zip(local, rounded, strict=True):
            latents[slot.name] = _store(student, slot, matrices.pop(0), packed)
        # One rank rounds each matrix: a difference in the last bit would give the others other codes.
        for number, slot in enumerate(own):
            data = student.packed(slot.name).data.clone()
            broadcast(number % world_size(), latents[slot.name], data)
            student.update({slot.name: data})
    return latents


def _solved(
    training: Training,
    slot: Slot,
    stage: Stage,
    sensitivity: Sensitivity,
    moments: _Moments,
    validation: _Moments,
    keep_codes: bool,
) -> Matrix:
    """The weight to round, with what its errors cost, in the file's basis."""
    original, present = training.teacher.rows(training.teacher.slots[slot.name]), training.student.rows(slot)
    weight, fisher = present if keep_codes else original, None
    if not slot.experts:
        fisher = damped_fisher(sensitivity.matrices[slot.name].to(weight.device))
        weight = weight + _correction(slot, stage, weight, original, present, fisher, moments, validation)
    hessian = _in_file_basis(slot, damped_hessian(moments.hessian, moments.tokens))
    return Matrix(slot.to_file(weight), hessian, fisher, training.student.packed(slot.name))


def _correction(
    slot: Slot,
    stage: Stage,
    prior: Tensor,
    original: Tensor,
    present: Tensor,
    fisher: Tensor,
    moments: _Moments,
    validation: _Moments,
) -> Tensor:
    """The regression's change to `prior`, times the share of it that is best on the validation rows."""

    def residual(sums: _Moments) -> Tensor:
        """The sum of (wanted output - prior x) x^T."""
        if stage.gain:
            return slot.own_outputs(sums.missing.T).T + (present - prior) @ sums.hessian
        return original @ sums.missing + (0 if prior is original else (original - prior) @ sums.hessian)

    pull = (len(moments.hessian) / moments.tokens).clamp_min(_RIDGE)
    change = torch.cholesky_solve(residual(moments).T, torch.linalg.cholesky(damped(moments.hessian, pull))).T
    weighted = fisher @ change
    share = (weighted * residual(validation)).sum() / (weighted @ validation.hessian * change).sum()
    return share.nan_to_num(0).clamp(0, 1) * change


def _store(student: Student, slot: Slot, matrix: Matrix, packed: Packed) -> Tensor:
    """Finish a ternary matrix by single flips, update the student, and return the latents."""
    rounded = codecs.unpack(packed)
    latents = rounded.codes.float()
    if packed.type.ternary and matrix.output_fisher is not None:
        latents = descend(rounded, matrix.weight, matrix.input_hessian, matrix.output_fisher)
        packed = codecs.with_codes(packed, latents.round())
    student.update({slot.name: packed.data})
    return latents.contiguous()


def _in_file_basis(slot: Slot, input_hessian: Tensor) -> Tensor:
    return slot.inputs_to_file(slot.inputs_to_file(input_hessian).mT)


@torch.no_grad()
def solve_table(student: Student, teacher: Network, slot: Slot, statistics: dict[str, Tensor]) -> Tensor:
    """The bytes of the embedding or the head, with feedback along each row."""
    origin, packed = teacher.slots.get(slot.name, teacher.head_slot), student.packed(slot.name)
    input_hessian = statistics[f"hessian/{origin.name}"].to(packed.data.device)
    input_hessian = _in_file_basis(slot, damped(input_hessian, _TABLE_DAMPING))
    parts = []
    for rows in codecs.row_chunks(slot.shape, _TABLE_WEIGHTS_AT_ONCE[packed.data.device.type]):
        weight = slot.to_file(teacher.rows(origin, rows))
        parts.append(round_with_feedback([Matrix(weight, input_hessian, None, packed.rows(rows))])[0].data)
    broadcast(0, data := torch.cat(parts))
    return data
