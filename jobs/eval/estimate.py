"""`--dry-run`: what would be asked, and the memory that it needs."""

import math

from jobs.eval.settings import EvalSettings
from shared.evaluation.local import LocalModel
from shared.evaluation.questions import Question
from shared.model.devices import Compute
from shared.model.loading import empty_model
from shared.model.needs import LIBRARY_BYTES, Needs, add_needs
from shared.run.report import Report, Table

_ROWS = 3
_KL_BYTES = 2 * 2048  # for each token of the vocabulary
_DECODED_BYTES = 4  # of 16-bit weights for each byte of a 4-bit file


def estimate(
    report: Report, settings: EvalSettings, models: list[LocalModel], questions: list[Question], compute: Compute
) -> Report:
    report.notes.append(f"Would score {len(questions):,} rows by {report.metrics['metric']}.")
    rows = [[question.prompt, question.expected] for question in questions[:_ROWS]]
    report.tables.append(Table("The first rows", ["prompt", "expected"], rows))
    longest = max((len(model.encode(each).prompt) for model in models for each in questions), default=0)
    return with_needs(report, settings, models, len(questions), longest, compute)


def with_needs(
    report: Report, settings: EvalSettings, models: list[LocalModel], rows: int, longest: int, compute: Compute
) -> Report:
    """For this many rows, whose prompts have up to `longest` tokens."""
    tokens = min(settings.batch_size, rows) * (longest + settings.max_new_tokens)
    weights = [_weights(model, settings.trust_remote_code) for model in models]
    answer = settings.max_new_tokens / 2  # most stop by themselves

    def needs(where: Compute) -> Needs:
        """One model is loaded at a time."""
        sizes = (_model_bytes(*pair, tokens, where) for pair in zip(models, weights, strict=True))
        vocabulary = max((getattr(model.config, "vocab_size", 0) for model in models), default=0)
        disk = 8 * rows * settings.max_new_tokens + _KL_BYTES * vocabulary * (len(models) == 2)
        flops = 2 * sum(weights) * rows * (2 * longest + answer)
        decoding = where.dtype.itemsize * sum(weights) * answer * math.ceil(rows / settings.batch_size)
        return Needs(LIBRARY_BYTES[where.device.type] + max(sizes, default=0), 0, disk, flops, decoding)

    pairs = zip(models, weights, strict=True)
    add_needs(report, needs, compute, sum(model.source.download_bytes(count) for model, count in pairs if model.source))
    return report


def _weights(model: LocalModel, trust_remote_code: bool) -> int:
    if model.config is None:
        return model.weight_bytes * _DECODED_BYTES // 2
    return empty_model(model.config, trust_remote_code).num_parameters()


def _model_bytes(model: LocalModel, weights: int, tokens: int, compute: Compute) -> float:
    """Its weights, and the cache and the widest activations of a batch."""
    config = model.config
    if config is None:
        return model.weight_bytes * (_DECODED_BYTES if compute.device.type == "cuda" else 1)
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cache = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width
    return compute.dtype.itemsize * (weights + tokens * (cache + 12 * config.hidden_size))
