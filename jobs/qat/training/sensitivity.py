"""What an error in a block's output, or in one of its matrices, costs in KL, to second order.

One backward pass through the teacher, a block at a time, carries gradients that are sampled from its own softmax.
Their second moments are Fisher matrices, like the output factor of K-FAC (Martens and Grosse, 2015). With them the
bits go to the directions that later layers read, and not to those that are merely large.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from jobs.qat.batches import Batch, States
from jobs.qat.gguf.layout import Slot
from jobs.qat.gguf.rotation import EMBEDDING
from jobs.qat.network import Hook, Linear, Network
from jobs.qat.training.prices import Curvature
from jobs.qat.training.rounding import add_outer_products, symmetric
from jobs.qat.training.setup import Training
from shared.logs import track
from shared.model.devices import upload
from shared.model.losses import logit_chunks
from shared.run.checkpoints import load_checkpoint, save_checkpoint
from shared.training.distributed import all_reduce_sum, any_rank

LARGEST_SAVED = 2**28  # bytes of a block's Fisher matrices; larger ones are measured again from the saved gradients

Calls = list[tuple[str, int, Tensor, Tensor]]  # each linear call's parameter, expert, input and output


@dataclass(frozen=True)
class Sensitivity:
    fisher: Tensor  # of the block's output, for errors relative to the norm of the teacher's state
    prompt_weight: Tensor  # what a prompt token's error costs there, against 1 for a scored token
    matrices: dict[str, Tensor]  # the Fisher matrix of each matrix's outputs, up to a factor

    def token_weights(self, batch: Batch) -> Tensor:
        weights = upload(batch.mask, self.fisher.device).flatten() * self.prompt_weight
        return weights.index_fill_(0, upload(batch.scored, weights.device), 1.0)


def measure_teacher(training: Training) -> dict[str, Tensor]:
    """Return `imatrix/`, `prices/` and the tables' `hessian/` by tensor, and cache each block's sensitivity."""
    if not training.plan.layers:
        return {}
    saved = training.saved("statistics")
    layers = itertools.dropwhile(lambda layer: training.saved(f"layer-{layer}"), training.plan.layers)
    [lacks_some] = any_rank(not all(load_checkpoint(training.cache_file(f"fisher-{layer}")) for layer in list(layers)))
    if saved and not lacks_some:
        return saved[0]
    statistics = _sweep(training)
    if saved:  # the types were chosen by those
        return saved[0]
    training.save("statistics", statistics)
    return statistics


def _sweep(training: Training) -> dict[str, Tensor]:
    teacher, plan, batches = training.teacher, training.plan, training.probed_batches
    tables = [slot for slot in teacher.layer_slots(None, "table") if slot.name in plan.fresh]
    first = 0 if tables or plan.budget else plan.layers[0]
    states, inputs, statistics = States(teacher, batches, training.run.cache), {}, dict[str, Tensor]()
    for layer in track(range(teacher.depth), "Measuring the inputs"):
        if layer >= first:
            inputs[layer] = states.fork(batches)
        statistics |= _advance_with_imatrix(states)

    head = Curvature(teacher.head_slot, teacher.compute.device, two_sided=False, priced=True)
    generator = torch.Generator(teacher.compute.device).manual_seed(training.settings.seed)
    for batch in track(batches, "Sampling gradients"):  # from here on, `states` holds the gradients
        states[batch] = _probe_head(teacher, batch, states[batch], generator, head)
    teacher.release_head()
    tokens = sum(batch.answer_tokens for batch in batches)
    for layer in track(range(teacher.depth - 1, first - 1, -1), "Measuring sensitivity"):
        gradients = {batch: states[batch].clone() for batch in batches}
        slots = teacher.layer_slots(layer, "matrix")
        is_small = sum(4 * slot.shape[-2] ** 2 for slot in slots) <= LARGEST_SAVED
        is_measured = plan.budget or (layer in plan.layers and is_small)
        curvatures = _curvatures(teacher, slots if is_measured else [], priced=bool(plan.budget))
        sensitivity = _measure_block(inputs.pop(layer), gradients, curvatures, carried=states)
        for slot in slots if plan.budget else ():
            statistics[f"prices/{slot.name}"] = curvatures[slot.name].prices(teacher) / tokens
        if layer in plan.layers:
            own = {"fisher": sensitivity.fisher, "prompt_weight": sensitivity.prompt_weight} | sensitivity.matrices
            if not is_small:
                own = {str(number): each.bfloat16() for number, each in enumerate(gradients.values())}
            save_checkpoint(training.cache_file(f"fisher-{layer}"), own)
        teacher.release_blocks(layer)

    for slot in teacher.layer_slots(None, "table") if tables or plan.budget else ():
        table = head if slot is teacher.head_slot else Curvature(slot, teacher.compute.device, False, priced=True)
        for batch in batches if slot.name == EMBEDDING else ():
            scale = teacher.embed(batch.ids).norm() / teacher.rows(slot, batch.ids.flatten()).norm()
            table.add_look_ups(scale * states[batch].flatten(0, 1))
        table.finish()
        statistics |= {f"hessian/{slot.name}": table.hessian[0], f"prices/{slot.name}": table.prices(teacher) / tokens}
    return {name: tensor.cpu() for name, tensor in statistics.items()}


def _advance_with_imatrix(states: States) -> dict[str, Tensor]:
    """Advance by a layer, and return each matrix's importance: its inputs' mean squares [experts or 1, width]."""
    slots, device = states.network.layer_slots(states.layer, "matrix"), states.network.compute.device
    # The last column counts the tokens.
    sums = {slot.parameter: torch.zeros(slot.experts or 1, slot.width + 1, device=device) for slot in slots}

    def add(batch: Batch, parameter: str, expert: int, x: Tensor, linear: Linear) -> Tensor:
        squares = torch.nn.functional.pad(x.flatten(0, -2).float().square(), (0, 1), value=1)
        is_token = upload(batch.mask, device).view(-1, 1) if len(sums[parameter]) == 1 else 1
        sums[parameter][expert] += (squares * is_token).sum(0)
        return linear(x)

    states.advance_to(states.layer + 1, lambda batch: partial(add, batch))
    all_reduce_sum(*sums.values())
    means = {name: (each[:, :-1] / each[:, -1:]).nan_to_num(1) for name, each in sums.items()}
    return {f"imatrix/{slot.name}": slot.inputs_to_file(means[slot.parameter]).clone() for slot in slots}


def _recording(calls: Calls) -> Hook:
    def record(parameter: str, expert: int, x: Tensor, linear: Linear) -> Tensor:
        calls.append((parameter, expert, x.detach(), linear(x)))
        return calls[-1][-1]

    return record


def _probe_head(teacher: Network, batch: Batch, final: Tensor, generator: torch.Generator, head: Curvature) -> Tensor:
    """A random gradient at the last layer's output. At the logits, its covariance is diag(p) - p p^T."""
    gradient, scored, done = torch.zeros_like(final), upload(batch.scored, final.device), 0
    for is_local in (batch.is_local[chunk] for chunk in logit_chunks(batch.answer_tokens, teacher.head)):
        # Drawn for the whole batch, so that a token gets the same noise however many ranks there are.
        noise = torch.rand(len(is_local), len(teacher.head), generator=generator, device=final.device)
        positions = scored[done : done + int(is_local.sum())]
        done += len(positions)
        if not len(positions):
            continue
        calls: Calls = []
        hidden = final.flatten(0, 1)[positions].requires_grad_()
        logits = teacher.logits(hidden, hook=_recording(calls))
        probs = logits.detach().softmax(-1)
        noise = noise if is_local.all() else noise[upload(is_local.nonzero()[:, 0], final.device)]
        noise.sub_(0.5).mul_((12 * probs).sqrt_())  # uniform noise is cheaper than normal, and only its variance counts
        noise.sub_(probs.mul_(noise.sum(-1, keepdim=True)))
        gradient.flatten(0, 1)[positions], at_head = torch.autograd.grad(logits, [hidden, calls[0][-1]], noise)
        head.add(calls[0][2][0].float(), at_head[0].float())
    return gradient


def _curvatures(teacher: Network, slots: Sequence[Slot], priced: bool) -> dict[str, Curvature]:
    return {slot.name: Curvature(slot, teacher.compute.device, not slot.experts, priced) for slot in slots}


def block_sensitivity(training: Training, teacher_states: States) -> Sensitivity:
    """Of the block that the states stand before."""
    teacher, layer = training.teacher, teacher_states.layer
    saved = load_checkpoint(training.cache_file(f"fisher-{layer}"))
    assert saved
    if "fisher" in saved[0]:
        tensors = {name: tensor.to(teacher.compute.device) for name, tensor in saved[0].items()}
        return Sensitivity(tensors.pop("fisher"), tensors.pop("prompt_weight"), tensors)
    gradients = {batch: saved[0][str(number)] for number, batch in enumerate(training.probed_batches)}
    return _measure_block(teacher_states, gradients, _curvatures(teacher, teacher.layer_slots(layer, "matrix"), False))


def _measure_block(
    inputs: States, gradients: dict[Batch, Tensor], curvatures: dict[str, Curvature], carried: States | None = None
) -> Sensitivity:
    """Carry the gradients at a block's output back through it: into `curvatures`, and at its input into `carried`."""
    teacher, layer, device = inputs.network, inputs.layer, inputs.network.compute.device
    weights, by_parameter = teacher.block(layer), defaultdict(list)
    for curvature in curvatures.values():
        by_parameter[curvature.slot.parameter].append(curvature)
    fisher = torch.zeros(teacher.config.hidden_size, teacher.config.hidden_size, device=device)
    scored_energy = fisher.new_zeros(())
    for batch, stored in gradients.items():
        calls: Calls = []
        hidden, gradient = inputs[batch].clone().requires_grad_(), upload(stored, device).float()
        result = teacher.run_block(layer, weights, hidden, _recording(calls) if curvatures else None)
        at_input, *inner = torch.autograd.grad(result, [hidden, *(call[-1] for call in calls)], gradient)
        if carried:
            carried[batch] = at_input
        for (parameter, expert, x, _), at_output in zip(calls, inner, strict=True):
            for curvature in by_parameter[parameter]:
                own = curvature.slot.own_outputs(at_output).flatten(0, -2).float()
                curvature.add(x.flatten(0, -2).float(), own, expert, hidden.shape[1])
        relative = gradient * result.detach().norm(dim=-1, keepdim=True)
        scored_energy += batch.at_scored(relative).square().sum()
        add_outer_products(fisher, relative[:, 1:].flatten(0, 1))  # position 0 is an attention sink

    all_reduce_sum(symmetric(fisher), scored_energy)
    for curvature in curvatures.values():
        curvature.finish()
    scored = sum(batch.answer_tokens for batch in gradients)
    prompt = max(1, sum(batch.tokens for batch in gradients) - scored)
    total, scored_mean = fisher.trace().clamp_min(1e-30), scored_energy.clamp_min(1e-30) / scored
    prompt_weight = ((total - scored_energy) / prompt / scored_mean).clamp(0.1, 1)
    matrices = {name: each.fisher for name, each in curvatures.items() if each.fisher.numel()}
    return Sensitivity(fisher * (scored_mean / total), prompt_weight, matrices)
