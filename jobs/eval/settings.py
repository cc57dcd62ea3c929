from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from shared.config.settings import flag
from shared.engines.settings import ServerSettings, check_url
from shared.evaluation.settings import LIMITS, AccuracySettings
from shared.redaction import public_url

ANSWERS, HARNESS_RESULTS = "answers.jsonl", "lm-eval.json"
_ABOUT_ROWS = ("data", "eval_data", "split_from", "columns", "prompt_format", "metric")


def _names(value: Any) -> list[str] | None:
    text = value if isinstance(value, str) else ",".join(value or ())
    return [name.strip() for name in text.split(",") if name.strip()] or None


class EvalSettings(AccuracySettings, ServerSettings):
    """Score a model's answers to your rows, alone or against another model."""

    USUAL = ("model", "data", "against", "metric", "server", "eval_rows", "max_new_tokens", "min_accuracy", "max_drop")
    EXAMPLE = "--model runs/qat/latest --against runs/sft/latest --data data/test.jsonl"
    FREE_TO_CHANGE = (
        *AccuracySettings.FREE_TO_CHANGE,
        *LIMITS,
        *("batch_size", "api_key_file", "against_key_file", "request_minutes"),
    )
    SMOKE = {"eval_rows": 6, "max_new_tokens": 8}

    model: str = Field(AccuracySettings.model_fields["model"].default, min_length=1)
    """A hub name, a model's folder, an adapter, a GGUF file, or the folder of a run that has made one."""
    against: str | None = Field(None, min_length=1)
    """A second model to compare with, in any form of --model, or a server's URL."""
    eval_rows: int = Field(1000, ge=1)
    """Score at most this many rows, from the first on."""
    max_new_tokens: int = Field(512, ge=1, le=2**20)
    """The longest answer."""
    batch_size: int = Field(16, ge=1, le=256)
    """Rows that are answered at once."""
    tasks: Annotated[tuple[str, ...] | None, BeforeValidator(_names)] = None
    """Run these tasks of lm-evaluation-harness, by name or YAML file, in place of --data."""
    served_model: str | None = Field(None, min_length=1)
    """Which model of --server to ask, if it has several."""
    against_served_model: str | None = Field(None, min_length=1)
    """The same for a server in --against."""
    against_key_file: str | None = Field(None, min_length=1)
    """A file with the API key of a server in --against. The key of --server goes to no other address."""

    @property
    def is_against_server(self) -> bool:
        return "://" in (self.against or "")

    @property
    def scored_data_name(self) -> str:
        return self.model_copy(update={"data": self.eval_data or self.data}).data_name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.against and self.is_against_server:
            check_url(self.against, "--against")
        if self.max_drop is not None and not self.against:
            raise ValueError("--max-drop compares two models. Name the other with --against.")
        if self.served_model and not self.server:
            raise ValueError("--served-model is one of a server's models. Name the server with --server.")
        for name in _ABOUT_ROWS if self.tasks else ():
            if getattr(self, name):
                raise ValueError(f"--tasks bring their own rows and metrics. Leave out {flag(name)}, or --tasks.")
        return self

    def has_work_left(self, folder: Path, report: dict[str, Any]) -> bool:
        """A metric's file may have changed, and scoring the saved answers again is quick."""
        return ":" in (self.metric or "")

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | ({"against": public_url(self.against or "")} if self.is_against_server else {})
