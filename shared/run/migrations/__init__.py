"""Opening the run folder of any release. No other module knows of older formats.

A folder is only read until its run goes on. `migrate` then brings it up to date, and run.json is written anew.
`format_1/` holds the defaults, samples and templates of that format, whose runs kept no copy. Those files never change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shared.errors import InputError
from shared.files import read_json_or_empty, sha256
from shared.run.record import RECORD, RUN_FORMAT, Digests, RunRecord, SplitRule, StoredRun, content_ids, files_within
from shared.run.revisions import commit_of

_FORMAT_1 = Path(__file__).with_name("format_1")
# The inputs that format 1 lists, in its order, each with the sample that stands in for it.
_INPUTS: dict[str, dict[str, str | None]] = {
    "qat": {"model": None, "data": "prompts.jsonl", "eval_data": None, "other_data": "prose.txt", "student": None},
    "sft": {"model": None, "data": "conversations.jsonl", "eval_data": None, "tokenizer": None, "template": None},
    "draft": {"model": None, "data": "prompts.jsonl", "eval_data": None, "drafter": None},
    "live": {"model": None, "eval_data": "guard.jsonl", "data": "facts.jsonl"},
    "bench": {"model": None, "data": None, "eval_data": None, "plan": None, "baseline": None},
}
# What runs did before there was a setting, where that is not its default.
_BEFORE_SETTING: dict[str, dict[str, Any]] = {
    "qat": {"built_in_share": 0.0},
    "live": {"kl_weight": 0.0, "projection": "gaussian"},
}
_TEMPLATES = {"auto": "alpaca.jinja", "chat": None, "alpaca": "alpaca.jinja", "tools": "tools.jinja"}


def open_stored_run(folder: Path) -> StoredRun | None:
    """Read a folder's run.json of any format. None where there is none."""
    if not (folder / RECORD).exists():
        return None
    document = read_json_or_empty(folder / RECORD)
    version = document.pop("format", None)
    try:
        for name, value in _BEFORE_SETTING.get(document["job"], {}).items():
            if name not in document["settings"]:
                document["settings"][name] = value
                document.get("defaults", []).append(name)
        if version == RUN_FORMAT:
            return StoredRun(folder, RunRecord(**document))
        if version == 2:
            digests = {name: ids[0].partition(":")[0] for name, ids in document["inputs"].items() if ids}
            return _Format2Run(folder, _as_format_3(folder, **document, commits=_commits(digests)))
        if version == 1:
            return _open_format_1(folder, document)
    except (KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{folder / RECORD} is empty, damaged, or from a newer Strop. Upgrade, or name another --out.")


def _commits(digests: Mapping[str, str]) -> dict[str, str]:
    """Those of the settings' digests that are hub commits."""
    return {setting: digest for setting, digest in digests.items() if commit_of(setting, {setting: digest})}


def _as_format_3(folder: Path, **fields: Any) -> RunRecord:
    """Make a record of format 3 from the fields of format 2."""
    record = RunRecord(**fields, written={})
    # Until then any share of unusable rows was taken, and these were the rules.
    record.settings["max_unusable"] = 1.0
    record.defaults.append("max_unusable")
    record.built_in["split_by_first_turn"] = True
    record.built_in["specials_as_text"] = True
    if record.job == "qat":
        record.built_in["rotate"] = True
    if record.job == "sft":
        record.built_in.update(validate_on_held_out=True, lora_on_all_linear=True, balancing_loss=False)
    published = read_json_or_empty(folder / "report.json").get("outputs", {})
    for name in record.outputs:
        named_early = record.job == "draft" or name.endswith(".log")
        if name in published or (named_early and (folder / name).exists()):
            record.written[name] = files_within(folder / name)
    return record


@dataclass(frozen=True)
class _Format2Run(StoredRun):
    def foreign_files(self, output: str) -> list[Path]:
        """Report a whole folder that has changed since its report, because these formats do not list its files."""
        path, digests = self.folder / output, read_json_or_empty(self.folder / "report.json").get("outputs", {})
        if not path.is_dir() or output not in digests:
            return []
        return [path] if sha256(path) != digests[output] else [each for each in path.iterdir() if each.is_dir()]


def _samples(job: str, settings: dict[str, Any]) -> dict[str, str]:
    return {name: sample for name, sample in _INPUTS[job].items() if sample and not settings[name]}


def _open_format_1(folder: Path, document: dict[str, Any]) -> StoredRun:
    job, settings = document["job"], document["settings"]
    table = yaml.safe_load((_FORMAT_1 / "defaults.yaml").read_bytes())[job]
    values = _BEFORE_SETTING.get(job, {}) | table["always"] | (table["student"] if settings.get("student") else {})
    values |= table["smoke"] if settings["smoke"] else {}
    defaults = [name for name, value in settings.items() if value == values[name]]

    # These entries stand for no file of the user's.
    built_ins = {"the text", *(f"sample:{sample}" for sample in _samples(job, settings).values())}
    if settings.get("template", "").lower() in _TEMPLATES:
        built_ins.add("the template")
    files = {name: digest for name, digest in document["inputs"].items() if name not in built_ins}
    inputs = dict.fromkeys(_INPUTS[job], content_ids(files))
    record = _as_format_3(
        folder,
        job=job,
        dry_run=document["dry_run"],
        settings=settings,
        defaults=defaults,
        built_in=table.get("built_in", {}),
        inputs=inputs,
        split={},
        outputs=document["outputs"],
        commits=_commits({name: files.get(settings[name], "") for name in _INPUTS[job]}),
    )
    return _Format1Run(folder, record)


@dataclass(frozen=True)
class _Format1Run(_Format2Run):
    """A run of format 1. It does not say which file belongs to which setting, so each input lists them all."""

    def changed_inputs(self, inputs: Mapping[str, Digests]) -> set[str]:
        settings, listed, stored = self.record.settings, _INPUTS[self.record.job], self.record.inputs["model"]
        given = {name: inputs[name] for name in listed if name in inputs}
        added = {name for name in given if not settings[name]}
        if added:
            return added
        if "template" in given:
            [digest] = given["template"].values()
            given["template"] = {"the template": digest}  # by this name, even where it is a file of the model too
        if content_ids({path: digest for each in given.values() for path, digest in each.items()}) == stored:
            return set()
        return {name for name, each in given.items() if not set(content_ids(each)) <= set(stored)} or set(given)

    def built_in_files(self) -> dict[str, Path]:
        names = _samples(self.record.job, self.record.settings)
        template = _TEMPLATES.get(self.record.settings.get("template", "").lower())
        if template:
            names["template"] = template
        return {setting: _FORMAT_1 / name for setting, name in names.items()}

    def split_rules(self) -> dict[str, SplitRule]:
        """The rules by which format 1 split the rows. draft needs none, because its prompts.jsonl has the parts."""
        settings = self.record.settings

        def lowest_digests(limit: str, share: int) -> SplitRule:
            return lambda digests, count: (sorted(digests), min(settings[limit], max(1, count // share)))

        if self.record.job == "qat":
            return {
                "held_out": lowest_digests("eval_rows", 1 if settings["eval_data"] else 5),
                "validation": lowest_digests("validation_rows", 10),
                "other": lowest_digests("other_rows", 1),
            }
        if self.record.job == "sft":
            share = 1 if settings["eval_data"] else settings["eval_share"]
            most = settings["eval_rows"]
            return {"held_out": lambda digests, count: (sorted(digests), min(most, max(1, round(share * count))))}
        return {}

    def migrate(self) -> None:
        if self.record.job == "bench" and not self.record.settings["data"]:
            # The text was Python's manual, which this Python may word otherwise. One table must not mix the two.
            for path in self.folder.glob("checkpoint/quality-*"):
                path.unlink()
