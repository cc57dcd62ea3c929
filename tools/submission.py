"""A job or a pipeline on its way to a container."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jobs import settings_class
from jobs.pipeline_steps import plan
from shared.config.parsing import parse_settings
from shared.config.settings import JobSettings, flag
from shared.errors import InputError

ROOT = Path(__file__).resolve().parent.parent
# The settings that may name a file or a folder to read.
INPUTS = (
    *("model", "student", "adapter", "against", "drafter", "init_drafter", "target_gguf", "tokenizer", "template"),
    *("data", "eval_data", "other_data", "split_from", "watch", "plan", "baseline", "optimizer_state", "rollback"),
    *("api_key_file", "against_key_file"),
)
Values = dict[str, str | tuple[str, ...]]  # settings as text, by field name; a tuple is a repeated flag


def pairs(values: Values) -> list[tuple[str, str]]:
    return [(name, item) for name, value in values.items() for item in (value if isinstance(value, tuple) else [value])]


def flags(values: Values) -> list[str]:
    return [f"{flag(name)}={value}" for name, value in pairs(values)]


@dataclass(frozen=True)
class Submission:
    job: str
    values: Values
    placement: dict[str, str]  # the Make variables that say where it runs

    @cached_property
    def parsed(self) -> list[JobSettings]:
        """Its settings, with those of the --config file, and then those of each step of a pipeline."""
        if self.job != "pipeline":
            return [parse_settings(self.job, settings_class(self.job), flags(self.values))]
        settings, steps = plan(flags(self.values))
        return [settings, *(step.settings() for step in steps)]

    @property
    def settings(self) -> JobSettings:
        return self.parsed[0]

    def most(self, *names: str) -> int:
        return max(getattr(each, name, None) or 1 for each in self.parsed for name in names)

    @property
    def nodes(self) -> int:
        return 1 if self.settings.dry_run else self.most("nodes")

    def inputs(self) -> list[tuple[str, str]]:
        """Each setting that was given and may name a path, with its value."""
        given = (each.model_dump(include={*INPUTS}, exclude_unset=True, exclude_none=True) for each in self.parsed)
        return list(dict.fromkeys(pair for values in given for pair in pairs(values)))


def choose_gpu(placement: dict[str, str], choices: list[str]) -> str:
    gpu = placement.get("GPU", "nvidia").lower()
    if gpu not in choices:
        raise InputError(f"GPU is {gpu!r}. Choose from {', '.join(choices)}.")
    return gpu


def is_on(variables: dict[str, str], name: str) -> bool:
    value = variables.get(name, "0").lower()
    if value not in ("0", "false", "no", "1", "true", "yes"):
        raise InputError(f"{name} is {value!r}. Give {name}=1, or leave it out.")
    return value in ("1", "true", "yes")


def program(name: str) -> str:
    path = shutil.which(name)
    if not path:
        raise InputError(f"This needs {name}, which is not on PATH. Install it.")
    return path
