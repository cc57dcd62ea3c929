"""`--dry-run`: what would be trained, token by token, and the memory that it needs."""

import itertools
import shutil
from pathlib import Path
from typing import Any

import torch

from jobs.sft.data import Data, length_metrics
from jobs.sft.loss import BATCH_TOKENS, SINGLE, layout_of
from jobs.sft.quantised import bits_of
from jobs.sft.settings import SftSettings
from shared.data.encoder import decode
from shared.data.examples import Example
from shared.errors import InputError
from shared.logs import logger
from shared.model.devices import Compute
from shared.model.families import logit_scale
from shared.model.loading import ModelSource, empty_model
from shared.model.losses import CROSS_ENTROPY_LOGITS
from shared.model.needs import LIBRARY_BYTES, Needs, active_parameters, add_needs
from shared.model.saving import SHARD_BYTES
from shared.run.report import Report, Table
from shared.run.sharded import saving_bytes

_ROWS = 3
_SPAN_CHARACTERS = 600
_TOKEN_BYTES = 10  # on disk: an id and its mask, twice
_QUANTISED_BYTES = {4: 0.516, 8: 1.001}  # of a weight, with its share of the scales


def estimate(settings: SftSettings, source: ModelSource, data: Data, compute: Compute, adapter_weights: int) -> Report:
    rows = [_marked(example, data.encoder.tokenizer) for example in itertools.islice(data.train, _ROWS)]
    logger.info("\n\n".join(["The first rows. Trained tokens stand between ⟦ and ⟧.", *rows]))
    metrics = length_metrics(data, settings)
    steps = settings.total_steps(metrics["training_examples"])
    report = Report({"steps": steps, **metrics}, notes=[f"Would take {steps} steps."])
    for name in metrics:
        report.add_figure(name.replace("_", " "), name, "tokens" if name.startswith("length") else "")
    model = empty_model(data.encoder.config, settings.trust_remote_code)
    download = source.download_bytes(model.num_parameters())
    add_needs(report, lambda where: _needs(settings, model, data, steps, where, adapter_weights), compute, download)
    report.tables.append(Table("The first rows, with trained tokens between ⟦ and ⟧", ["row"], [[row] for row in rows]))
    return report


def save_config(source: ModelSource, tokenizer: Any, folder: Path) -> None:
    """Write what the tuned model's folder will have beside its weights."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"--config-to {folder} exists already. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for file in [*source.folder.glob("*.py"), *source.folder.glob("*.model"), *source.folder.glob("*config.json")]:
        shutil.copyfile(file, folder / file.name)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _marked(example: Example, tokenizer: Any) -> str:
    """The example as text, with its trained tokens in brackets and its long spans shortened."""
    spans = []
    for trained, pairs in itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1]):
        text = decode(tokenizer, [token for token, _ in pairs])
        if len(text) > _SPAN_CHARACTERS:
            text = f"{text[: _SPAN_CHARACTERS // 2]} […] {text[-_SPAN_CHARACTERS // 2 :]}"
        spans.append(f"⟦{text}⟧" if trained else text)
    return "".join(spans)


def _needs(settings: SftSettings, model: Any, data: Data, steps: int, compute: Compute, adapter_weights: int) -> Needs:
    """A device peaks in training, and the host in the export. Two checkpoints stand on disk while one is replaced."""
    config, item, device = data.encoder.config, compute.dtype.itemsize, compute.device.type
    weights, head = model.num_parameters(), model.get_output_embeddings().weight.numel()
    linears = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    experts = [each for each in model.parameters() if each.ndim == 3 and hasattr(config, "num_experts_per_tok")]
    edges = sum(module.in_features + module.out_features for module in linears)
    edges += sum(config.num_experts_per_tok * sum(each.shape[1:]) for each in experts)
    # Master weights, gradients and two moments take 16 bytes; autocast keeps a 16-bit copy until the backward pass.
    state = item * weights + 16 * adapter_weights if adapter_weights else 16 * weights
    if bits := bits_of(config, settings):  # bitsandbytes leaves the tables and stacked experts as they are
        sizes = [module.weight.numel() for module in linears]
        state += (_QUANTISED_BYTES[bits] - item) * sum(sizes) + item * max(sizes)
    copies = 0 if adapter_weights or settings.recompute or item == 4 else 2 * weights
    if adapter_weights and {"all", "experts"} & {*settings.lora_targets}:  # peft keeps each with its update added
        state += item * sum(each.numel() for each in experts) / (config.num_hidden_layers if settings.recompute else 1)
    state = state / settings.ranks if settings.sharded else state + copies

    longest, layers = int(data.train.lengths().max()) * (1 + settings.reads_pairs), config.num_hidden_layers
    tokens = longest if layout_of(config) == SINGLE else max(longest, settings.batch_tokens or BATCH_TOKENS[device])
    layer = item * edges / layers * (2 if adapter_weights else 1) + 16 * config.hidden_size
    kept = (item if adapter_weights else 4) * config.hidden_size * layers  # the states have the embedding's type
    activations = tokens * (layer + kept if settings.recompute else layer * layers)
    outer, inner = (min(each, tokens * config.vocab_size) for each in CROSS_ENTROPY_LOGITS[device])
    logits = 16 * longest * config.vocab_size if logit_scale(config) is None else item * outer + 12 * inner
    passing = max(activations + logits, saving_bytes(12 * (adapter_weights or weights), compute.device))
    memory = LIBRARY_BYTES[device] + state + passing + (0 if adapter_weights else 8 * head)
    saved = weights * (4 if settings.save_dtype == "fp32" or config.dtype == torch.float32 else 2)
    # An adapter is merged shard by shard. An unquantised base is cast on its way to the device, block by block.
    host = min(saved, 2 * SHARD_BYTES) + 4 * adapter_weights if adapter_weights else saved
    training, *evaluated = (float(part.lengths().sum()) for part in data.parts)
    disk = saved * settings.merge + 2 * 16 * (adapter_weights or weights) + _TOKEN_BYTES * (training + sum(evaluated))

    # A forward pass takes two operations for each weight and token. A backward pass takes four, or two if frozen.
    passes = (2 if adapter_weights else 3) + settings.recompute
    trained = training / len(data.train) * (1 + settings.reads_pairs) * settings.batch_size * steps
    forward = (passes * trained + settings.reads_pairs * training) / settings.ranks + 4 * sum(evaluated)
    active = active_parameters(model)
    decoding = 2 * bool(settings.samples) * settings.sample_tokens * item * active
    return Needs(memory, (host + 8 * head) / settings.gpus, disk, 2 * active * forward, decoding)
