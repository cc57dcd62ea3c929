"""The last stage: train the scales and norm gains of all trained layers at once, on the whole model's objective.

This is EfficientQAT's E2E-QP (Chen et al., 2024), with distillation in place of its cross-entropy.
"""

import signal

import torch
from torch import Tensor

from jobs.qat.batches import States
from jobs.qat.gguf import codecs
from jobs.qat.training.best import BestState
from jobs.qat.training.setup import Training
from jobs.qat.training.trainable import Trainable, schedule
from shared.errors import Interrupted, defer_signals
from shared.logs import logger, track
from shared.training.distributed import all_reduce_sum, any_rank

_CHECKPOINT = "end-to-end"


def train_end_to_end(training: Training) -> None:
    """Leave the student with the state that did best on the validation rows, which may be the one it had."""
    student, settings, run, batches = training.student, training.settings, training.run, training.step_batches
    if not batches or not training.plan.layers:
        return
    saved = training.saved(_CHECKPOINT)
    if saved and saved[1]["step"] == len(batches):
        student.update(_section(saved[0], "best"))
        return

    slots = training.trained_slots(*training.plan.layers, None)
    latents = {}
    if settings.end_to_end_code_lr:
        # Latents start in the middle of their code, so that only a steady gradient flips one.
        matrices = (slot.name for slot in slots if slot.role == "matrix")
        latents = {name: codecs.unpack(student.packed(name)).codes for name in matrices}
    trainable = Trainable(student, slots, latents)
    optimizer = trainable.optimizer(settings.lr, settings.end_to_end_code_lr)
    objective = training.objective
    states = States(student, list(objective.targets), run.cache).advance_to(training.plan.layers[0])

    def validate(step: int) -> float:
        loss = objective.mean(training.validation, states, trainable.overrides)
        run.log("validation", step, loss=loss)
        logger.info(f"Step {step}/{len(batches)}: validation loss {loss:.4g}")
        return loss

    if saved:
        # Copied, because on a network file system a mapping does not outlast the file's replacement.
        kept = {name: data.clone() for name, data in _section(saved[0], "best").items()}
        done, best = saved[1]["step"], BestState(kept, saved[1]["history"])
        _restore(optimizer, saved[0])
    else:
        done, best = 0, BestState({}, {"0": validate(0)})
    losses: dict[int, Tensor] = {}  # read only at checkpoints, which spares a device sync in each step
    with defer_signals() as received:
        for step in track(range(done + 1, len(batches) + 1), "End to end"):
            batch = batches[step - 1]
            loss = objective.total(batch, states, trainable.overrides) / batch.answer_tokens
            loss.backward()
            trainable.step(optimizer, schedule(step - 1, len(batches)))
            losses[step] = loss.detach()
            if due := step % settings.validate_every == 0 or step == len(batches):
                best.offer(str(step), validate(step), trainable.packed())
            [stop] = any_rank(bool(received))
            if due or stop:
                all_reduce_sum(*losses.values())
                for logged in list(losses):
                    run.log("end_to_end", logged, loss=losses.pop(logged).item())
                training.save(_CHECKPOINT, _state(optimizer, best), step=step, history=best.history)
            if stop:
                raise Interrupted(received[0] if received else signal.SIGTERM)
    student.update(best.data)


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}


def _state(optimizer: torch.optim.Optimizer, best: BestState) -> dict[str, Tensor]:
    tensors = {f"best/{name}": data for name, data in best.data.items()}
    for index, parameter in enumerate(_parameters(optimizer)):
        tensors[f"value/{index}"] = parameter
        tensors |= {f"{index}/{key}": moment for key, moment in optimizer.state[parameter].items()}
    return tensors


def _restore(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    for index, parameter in enumerate(_parameters(optimizer)):
        parameter.detach().copy_(tensors[f"value/{index}"])
        moments = _section(tensors, str(index))
        optimizer.state[parameter] = {key: moment.to(parameter.device, copy=True) for key, moment in moments.items()}
