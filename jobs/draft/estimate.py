"""The memory and the disk that training needs, from the configs alone."""

from typing import Any

import torch

from jobs.draft.model import Drafter
from jobs.draft.settings import DraftSettings
from jobs.draft.task import BATCH_TOKENS
from shared.device import LIBRARY_BYTES, Compute
from shared.losses import CROSS_ENTROPY_LOGITS


def state_bytes(config: Any, tokens: int) -> int:
    return int(2 * tokens * len(config.dflash_config["target_layer_ids"]) * config.hidden_size)


def drafter_parameters(config: Any) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Drafter(config).parameters())


def training_bytes(settings: DraftSettings, config: Any, target_parameters: int, compute: Compute) -> int:
    """On each device. `target_parameters` is 0 where the target is not beside the drafter."""
    item, kind = compute.dtype.itemsize, compute.device.type
    state = 16 * drafter_parameters(config) / settings.shards
    frozen = item * (target_parameters + 2 * config.vocab_size * config.hidden_size)
    row = settings.anchors * settings.block_size
    queries = max(row, min(settings.batch_tokens or BATCH_TOKENS[kind], row * settings.batch_size // settings.ranks))
    layer = item * 4 * config.intermediate_size + 48 * config.hidden_size
    activations = queries * layer * (1 if settings.recompute else config.num_hidden_layers)
    context = 3 * state_bytes(config, queries // row * settings.max_length)
    logits = item * CROSS_ENTROPY_LOGITS[kind][0] + 12 * CROSS_ENTROPY_LOGITS[kind][1]
    return int(LIBRARY_BYTES[kind] + state + frozen + activations + context + logits)
