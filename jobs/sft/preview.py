"""`--dry-run`: what would be trained, token by token, and the memory that it needs."""

import itertools
from typing import Any

import numpy as np
import torch

from jobs.sft.examples import Data
from jobs.sft.settings import SftSettings
from jobs.sft.task import PLAIN_HEAD, batch_tokens, can_pack
from shared import console
from shared.data.example import Example
from shared.device import LIBRARY_BYTES, Compute
from shared.estimate import add_memory
from shared.losses import CROSS_ENTROPY_LOGITS
from shared.networks import empty_model
from shared.report import Report, Table

_ROWS = 3
_SPAN_CHARACTERS = 600


def preview(settings: SftSettings, data: Data, compute: Compute) -> Report:
    rows = [_spans(example, data.encoder.tokenizer) for example in itertools.islice(data.train, _ROWS)]
    console.say("The first rows. Trained tokens stand between ⟦ and ⟧.")
    for spans in rows:
        console.highlight(spans)
    steps = settings.total_steps(len(data.train))
    report = Report({"steps": steps}, headline=("trained_tokens", *length_metrics(data)))
    report.notes.append(f"Would take {steps} steps.")
    add_memory(report, lambda where: _memory(settings, data, where), compute)
    marked = [["".join(text for text, _ in spans)] for spans in rows]
    report.tables.append(Table("The first rows, with trained tokens between ⟦ and ⟧", ["row"], marked))
    return report


def length_metrics(data: Data) -> dict[str, int]:
    shares = {"length_min": 0, "length_median": 50, "length_p95": 95, "length_max": 100}
    return {name: int(np.percentile(data.train.lengths(), share)) for name, share in shares.items()}


def _spans(example: Example, tokenizer: Any) -> list[tuple[str, bool]]:
    spans = []
    for trained, pairs in itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in pairs]
        text = str(ids) if tokenizer is None else tokenizer.decode(ids)
        if len(text) > _SPAN_CHARACTERS:
            text = f"{text[: _SPAN_CHARACTERS // 2]} […] {text[-_SPAN_CHARACTERS // 2 :]}"
        spans.append((f"⟦{text}⟧" if trained else text, trained))
    return spans


def _memory(settings: SftSettings, data: Data, compute: Compute) -> int:
    config, item = data.encoder.config, compute.dtype.itemsize
    model = empty_model(config, settings.trust_remote_code)
    weights, head = model.num_parameters(), model.get_output_embeddings().weight.numel()
    linears = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    edges = sum(module.in_features + module.out_features for module in linears)
    # Master weights, gradients and two moments take 16 bytes; autocast keeps a 16-bit copy until the backward pass.
    state = item * weights + 16 * settings.lora_rank * edges if settings.lora_rank else 16 * weights
    copies = 0 if settings.lora_rank or settings.recompute or item == 4 else 2 * weights
    state = state / settings.ranks if settings.sharding == "fsdp" else state + copies

    longest, layers = int(data.train.lengths().max()), config.num_hidden_layers
    tokens = max(longest, batch_tokens(settings, compute)) if can_pack(config, data.encoder.max_length) else longest
    layer = item * edges / layers * (2 if settings.lora_rank else 1) + 16 * config.hidden_size
    activations = tokens * (layer + 4 * config.hidden_size * layers if settings.recompute else layer * layers)
    logits = item * CROSS_ENTROPY_LOGITS[compute.device.type][0] + 12 * CROSS_ENTROPY_LOGITS[compute.device.type][1]
    if config.model_type not in PLAIN_HEAD:
        logits = 16 * longest * config.vocab_size
    return int(
        LIBRARY_BYTES[compute.device.type] + state + activations + logits + (0 if settings.lora_rank else 8 * head)
    )
