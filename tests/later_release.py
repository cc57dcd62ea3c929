"""What a later release may change: defaults, samples, templates, and which rows are held out."""

import importlib

import pydantic

from jobs import settings_class
from shared.data.sources import SAMPLES
from shared.data.store import RowStore

DEFAULTS = {
    "qat": {"eval_rows": 5, "validation_rows": 3, "temperature": 0.1, "alpha": 5.0, "max_kl": 1e-9},
    "sft": {"eval_share": 0.3, "batch_size": 3, "warmup": 0.5},
    "draft": {"block_size": 3, "batch_size": 3, "temperature": 1.0},
    "live": {"batch_size": 1, "eval_rows": 1, "optimizer": "apollo-mini"},
    "bench": {"batch_sizes": [3], "heal_rank": 3, "gate_steps": 1},
}


def become_a_later_release(monkeypatch, folder):
    for job, defaults in DEFAULTS.items():
        kind = settings_class(job)
        fields = {name: (kind.model_fields[name].annotation, x) for name, x in (defaults | {"seed": 7}).items()}
        later = pydantic.create_model(kind.__name__, __base__=kind, __module__=kind.__module__, **fields)
        monkeypatch.setattr(importlib.import_module(f"jobs.{job}.settings"), kind.__name__, later)
    for name, value in {"_SHARE": 0.5, "_SINKS": 3, "_WINDOW": 100}.items():
        monkeypatch.setattr(f"jobs.bench.job.{name}", value)
    monkeypatch.setattr("jobs.sft.data._DEFAULT_LENGTH", 100)

    folder.mkdir()
    (template := folder / "plain.jinja").write_text("{{ messages | map(attribute='content') | join }}")
    monkeypatch.setattr("jobs.sft.tokenizer.ALPACA_TEMPLATE", template.read_text())
    monkeypatch.setattr("jobs.sft.tokenizer._TOOLS_TEMPLATE", template)
    for sample in SAMPLES.iterdir():
        lines = sample.read_text().splitlines(keepends=True)
        (folder / sample.name).write_text("".join(lines[len(lines) // 2 :]))
    monkeypatch.setattr("shared.data.sources.SAMPLES", folder)

    rising = RowStore.question_digests
    monkeypatch.setattr(RowStore, "question_digests", lambda store, **how: iter(list(rising(store, **how))[::-1]))
