"""The settings of a job that scores answers."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from shared.config.settings import SplitSettings

METRICS = ("exact", "number", "contains", "label", "json", "tool_call")
ACCURACY_ROWS = 200
LIMITS = ("metric", "min_accuracy", "max_drop")


def _metric(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name, (file, _, function) = value.strip().lower().replace("-", "_"), value.strip().rpartition(":")
    if name not in METRICS and not (file.endswith(".py") and function.isidentifier()):
        raise ValueError(f"expected {', '.join(METRICS)}, or FILE.py:function")
    return name if name in METRICS else value.strip()


class AccuracySettings(SplitSettings):
    HEADING = "accuracy"

    metric: Annotated[str | None, BeforeValidator(_metric)] = None
    """What makes an answer right: exact, number, contains, label, json, tool_call or FILE.py:function. Default: chosen
    from the rows."""
    min_accuracy: float | None = None
    """Fail below this accuracy, from 0 to 1."""
    max_drop: float | None = None
    """Fail if the accuracy falls by more than this; 0.02 is two points. Default in sft and qat: fail if its interval
    lies wholly below minus five points."""

    @field_validator("min_accuracy", "max_drop")
    @classmethod
    def _is_a_share(cls, value: float | None) -> float | None:
        if value is not None and not 0 <= value <= 1:
            raise ValueError("expected a share from 0 to 1, such as 0.05 for five points")
        return value


class HeldOutAccuracySettings(AccuracySettings):
    """Of a job that compares its output with the model that it began with."""

    accuracy_rows: int | None = Field(None, ge=0)
    """Held-out rows to answer before and after, if they can be scored. Default: 200, and on a CPU fewer if their
    answers are long. 0 leaves that out."""

    @property
    def most_accuracy_rows(self) -> int:
        return ACCURACY_ROWS if self.accuracy_rows is None else self.accuracy_rows
