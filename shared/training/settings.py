"""The settings of a job that uses the shared training loop."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shared.cluster.settings import ClusterSettings
from shared.settings import AnyCase


class TrainingSettings(ClusterSettings):
    FREE_TO_CHANGE = (*ClusterSettings.FREE_TO_CHANGE, "save_minutes", "save_every", "batch_tokens", "recompute")

    epochs: float = Field(2, gt=0, le=1e6)
    """Passes over the training rows."""
    max_steps: int | None = Field(None, ge=1)
    """Take exactly this many steps, whatever --epochs says."""
    batch_size: int = Field(8, ge=1)
    """Rows in one step, over all GPUs."""
    batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward pass. It trades memory for speed, and leaves the step as it is. Default: by device."""
    lr: float = Field(5e-5, gt=0, le=10)
    """Peak learning rate of AdamW. It warms up, then falls along a cosine."""
    warmup: float = Field(0.1, ge=0, lt=1)
    """The share of the steps that warm up."""
    weight_decay: float = Field(0.0, ge=0)
    """Of matrices; gains and biases have none."""
    clip: float = Field(1.0, ge=0)
    """The largest gradient norm; 0 turns clipping off."""
    recompute: bool = False
    """Activation checkpointing: far less memory, for about a third more compute."""
    eval_every: int | None = Field(None, ge=1)
    """Steps between evaluations, of which the best is kept. Default: one epoch."""
    save_minutes: float = Field(10, ge=0)
    """Minutes between checkpoints."""
    save_every: int | None = Field(None, ge=1)
    """Steps between checkpoints, beside --save-minutes."""
    sharding: Annotated[Literal["ddp", "fsdp"], AnyCase] = "ddp"
    """ddp keeps the whole model on each GPU; fsdp splits weights and optimiser state between them."""

    @model_validator(mode="after")
    def _enough_gpus(self) -> Self:
        if self.sharding == "fsdp" and self.ranks == 1:
            raise ValueError("--sharding fsdp splits the model between GPUs. Add --gpus 2 or more.")
        return self

    @property
    def shards(self) -> int:
        return self.ranks if self.sharding == "fsdp" else 1

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def total_steps(self, rows: int) -> int:
        return self.max_steps or math.ceil(self.epochs * self.steps_per_epoch(rows))

    def lr_at(self, step: int, total: int) -> float:
        """For steps counted from 1. None has a rate of zero, so a run of one step learns too."""
        rising = math.ceil(self.warmup * total)
        if step <= rising:
            return self.lr * step / rising
        return self.lr * (1 + math.cos(math.pi * (step - rising) / (total - rising + 1))) / 2
