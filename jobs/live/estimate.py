"""The memory that the trainer needs beside the engine, and what `--dry-run` checks."""

import math

import numpy as np
import torch

from jobs.live.apollo import Apollo
from jobs.live.data import Data
from jobs.live.gradients import KL_SPAN, LOGITS_AT_ONCE, SharedModel
from jobs.live.settings import LiveSettings
from jobs.live.snapshots import digest
from shared.data.examples import Example
from shared.errors import InputError
from shared.logs import logger
from shared.model.devices import Compute, available_memory
from shared.model.loading import ModelSource, empty_model
from shared.model.needs import LIBRARY_BYTES, Needs, add_needs
from shared.run.report import Check, Report, human_bytes

_ENGINE_HOST_BYTES, _FILE_BYTES = 8e9, 12e9  # its processes; and one file of a snapshot or of the saved model
_TOKEN_BYTES = 5
_USUAL_SHARE, _ENGINE_OVERHEAD = 0.4, 1.15  # of a GPU, and of the weights: with its graphs and a small cache


def estimate(settings: LiveSettings, source: ModelSource, data: Data, compute: Compute) -> Report:
    """Log and return the needs. It reads no weights, and counts no watched file."""
    kl = max((len(example.ids) for example in data.kl), default=0)
    config, longest = source.config, max(data.longest, kl if settings.train_context else min(kl, KL_SPAN))
    model = empty_model(config, settings.trust_remote_code)
    lengths = data.train.examples.lengths() if data.train else np.array([longest])
    guard = sum(len(example.ids) for example in data.guard)
    # In forward passes: an update's gradient, and its batch and the guard set in the trainer and in the server.
    tokens = settings.total_steps(len(lengths)) * (5 * settings.batch_size * float(lengths.mean()) + 3 * kl + 2 * guard)
    weights = (4 if settings.dtype == "fp32" else 2) * model.num_parameters()
    state = Apollo(dict(model.named_parameters()), settings).nbytes

    def needs(where: Compute) -> Needs:
        layer = 4 * where.dtype.itemsize * (config.intermediate_size + 3 * config.hidden_size)
        embedding = weights // model.num_parameters() * model.lm_head.weight.numel()  # autograd's own gradient of it
        logits = 16 * min(longest * config.vocab_size, LOGITS_AT_ONCE[where.device.type])
        upcast = 12 * config.hidden_size * config.intermediate_size  # a matrix, its gradient and its step, in fp32
        activations = longest * layer * config.num_hidden_layers
        memory = LIBRARY_BYTES[where.device.type] + weights + state + max(embedding, logits) + upcast + activations
        disk = 3 * (weights + state) + _TOKEN_BYTES * int(lengths.sum())
        streamed = 40 * weights * settings.total_steps(len(lengths))  # by the optimiser, and in the checks' decoding
        return Needs(
            memory, _ENGINE_HOST_BYTES + min(weights, _FILE_BYTES), disk, 2 * model.num_parameters() * tokens, streamed
        )

    logger.info(
        f"The trainer has {human_bytes(state)} of optimiser state. Beside it, the engine has {human_bytes(weights)} of "
        f"weights, and on a GPU needs at least {human_bytes(least_engine_bytes(weights))}."
    )
    report = Report({"optimizer_bytes": state, "weight_bytes": weights})
    add_needs(report, needs, compute, source.download_bytes(model.num_parameters()))
    logger.info(report.notes.pop())  # now, because starting an engine takes minutes
    return report


def least_engine_bytes(weight_bytes: int) -> float:
    return _ENGINE_OVERHEAD * weight_bytes + LIBRARY_BYTES["cuda"]


def engine_share(report: Report, compute: Compute) -> float | None:
    """The share of the GPU that an engine may take, by the estimate's report. By itself it would take nearly all."""
    if compute.device.type != "cuda":
        return None
    weights, total = report.metrics["weight_bytes"], torch.cuda.get_device_properties(compute.device).total_memory
    least = least_engine_bytes(weights)
    certain = least + weights + report.metrics["optimizer_bytes"]
    if certain > total:
        raise InputError(
            f"The engine, the gradients and the optimiser take at least {human_bytes(certain)}, and this GPU has "
            f"{human_bytes(total)}. Use a larger GPU or a smaller --model, or `sft --lora-rank`."
        )
    return float(max(least, min(_USUAL_SHARE * total, total - report.metrics["memory_bytes"])) / total)


def why_no_engine(source: ModelSource, weight_bytes: int, compute: Compute, for_gpu: bool) -> str | None:
    """Why a dry run cannot start an engine on this machine, or None if it can."""
    if source.is_config_alone():
        return "--model has no weights to serve"
    on_gpu = compute.device.type == "cuda"
    if for_gpu and not on_gpu:
        return "the engine is to run on a GPU"
    room = torch.cuda.get_device_properties(compute.device).total_memory if on_gpu else available_memory()
    return f"the weights do not fit in this device's {human_bytes(room)}" if weight_bytes > room else None


def check_first_gradient(report: Report, model: SharedModel, batch: list[Example]) -> None:
    """Take one gradient, and check that it is finite and that no weight has changed."""
    before = digest(model.parameters)
    loss, norm = model.backward(batch)
    report.metrics |= {"loss": loss, "gradient_norm": norm}
    report.add_figure("loss of the first batch", "loss", "nats a token")
    report.add_figure("its gradient norm", "gradient_norm")
    report.checks.append(Check.that("finite", math.isfinite(loss + norm), "the first update's loss and gradients"))
    report.checks.append(Check.that("untouched", digest(model.parameters) == before, "the weights, bit for bit"))
