"""What the dry run says: the steps, the disk and the memory that a run needs, from the configs alone.

`config` is the drafter's.
"""

from typing import Any

import torch

from jobs.draft.data import Prompts
from jobs.draft.dflash import Drafter
from jobs.draft.folder import first_layer_config
from jobs.draft.settings import DraftSettings
from jobs.draft.target import training_taps
from jobs.draft.training import BATCH_TOKENS
from shared.data.split import TRAIN, VALIDATION
from shared.model.devices import Compute
from shared.model.loading import ModelSource, empty_model
from shared.model.losses import CROSS_ENTROPY_LOGITS, LOGITS_AT_ONCE
from shared.model.needs import LIBRARY_BYTES, Needs, active_parameters, add_needs
from shared.run.report import Report, human_bytes
from shared.run.sharded import saving_bytes

_TOKEN_BYTES = 32  # on disk: as ids and as text, in prompts, answers and examples


def drafter_parameters(config: Any) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Drafter(config).parameters())


def state_bytes(config: Any, tokens: int) -> int:
    return int(2 * tokens * len(config.dflash_config["target_layer_ids"]) * config.hidden_size)


def estimate(settings: DraftSettings, source: ModelSource, config: Any, prompts: Prompts, compute: Compute) -> Report:
    target_config, target = source.config, empty_model(source.config, settings.trust_remote_code)
    lengths = [
        min(settings.max_length, len(row.ids) + settings.max_new_tokens) for row in prompts.of(TRAIN, VALIDATION)
    ]
    steps = settings.total_steps(max(1, prompts.sizes[TRAIN]))
    disk = 2 * sum(lengths) * len(training_taps(config, settings)) * config.hidden_size
    report = Report({"steps": steps, "state_bytes": disk})
    report.notes.append(
        f"Would take {steps} steps. The cached hidden states of the first turns take up to {human_bytes(disk)}."
    )
    batch_size = min(settings.concurrency, len(lengths)) if settings.regenerates_here else 1
    target_parameters = target.num_parameters() * (settings.loads_target or settings.regenerates_here)
    active, trains = active_parameters(target), "train" in settings.stages
    answers_here = "regenerate" in settings.stages and not settings.server
    state_passes = 1 if settings.cache_states is not False else steps * settings.batch_size / max(1, len(lengths))
    flops = 2 * active * sum(lengths) * (answers_here + trains * state_passes) / settings.tp
    decoded = answers_here * len(lengths) / settings.concurrency * settings.max_new_tokens
    decoded += (
        ("evaluate" in settings.stages) * (settings.eval_rows + 8 * settings.timed_prompts) * settings.eval_tokens
    )
    queries = trains * steps * settings.batch_size * min(settings.anchors, settings.max_new_tokens) * config.block_size

    def needs(compute: Compute) -> Needs:
        tokens = batch_size * max(lengths, default=0)
        decoding = _decoding_bytes(target_config, config, target_parameters / settings.tp, tokens, compute)
        training = _training_bytes(settings, config, target_parameters, compute) if "train" in settings.stages else 0
        # The drafter is made and exported on the host, in fp32. Two checkpoints stand on disk while one is replaced.
        weights = 4 * drafter_parameters(config)
        cached = disk if settings.cache_states is not False else 0
        memory = LIBRARY_BYTES[compute.device.type] + max(decoding, training)
        head = (settings.softmax_size(compute.device.type) or config.vocab_size) * config.hidden_size
        drafting = queries * (6 * drafter_parameters(config) + 4 * head) / settings.ranks
        disk_bytes = 8 * weights + cached + _TOKEN_BYTES * sum(lengths)
        on_llama_cpp = settings.serve_with == "llama.cpp" or (settings.serve_with, compute.device.type) == (
            "auto",
            "cpu",
        )
        if "evaluate" in settings.stages and on_llama_cpp and not settings.target_gguf:
            disk_bytes += (4 if settings.dtype == "fp32" else 2) * target.num_parameters()
        return Needs(
            memory, 2 * weights, disk_bytes, flops + drafting, decoded * compute.dtype.itemsize * active / settings.tp
        )

    add_needs(report, needs, compute, source.download_bytes(target.num_parameters()))
    if settings.engine == "sglang" or settings.states_from == "sglang":
        report.notes.append("SGLang's own memory is not counted.")
    if settings.server and "regenerate" in settings.stages:
        report.notes.append("A real run first checks --server against the target, which it loads if there is room.")
    return report


def _training_bytes(settings: DraftSettings, config: Any, target_parameters: int, compute: Compute) -> float:
    itemsize, device = compute.dtype.itemsize, compute.device.type
    trained = 16 * drafter_parameters(config) / settings.shards  # weights, gradients and AdamW's moments
    frozen = itemsize * 2 * config.vocab_size * config.hidden_size
    if settings.states_from == "transformers" and not settings.cache_states:
        frozen += itemsize * target_parameters
    row_queries = settings.anchors * settings.block_size
    step_queries = row_queries * settings.batch_size // settings.ranks
    queries = max(row_queries, min(settings.batch_tokens or BATCH_TOKENS[device], step_queries))
    per_query = itemsize * 4 * config.intermediate_size + 48 * config.hidden_size
    activations = queries * per_query * (1 if settings.recompute else config.num_hidden_layers)
    context = 3 * state_bytes(config, queries // row_queries * settings.max_length)
    logits = itemsize * CROSS_ENTROPY_LOGITS[device][0] + 12 * CROSS_ENTROPY_LOGITS[device][1]
    if settings.distil or settings.method == "dflash2":  # autograd keeps a chunk's logits, and each token's candidates
        logits = 28 * LOGITS_AT_ONCE[device]
        activations *= 1.25 if settings.method == "dflash2" else 1
    return trained + frozen + max(activations + context + logits, saving_bytes(trained, compute.device))


def _decoding_bytes(target_config: Any, config: Any, target_parameters: float, tokens: int, compute: Compute) -> float:
    """For regeneration and evaluation, which hold the target and a KV cache of this many tokens."""
    itemsize = compute.dtype.itemsize
    layer = first_layer_config(target_config)
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    cache = 2 * itemsize * tokens * target_config.num_hidden_layers * heads * config.head_dim
    # A CPU keeps a second copy of the weights, laid out for decoding. The cache is copied when rows leave it.
    copies = 2 if compute.device.type == "cpu" else 1
    weights = copies * itemsize * (target_parameters + drafter_parameters(config))
    return weights + 2 * cache + itemsize * state_bytes(config, tokens)
