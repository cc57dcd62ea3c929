"""The settings that every job takes. Nothing here imports torch, so mistakes are reported at once."""

import json
import string
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

ENV_PREFIX = "STROP_"
_LARGEST_COUNT = 10**12  # so that one times a size still fits the 64 bits of torch, numpy and range
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMN_ROLES = ("prompt", "input", "answer", "system", "messages", "tools", "text", "label")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _column_map(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
    if not all(column.strip() for _, _, column in pairs):
        raise ValueError("expected ROLE=COLUMN pairs, such as prompt=title,answer=body")
    columns = {role.strip().lower(): column.strip() for role, _, column in pairs}
    if any(columns[role.strip().lower()] != column.strip() for role, _, column in pairs):
        raise ValueError("a role has two columns, and can take only one")
    return columns


def _sources(value: Any) -> Any:
    """One source as its name, and several as a tuple."""
    if value is None:
        return None
    names = tuple(dict.fromkeys(value if isinstance(value, list | tuple) else [value]))
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError("expected a file, a folder, a glob or a hub data set, or a list of them")
    return names if len(names) > 1 else names[0]


def _typed(value: Any) -> Any:
    """A value that was given as text: `false` and `7` are JSON, and `low` is itself."""
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return value


def _json_object(value: Any) -> Any:
    """A JSON object, NAME=value pairs or a YAML mapping, as one JSON text. So settings.yaml keeps the values' types."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.dumps(json.loads(value), sort_keys=True)
    if isinstance(value, str):
        pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
        if not all(name.strip().isidentifier() and text.strip() for name, _, text in pairs):
            raise ValueError("expected a JSON object, or NAME=value pairs such as enable_thinking=false")
        value = {name.strip(): text.strip() for name, _, text in pairs}
    if isinstance(value, dict):
        typed = {name: _typed(each) if isinstance(each, str) else each for name, each in value.items()}
        return json.dumps(typed, sort_keys=True)
    return value


def _items(value: Any) -> Any:
    return [item.strip() for item in value.strip(" []").split(",") if item.strip()] if isinstance(value, str) else value


def format_columns(prompt_format: str | None) -> list[str]:
    """The columns that a --prompt-format names."""
    return [name for _, name, _, _ in string.Formatter().parse(prompt_format or "") if name is not None]


def _prompt_format(value: str | None) -> str | None:
    mend = 'expected columns in braces, such as "{subject}: {body}"; write a brace of the text twice'
    try:
        parts = list(string.Formatter().parse(value or "{column}"))
    except ValueError:
        raise ValueError(mend) from None
    fields = [part[1:] for part in parts if part[1] is not None]
    if not fields or any(not (name or "").strip() or spec or conversion for name, spec, conversion in fields):
        raise ValueError(mend)
    return value


AnyCase, AS_LIST = BeforeValidator(_lower), BeforeValidator(_items)
AS_SORTED_LIST = AS_LIST, AfterValidator(lambda items: items and sorted(set(items)))
Sources = Annotated[str | tuple[str, ...] | None, BeforeValidator(_sources)]


class JobSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )
    # For --help: the heading of the settings that the class adds, those to show first, and a call.
    HEADING: ClassVar[str] = "every job"
    USUAL: ClassVar[tuple[str, ...]] = ("model", "data")
    EXAMPLE: ClassVar[str] = "--data data/rows.jsonl"
    # How a report's first sentence begins.
    SUBJECT: ClassVar[str] = "Running {model} on {data}"
    # Keys of a --config file that hold more than one setting, and that the command reads itself.
    NESTED: ClassVar[tuple[str, ...]] = ()
    # What --smoke puts in place of the job's real sizes.
    SMOKE: ClassVar[dict[str, Any]] = {}
    # What may differ when a run resumes. A replaced pod may land on other hardware.
    FREE_TO_CHANGE: ClassVar[tuple[str, ...]] = ("device", "compile", "max_unusable")
    # Those that say only where a run takes place, and may differ even when it has passed.
    PLACES: ClassVar[tuple[str, ...]] = ("device",)
    # Folders without fixed content. They count by their path, unless --out names the run.
    MOVABLE: ClassVar[tuple[str, ...]] = ()
    # Whether all of FREE_TO_CHANGE may differ when the run has passed. It then goes on from where it ended.
    REOPENS: ClassVar[bool] = False

    model: str = Field(DEFAULT_MODEL, min_length=1)
    """Hub name (OWNER/NAME[@REVISION]) or folder of the model."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    data: Sources = None
    """File, folder, glob or hub data set (OWNER/NAME[@REVISION][:CONFIG][:SPLIT]); repeat it to join several.
    Default: the built-in sample."""
    eval_data: Sources = None
    """Held-out data; repeat it to join several. Default: a de-duplicated part of --data."""
    columns: Annotated[dict[str, str], BeforeValidator(_column_map)] = {}
    """Your own column names, such as prompt=title,answer=body."""
    prompt_format: Annotated[str | None, AfterValidator(_prompt_format)] = None
    """Make each prompt from a row's columns, such as "{subject}: {body}"."""
    system: str | None = Field(None, min_length=1)
    """A system prompt for the rows that have none of their own."""
    chat_template_kwargs: Annotated[str | None, BeforeValidator(_json_object)] = None
    """The chat template's switches, as JSON or as pairs such as enable_thinking=false. A row's own come first."""
    max_unusable: float = Field(0.2, ge=0, le=1)
    """Refuse data of which more than this share of the rows cannot be used. Repeated rows do not count."""
    out: str | None = Field(None, min_length=1)
    """The run folder. Default: runs/JOB/<time>, or an unfinished run there with the same settings."""
    overwrite: bool = False
    """Replace the Strop run that --out holds, once the new one has passed."""
    keep_passed: bool = False
    """With --overwrite: keep that run if it passed, and had the same settings and inputs."""
    device: Annotated[str, AnyCase] = Field("auto", pattern=r"^(auto|cpu|(cuda|rocm)(:\d{1,2})?)$")
    """auto, cpu, cuda or rocm, with :N to pick one GPU."""
    dtype: Annotated[Literal["auto", "bf16", "fp32"], AnyCase] = "auto"
    """Compute precision; auto is bf16 where the hardware has it."""
    compile: bool = True
    """On a GPU, and for live's optimiser on a CPU, use fused kernels and graphs that agree with the plain code."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seed of every random choice."""
    dry_run: bool = False
    """Check settings, model and data, say what would be done, and stop."""
    for_gpu: bool = False
    """With --dry-run on a CPU: check the host memory and the disk that a run on GPUs would need here."""
    smoke: bool = False
    """Run the whole job on a tiny random model, without the network."""
    report_to: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], AS_LIST, AnyCase] = []
    """Also send the metrics to these trackers: tensorboard, wandb, mlflow. Their failure never ends a run."""
    verbose: bool = False
    """Also log each step, each request to an engine, and the warnings of transformers."""
    quiet: bool = False
    """Log only warnings, failed checks and errors."""

    @field_validator("columns")
    @classmethod
    def _known_roles(cls, columns: dict[str, str]) -> dict[str, str]:
        for role in columns:
            if role not in COLUMN_ROLES:
                raise ValueError(f"{role!r} is not one of {', '.join(COLUMN_ROLES)}")
        return columns

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        for role in {"prompt", "messages", "text"} & self.columns.keys() if self.prompt_format else ():
            raise ValueError(f"--prompt-format and --columns {role}= each say what is asked. Leave one out.")
        return self

    @model_validator(mode="after")
    def _plans_when_dry(self) -> Self:
        if self.for_gpu and not self.dry_run:
            raise ValueError("--for-gpu is for a dry run. Add --dry-run, or choose a GPU with --device.")
        return self

    @property
    def model_name(self) -> str:
        """--model, for messages."""
        return "a tiny random model" if self.smoke else self.model

    @property
    def data_name(self) -> str:
        """--data, for messages."""
        return self.data if isinstance(self.data, str) else " and ".join(self.data or ["the built-in sample"])

    @property
    def reads_pairs(self) -> bool:
        """Whether each row must have a rejected answer beside its chosen one."""
        return False

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return dict(json.loads(self.chat_template_kwargs or "{}"))

    @field_validator("*")
    @classmethod
    def _countable(cls, value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, int) and item > _LARGEST_COUNT for item in items):
            raise ValueError(f"a count may be at most {_LARGEST_COUNT:,}")
        return value

    def free_to_change(self, folder: Path) -> tuple[str, ...]:
        return self.FREE_TO_CHANGE

    def has_work_left(self, folder: Path, report: dict[str, Any]) -> bool:
        """Whether the same command goes on with the run that has ended with this report."""
        return False

    def engines_to_start(self) -> list[str]:
        """The serving engines that Make installs before the job runs."""
        return []

    def recorded(self) -> dict[str, Any]:
        """What settings.yaml holds: all but the settings that say what to do with the run folder and the log."""
        left_out = {"out", "overwrite", "keep_passed", "dry_run", "for_gpu", "report_to", "verbose", "quiet"}
        return self.model_dump(mode="json", exclude=left_out)


class SplitSettings(JobSettings):
    """Of a job that holds rows out."""

    split_from: str | None = Field(None, min_length=1)
    """A run folder, whose held-out rows of --data are this run's too. Name the run that trained --model."""

    @model_validator(mode="after")
    def _has_one_split(self) -> Self:
        if self.split_from and self.eval_data:
            raise ValueError("--split-from and --eval-data each name the held-out rows. Leave one out.")
        return self


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
