"""A pipeline's settings, and from them each step's command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from jobs import job_names, settings_class
from shared.config.parsing import parse_settings, settings_in
from shared.config.settings import ENV_PREFIX, JobSettings, flag
from shared.errors import InputError, did_you_mean
from shared.evaluation.settings import ACCURACY_ROWS
from shared.run.migrations import open_stored_run

DEFAULT_STEPS = ("sft", "qat", "draft", "bench")
_OUTPUTS = {"sft": "model", "live": "model", "qat": "model.gguf"}
_ABOUT_ROWS = ("data", "eval_data", "columns", "prompt_format", "system", "chat_template_kwargs", "metric")
_OWN = ("model", "out", "overwrite", "keep_passed", "dry_run", "for_gpu", "steps", "set")


class PipelineSettings(JobSettings):
    """Run jobs one after another, each on the output before it, and sum them up on one page."""

    USUAL = ("model", "data", "out", "set", "dry_run")
    EXAMPLE = "--config data/pipeline.yaml"
    NESTED = ("steps",)

    out: str = Field("runs/pipeline", min_length=1)
    """The folder for the steps' runs and the page."""
    steps: Any = None
    """The jobs in their order, such as sft,qat,eval. In a --config file each may have its settings. Default:
    sft,qat,draft,bench."""
    set: tuple[str, ...] = ()
    """A setting of one step, such as qat.format=q4_k_m. Repeat it for more."""
    metric: str | None = None
    """The --metric of each step that scores answers."""
    gpus: int | None = None
    """The --gpus of each step that trains."""


@dataclass
class Step:
    name: str  # of its folder: the job's, with a number from the second on
    job: str
    values: dict[str, Any]  # its settings, as text
    folder: Path

    @property
    def output(self) -> str | None:
        """The model that it makes."""
        return str(self.folder / _OUTPUTS[self.job]) if self.job in _OUTPUTS else None

    def flags(self, **more: Any) -> list[str]:
        flags = []
        for name, value in (self.values | more).items():
            items = [f"{key}={x}" for key, x in value.items()] if isinstance(value, dict) else value
            flags += [f"{flag(name)}={item}" for item in (items if isinstance(items, list | tuple) else [items])]
        return flags

    def settings(self) -> JobSettings:
        try:
            return parse_settings(self.job, settings_class(self.job), self.flags())
        except InputError as error:
            raise InputError(f"Step {self.name}: {error}") from None


def _fields(job: str, where: str) -> list[str]:
    if job not in job_names():
        raise InputError(f"{where}: there is no job {job!r:.40}.{did_you_mean(job, job_names())}")
    return [*settings_class(job).model_fields, "config"]


def _listed(steps: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each step's job and own settings, from `sft,qat`, or from YAML's list or mapping of `job: settings`."""
    text = steps.value if isinstance(steps, yaml.ScalarNode) else steps or ",".join(DEFAULT_STEPS)
    if isinstance(text, str):
        return [(job, {}) for job in map(str.strip, text.lower().split(",")) if _fields(job, "steps")]
    listed = []
    for item in steps.value if isinstance(steps, yaml.SequenceNode) else [steps]:
        for key, node in item.value if isinstance(item, yaml.MappingNode) else [(item, None)]:
            job = key.value.strip().lower() if isinstance(key, yaml.ScalarNode) else ""
            fields = _fields(job, f"--config, line {key.start_mark.line + 1}")
            is_bare = isinstance(node, yaml.ScalarNode) and node.value in ("", "~", "null")
            listed.append((job, {} if node is None or is_bare else settings_in(node, f"step {job}", fields)))
    if not listed:
        raise InputError("The pipeline has no steps. List some, such as `steps: [sft, qat, eval]`.")
    return listed


def _named(settings: PipelineSettings) -> list[Step]:
    steps: dict[str, Step] = {}
    for job, values in _listed(settings.steps):
        number = 1 + sum(step.job == job for step in steps.values())
        name = job if number == 1 else f"{job}-{number}"
        steps[name] = Step(name, job, values, Path(settings.out).expanduser() / name)
    for each in settings.set:
        target, has_value, value = each.partition("=")
        name, _, field = target.partition(".")
        if name not in steps or not has_value:
            raise InputError(f"--set {target:.60}: expected STEP.SETTING=VALUE, for one of {', '.join(steps)}.")
        steps[name].values[field.replace("-", "_")] = value
    for step in steps.values():
        for name in {"out", "dry_run"} & step.values.keys():
            raise InputError(f"Step {step.name} sets {name}, which the pipeline decides. Give it to the pipeline.")
    return list(steps.values())


def _began_with_own_split(step: Step) -> bool:
    """Whether its folder holds a run that chose its held-out rows itself. That run keeps them."""
    stored = open_stored_run(step.folder)
    return bool(stored and not stored.record.settings.get("split_from"))


def _not_for(step: Step) -> Sequence[str]:
    """The common settings that would mean something else to a step."""
    if step.job == "bench":  # it needs long text
        return _ABOUT_ROWS
    if "tasks" in step.values:
        return [name for name in _ABOUT_ROWS if name not in ("system", "chat_template_kwargs")]
    return ["eval_data"] if step.job == "live" or (step.job == "eval" and "data" in step.values) else []


def _rows_of_earlier(steps: list[Step]) -> dict[str, Any]:
    """The settings that give the held-out rows of the first of these steps that has data of its own."""
    for step in (step for step in steps if step.job in ("sft", "qat")):
        own = step.settings()
        if own.data:
            values = {name: getattr(own, name) for name in _ABOUT_ROWS if getattr(own, name)}
            return values if own.eval_data else values | {"split_from": str(step.folder)}
    return {}


def plan(argv: Sequence[str]) -> tuple[PipelineSettings, list[Step]]:
    """Refuses a mistake in any step's settings."""
    settings = parse_settings("pipeline", PipelineSettings, argv)
    for name in (*PipelineSettings.model_fields, "config"):  # they reach only the steps that they are meant for
        os.environ.pop(ENV_PREFIX + name.upper(), None)
    common = {name: getattr(settings, name) for name in sorted(settings.model_fields_set) if name not in _OWN}
    steps, weights, latest = _named(settings), settings.model, settings.model
    split_from: Step | None = None
    for step in steps:
        own, fields = step.values, _fields(step.job, "steps")
        values = {name: x for name, x in common.items() if name in fields and name not in _not_for(step)}
        if step.job != "eval" and (weights != settings.model or "model" in settings.model_fields_set):
            values["model"] = weights
        if step.job == "eval" and "server" not in own:
            values["model"] = latest
        if step.job == "eval" and latest != settings.model and not settings.smoke:
            values["against"] = settings.model
        if step.job == "eval" and not (settings.data or {"data", "eval_data", "tasks"} & (values | own).keys()):
            values = _rows_of_earlier(steps[: steps.index(step)]) | values
        step.values = values | own | {"out": str(step.folder)}
        if step is steps[0] and step.job != "eval" and step.settings().model != settings.model:  # by a recipe, say
            settings = settings.model_copy(update={"model": step.settings().model})
            weights = latest = settings.model

        # The first step that holds rows out of the common --data decides them for all.
        uses_split = settings.data and "split_from" in fields and not {"eval_data", "tasks"} & step.values.keys()
        if uses_split and not {"data", "split_from"} & own.keys():
            if not split_from:
                split_from = None if step.job == "eval" else step
            elif settings.overwrite or not _began_with_own_split(step):
                step.values["split_from"] = str(split_from.folder)
                if step.job == "qat" and "config" not in own and not settings.smoke:
                    step.values.setdefault("eval_rows", ACCURACY_ROWS)  # as many as sft scores
        if not getattr(step.settings(), "merge", True):
            raise InputError(f"The pipeline hands on {step.name}'s merged model. Leave out its `merge` setting.")
        latest = step.output or latest
        weights = step.output if step.output and step.job != "qat" else weights
    return settings, steps
