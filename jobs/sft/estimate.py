"""`--dry-run`: what would be trained, token by token, and the memory that it needs."""

import itertools
import shutil
from pathlib import Path
from typing import Any

import torch

from jobs.sft.data import Data, length_metrics
from jobs.sft.loss import BATCH_TOKENS, can_pack
from jobs.sft.settings import SftSettings
from shared.data.encoder import decode
from shared.data.examples import Example
from shared.errors import InputError
from shared.logs import logger
from shared.model.devices import LIBRARY_BYTES, Compute, Needs, add_needs
from shared.model.families import family_of
from shared.model.loading import ModelSource, empty_model
from shared.model.losses import CROSS_ENTROPY_LOGITS
from shared.run.report import Report, Table

_ROWS = 3
_SPAN_CHARACTERS = 600


def estimate(settings: SftSettings, data: Data, compute: Compute) -> Report:
    rows = [_marked(example, data.encoder.tokenizer) for example in itertools.islice(data.train, _ROWS)]
    logger.info("\n\n".join(["The first rows. Trained tokens stand between ⟦ and ⟧.", *rows]))
    steps, metrics = settings.total_steps(len(data.train)), length_metrics(data)
    report = Report({"steps": steps, **metrics}, notes=[f"Would take {steps} steps."])
    for name in metrics:
        report.add_figure(name.replace("_", " "), name, "tokens" if name.startswith("length") else "")
    add_needs(report, lambda where: _needs(settings, data, where), compute)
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


def _needs(settings: SftSettings, data: Data, compute: Compute) -> Needs:
    """A device peaks in training, and the host in the export. Two checkpoints stand on disk while one is replaced."""
    config, item, device = data.encoder.config, compute.dtype.itemsize, compute.device.type
    model = empty_model(config, settings.trust_remote_code)
    weights, head = model.num_parameters(), model.get_output_embeddings().weight.numel()
    linears = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    edges = sum(module.in_features + module.out_features for module in linears)
    # Master weights, gradients and two moments take 16 bytes; autocast keeps a 16-bit copy until the backward pass.
    state = item * weights + 16 * settings.lora_rank * edges if settings.lora_rank else 16 * weights
    copies = 0 if settings.lora_rank or settings.recompute or item == 4 else 2 * weights
    state = state / settings.ranks if settings.sharded else state + copies

    longest, layers = int(data.train.lengths().max()), config.num_hidden_layers
    tokens = (
        max(longest, settings.batch_tokens or BATCH_TOKENS[device])
        if can_pack(config, data.encoder.max_length)
        else longest
    )
    layer = item * edges / layers * (2 if settings.lora_rank else 1) + 16 * config.hidden_size
    activations = tokens * (layer + 4 * config.hidden_size * layers if settings.recompute else layer * layers)
    logits = item * CROSS_ENTROPY_LOGITS[device][0] + 12 * CROSS_ENTROPY_LOGITS[device][1]
    if not family_of(config).plain_head:
        logits = 16 * longest * config.vocab_size
    memory = LIBRARY_BYTES[device] + state + activations + logits + (0 if settings.lora_rank else 8 * head)
    saved = weights * (4 if settings.save_dtype == "fp32" or config.dtype == torch.float32 else 2)
    trained = settings.lora_rank * edges or weights
    return Needs(memory, (saved + 8 * head) / settings.gpus, saved + 2 * 16 * trained)
