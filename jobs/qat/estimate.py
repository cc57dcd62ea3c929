"""`--dry-run`: what would be trained, and the memory and disk that it needs, from the model's shapes alone."""

import math
import re
from typing import Any

import torch

from jobs.qat.batches import STATES_SHARE
from jobs.qat.data import Splits
from jobs.qat.gguf.container import file_bytes
from jobs.qat.models import GPU_SHARE
from jobs.qat.plan import Plan
from jobs.qat.runtime import compatibility
from jobs.qat.scores import HEAD_BYTES
from jobs.qat.settings import QatSettings
from jobs.qat.training.sensitivity import LARGEST_SAVED
from jobs.qat.verify import size_metrics
from shared.model.devices import Compute
from shared.model.loading import ModelSource
from shared.model.losses import LOGITS_AT_ONCE
from shared.model.needs import LIBRARY_BYTES, Needs, add_needs
from shared.run.report import Report, human_bytes


def estimate(settings: QatSettings, source: ModelSource, plan: Plan, splits: Splits, compute: Compute) -> Report:
    config = source.config
    sizes = size_metrics(plan.specs.values()) | {"file_bytes": file_bytes(plan.metadata, plan.specs)}
    weights, depth = sum(math.prod(spec.shape) for spec in plan.specs.values()), config.num_hidden_layers
    if plan.budget:
        file = min(plan.budget, sizes["file_bytes"])
        sizes = {"file_bytes": file, "bits_per_weight": 8 * file / weights}
    elif plan.ternary or not plan.layers:
        file = sizes["file_bytes"]
    else:  # llama-quantize chooses the types, and they take up to about a bit more than the format's name says
        file, sizes = weights * (int(re.findall(r"\d", str(settings.format))[0]) + 1) / 8, {}
    block = max(sum(map(math.prod, _matrix_shapes(plan, layer))) for layer in range(depth))
    report = Report({**sizes, **splits.metrics()})
    report.add_figure("size", "bits_per_weight", "bits a weight")
    report.notes.append(
        f"Would train {len(plan.layers)} layers on up to {settings.block_tokens:,} tokens each, take {settings.steps} "
        f"end-to-end steps, and write a file of {'' if sizes else 'about '}{human_bytes(file)}."
    )

    def needs(where: Compute) -> Needs:
        disk = _disk(settings, config, plan, file, block, where) + settings.llama_cpp * (2 * weights + 2 * file)
        # The trained tensors, a block's sampled gradients, and the head twice in fp32 while ggml quantises it.
        host = file + 4 * config.hidden_size * (settings.sensitivity_tokens + 2 * config.vocab_size)
        memory = _memory(settings, config, plan, file, block, where)
        return Needs(
            memory, host, disk, _flops(settings, plan, splits, weights), decoded * where.dtype.itemsize * weights
        )

    bare = sum(not example.has_answer for part in splits for example in part)
    decoded = bare / settings.answer_batch * settings.max_new_tokens / settings.ranks
    decoded += 2 * bool(settings.samples) * settings.sample_tokens
    add_needs(report, needs, compute, source.download_bytes(weights))
    report.notes.append(compatibility(plan.specs, plan.metadata))
    return report


def _matrix_shapes(plan: Plan, layer: int) -> list[tuple[int, ...]]:
    return [slot.shape for slot in plan.layout.slots.values() if slot.layer == layer and slot.role == "matrix"]


def _flops(settings: QatSettings, plan: Plan, splits: Splits, weights: int) -> float:
    """Of answering and the solver's sweeps, the sensitivities, the steps, the checks and the rounding."""
    shapes = [shape for layer in plan.layers for shape in _matrix_shapes(plan, layer)]
    tokens = 4 * settings.block_tokens + 3 * settings.sensitivity_tokens + 5 * settings.steps * settings.batch_tokens
    checked = sum(len(each.ids) + settings.max_new_tokens for each in (*splits.held_out, *splits.validation))
    blocks = 6 * settings.block_epochs * settings.block_tokens * sum(map(math.prod, shapes))
    rounding = 20 * sum(math.prod(shape) * sum(shape[-2:]) for shape in shapes)
    return (2 * weights * tokens + blocks + rounding) / settings.ranks + 2 * weights * 4 * checked


def _memory(settings: QatSettings, config: Any, plan: Plan, file: float, block: int, compute: Compute) -> float:
    """Peak bytes on the device, mapped files aside. `file` is in bytes, and `block` counts one layer's weights."""
    item, on_gpu = compute.dtype.itemsize, compute.device.type == "cuda"
    width, depth = config.hidden_size, config.num_hidden_layers
    blocks = [_matrix_shapes(plan, layer) for layer in range(depth)]
    fishers = max(sum(shape[0] ** 2 for shape in shapes if len(shape) == 2) for shapes in blocks)
    hessians = [[math.prod(shape) // shape[-2] * shape[-1] for shape in shapes] for shapes in blocks]
    widest = max(max(shape[-2:]) for shapes in blocks for shape in shapes)
    head, trained = config.vocab_size * width, block * len(plan.layers)
    tokens = max(settings.batch_tokens // settings.ranks, settings.max_length)
    # A chunk of logits stands four times in fp32. On a CPU, the heap keeps about thrice that again in freed chunks.
    logits = 16 * (1 if on_gpu else 4) * min(LOGITS_AT_ONCE[compute.device.type], tokens * config.vocab_size)
    activations = item * tokens * (5 * widest + 12 * width)

    # A CPU's heap keeps the solver's freed matrices too.
    largest = max(widest**2, *map(max, hessians))
    priced = max(map(sum, hessians)) if plan.budget else 0
    initialising = (
        4 * (1 if on_gpu else 1.8) * (fishers + max((12 if on_gpu else 8) * largest, priced + 3 * largest) + 3 * block)
    )
    block_training = (32 if settings.block_epochs else 4) * block + activations
    held_blocks = 1 if settings.recompute else depth - min(plan.layers, default=0)
    optimizer = trained * (
        20 / (plan.ternary.group if plan.ternary else 32) + (16 if settings.end_to_end_code_lr else 0)
    )
    end_to_end = held_blocks * (12 * block + activations) + 8 * tokens * width * depth + optimizer + logits
    training = 2 * item * head + max(initialising, block_training, end_to_end if settings.steps else 0)
    evaluating = 4 * head + max(4 * head, min(4 * 4 * head, HEAD_BYTES)) + 12 * block + logits
    has_gpu = on_gpu and torch.cuda.is_available()
    gpu_bytes = torch.cuda.get_device_properties(compute.device).total_memory if has_gpu else 80e9
    student = file if on_gpu and file <= GPU_SHARE * gpu_bytes else trained / 4
    swept = settings.sensitivity_tokens * (depth + 1 - (0 if plan.budget else min(plan.layers, default=depth)))
    states = on_gpu * min(STATES_SHARE * gpu_bytes, 4 * width * max(3 * settings.block_tokens, swept))
    return LIBRARY_BYTES[compute.device.type] + student + max(training + states, 4 * student + evaluating)


def _disk(settings: QatSettings, config: Any, plan: Plan, file: float, block: int, compute: Compute) -> int:
    """Peak bytes in the run folder."""
    item, width, depth = compute.dtype.itemsize, config.hidden_size, config.num_hidden_layers
    taps = min(depth, settings.distance_layers) if settings.alpha else 1
    targets = settings.steps * settings.batch_tokens * width * (2 * taps * item + 4)  # twice while they are saved
    swept = depth - (0 if plan.budget else min(plan.layers, default=depth))
    gradients = settings.sensitivity_tokens * width * (4 * swept + 2 * len(plan.layers))
    gradients += len(plan.layers) * min(LARGEST_SAVED, 6 * block)
    decoded = 0 if compute.device.type == "cuda" else item * block * depth  # for generating
    return int(3 * file + 5 * 4 * settings.block_tokens * width + targets + gradients + decoded)
