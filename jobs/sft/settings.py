from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shared.config.settings import AnyCase
from shared.evaluation.settings import LIMITS, HeldOutAccuracySettings
from shared.training.settings import TrainingSettings

MODEL, ADAPTER = "model", "adapter"


class SftSettings(TrainingSettings, HeldOutAccuracySettings):
    """Fine-tune a model on instructions or chats, with loss on the answers alone."""

    USUAL = ("model", "data", "epochs", "lr", "lora_rank", "template", "out", "dry_run")
    EXAMPLE = "--model Qwen/Qwen3-8B --data data/chats.jsonl --lora-rank 16 --lr 2e-4"
    SUBJECT = "Fine-tuning {model} on {data}"
    FREE_TO_CHANGE = (
        *TrainingSettings.FREE_TO_CHANGE,
        *LIMITS,
        "save_dtype",
        "samples",
        "sample_tokens",
        "min_stop_share",
    )
    SMOKE = {"max_steps": 8, "lr": 1e-3, "eval_every": 4, "samples": 2, "sample_tokens": 8}

    template: str = Field("auto", min_length=1)
    """auto (the model's chat template, else alpaca), chat, alpaca, tools, or a .jinja file."""
    tokenizer: str | None = Field(None, min_length=1)
    """A hub name, a folder, a tokenizer.json, or a vocab.json with its merges.txt. Default: the model's."""
    max_length: int | None = Field(None, ge=2, le=2**24)
    """Rows are cut to this many tokens. Default: the model's context, up to 4096."""
    eval_share: float = Field(0.1, gt=0, le=0.5)
    """The share of --data to hold out, without --eval-data. Half this share always goes to validation."""
    eval_rows: int = Field(1000, ge=1)
    """Hold out at most this many different prompts."""
    lora_rank: int = Field(0, ge=0, le=4096)
    """Train a LoRA adapter of this rank on every linear layer; 0 trains the whole model."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    save_dtype: Annotated[Literal["auto", "bf16", "fp16", "fp32"], AnyCase] = "auto"
    """The precision of the saved model; auto is that of --model."""
    samples: int = Field(8, ge=0, le=1000)
    """Held-out prompts that are answered before and after training."""
    sample_tokens: int = Field(192, ge=1, le=2**20)
    """The longest of those answers."""
    min_stop_share: float | None = Field(None, ge=0, le=1)
    """Fail unless this share of the tuned model's answers ends by itself. Default: half as many as before."""
    config_to: str | None = Field(None, min_length=1)
    """With --dry-run: write the tuned model's config and tokenizer to this new folder, for other jobs' dry runs."""

    @model_validator(mode="after")
    def _writes_config_when_dry(self) -> Self:
        if self.config_to and not self.dry_run:
            raise ValueError("--config-to is for a dry run; a real one writes OUT/model. Leave it out.")
        return self

    @model_validator(mode="after")
    def _has_answers_to_count(self) -> Self:
        if self.min_stop_share and not self.samples:
            raise ValueError("--min-stop-share counts the answers to --samples prompts. Give --samples 1 or more.")
        return self
