"""The settings of jobs that train on several GPUs and nodes, and of those that use the shared loop."""

import math
import os
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from shared.config.settings import AnyCase, JobSettings

DEFAULT_PORT = 29500


class DistributedSettings(JobSettings):
    HEADING = "several GPUs"
    FREE_TO_CHANGE = (*JobSettings.FREE_TO_CHANGE, "gpus", "nodes")

    gpus: int = Field(1, ge=1, le=64)
    """GPUs of each node to train on. With --device cpu, processes."""
    nodes: int = Field(1, ge=1, le=1024)
    """Machines to train on. Each runs the same command with its own --node-rank, and all share the run folder."""
    node_rank: int = Field(0, ge=0)
    """This machine among them. Node 0 reads the data, checks the result and writes the report."""
    leader: str | None = Field(None, min_length=1)
    """HOST or HOST:PORT of node 0, which listens there."""
    wait_minutes: float = Field(30, gt=0)
    """How long the nodes wait for each other to start."""

    @model_validator(mode="after")
    def _placed(self) -> Self:
        if self.ranks > 1 and ":" in self.device:
            raise ValueError("--device picks one GPU and --gpus several. Choose them with CUDA_VISIBLE_DEVICES.")
        if self.node_rank >= self.nodes:
            raise ValueError(f"--node-rank is {self.node_rank}, and --nodes {self.nodes}. Nodes count from 0.")
        self.leader_address()
        return self

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes

    def leader_address(self) -> tuple[str, int]:
        try:
            url = urlsplit(f"//{self.leader or 'localhost'}")
            if url.hostname and url.port != 0 and not (url.path or url.query or url.username):
                return url.hostname, url.port or DEFAULT_PORT
        except ValueError:
            pass
        raise ValueError("--leader is not a HOST or HOST:PORT, such as 10.0.0.1:29500.")

    def recorded(self) -> dict[str, Any]:
        """Leaves out where the nodes meet, which may differ between attempts."""
        meeting = ("node_rank", "leader", "wait_minutes")
        return {name: value for name, value in super().recorded().items() if name not in meeting}


def flags_from_torchrun() -> list[str]:
    """The flags that place this process, if torchrun has started it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    variables = {"gpus": "LOCAL_WORLD_SIZE", "nodes": "GROUP_WORLD_SIZE", "node-rank": "GROUP_RANK"}
    return [f"--{name}={os.environ[variable]}" for name, variable in variables.items()]


class TrainingSettings(DistributedSettings):
    HEADING = "training"
    FREE_TO_CHANGE = (
        *DistributedSettings.FREE_TO_CHANGE,
        *("sharding", "save_minutes", "save_every", "batch_tokens", "recompute"),
    )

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
    def sharded(self) -> bool:
        return self.sharding == "fsdp"

    @property
    def shards(self) -> int:
        return self.ranks if self.sharded else 1

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def total_steps(self, rows: int) -> int:
        return self.max_steps or math.ceil(self.epochs * self.steps_per_epoch(rows))

    def lr_at(self, step: int, total: int) -> float:
        """The learning rate of a step, counted from 1. It is never zero, so a run of one step learns too."""
        rising = math.ceil(self.warmup * total)
        if step <= rising:
            return self.lr * step / rising
        return self.lr * (1 + math.cos(math.pi * (step - rising) / (total - rising + 1))) / 2
