"""The README.md of a model output, in the hub's form. It names no path, so that it can be published as it is."""

import re
from pathlib import Path
from typing import Any

import yaml

from shared.files import CARD_TAG
from shared.run.identity import RunSpec
from shared.run.lineage import runs_behind
from shared.run.report import Report, show
from shared.run.revisions import split_revision

_DOES = {
    "sft": ("finetune", "A fine-tune of"),
    "qat": ("quantized", "A GGUF quantisation of"),
    "live": ("finetune", "A fine-tune, trained while it was served, of"),
    "draft": (None, "A DFlash drafter for speculative decoding with"),
    "bench": ("finetune", "A model that is healed for a split KV cache, from"),
}
# These tell of the user's machines, and nothing of the model.
_PRIVATE = (
    *("server", "served_model", "api_key_file", "engine_args", "serve_args"),
    *("share_dir", "watch", "rollback", "split_from", "target_gguf"),
)


def _code(value: Any) -> str:
    """A value as a Markdown code span that a table's cell can hold."""
    text = show(value).replace("\n", "\\n").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _public_name(name: str, is_on_hub: bool) -> str:
    return split_revision(name)[0] if is_on_hub else Path(name).name


def _base(spec: RunSpec[Any]) -> tuple[str | None, str]:
    """The hub model that --model is or descends from, and words for --model."""
    if "model" not in spec.inputs:  # a file that was only converted
        return None, f"the model of {_code(Path(spec.settings.student).name)}"
    if "model" in spec.commits and not spec.settings.smoke:
        name = split_revision(spec.settings.model)[0]
        return name, f"{_code(name)} at {_code(spec.commits['model'][:12])}"
    for run in runs_behind(spec.settings.model):
        if "model" in run.record.commits:
            name = split_revision(run.record.settings["model"])[0]
            return name, f"a fine-tune of {_code(name)}"
    return (
        None,
        "a tiny random model" if spec.settings.smoke else f"the local model {_code(Path(spec.settings.model).name)}",
    )


def model_card(spec: RunSpec[Any], report: Report, output: str) -> str:
    (relation, opening), (base, described) = _DOES[spec.job], _base(spec)
    names = {
        setting: [_public_name(name, key in spec.commits) for key, name in spec.names(setting).items()]
        for setting in spec.inputs
    }
    names |= {"metric": [Path(metric).name]} if (metric := getattr(spec.settings, "metric", None)) else {}
    library = "gguf" if output.endswith(".gguf") else "peft" if output == "adapter" else "transformers"
    metadata = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": base,
        "base_model_relation": "model" in spec.commits and base and ("adapter" if library == "peft" else relation),
        "datasets": [
            split_revision(name)[0].split(":")[0] for key, name in spec.names("data").items() if key in spec.commits
        ],
        "tags": [CARD_TAG, spec.job],
    }
    data = ", ".join(map(_code, names.get("data", ()))) or "its built-in sample"
    data = f" on {data}" if "data" in names else ""
    lines = ["---", yaml.safe_dump({key: x for key, x in metadata.items() if x}, sort_keys=False).strip(), "---", ""]
    lines += [f"{opening} {described}, made by `strop {spec.job}`{data}. The licence of its base applies.", ""]
    system = spec.built_in.values.get("system") or spec.settings.system
    if system:
        lines += [f"Its rows had the system prompt {_code(system)}.", ""]
    if report.figures:
        lines += ["## Measured", "", "| figure | value | beside | note |", "|---|---|---|---|"]
        lines += [f"| {each.label} | {each.shown} | {each.beside} | {each.detail} |" for each in report.figures]
    passed = ", ".join(_code(check.name) for check in report.checks if check.status == "passed")
    skipped = ", ".join(_code(check.name) for check in report.checks if check.status == "skipped")
    lines += ["", f"It passed the checks {passed}." + (f" These were skipped: {skipped}." if skipped else ""), ""]
    lines += ["## Settings", "", "| setting | value |", "|---|---|"]
    for name, value in spec.settings.recorded().items():
        if (
            name not in (*_PRIVATE, "model")
            and value not in (None, {}, "", [])
            and (value or name not in spec.defaults)
        ):
            lines.append(f"| {name} | {_code(', '.join(names[name]) if name in names else value)} |")
    return "\n".join([*lines, ""])
