import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shared.config.settings import AnyCase
from shared.engines.install import find_python, has_gpu
from shared.engines.settings import EngineSettings

MODEL, OPTIMIZER = "model", "optimizer"
_PLACES = ("server", "share_dir", "api_key_file")
_SERVING = ("engine", "engine_args", "start_minutes", "request_minutes", "keep_serving")


class LiveSettings(EngineSettings):
    """Train a model's weights inside the SGLang or vLLM server that serves them, one checked update at a time."""

    USUAL = ("model", "data", "server", "engine", "watch", "keep_serving", "rollback", "out", "dry_run")
    EXAMPLE = "--server http://127.0.0.1:30000 --data data/facts.jsonl"
    SUBJECT = "Training {model} in its server on {data}"
    FREE_TO_CHANGE = (*EngineSettings.FREE_TO_CHANGE, *_PLACES, *_SERVING, "idle_minutes", "save_minutes")
    PLACES = (*EngineSettings.PLACES, *_PLACES)
    MOVABLE = ("watch",)
    SMOKE = {"max_steps": 2, "lr": 1e-3, "rank": 16, "eval_rows": 2, "kl_rows": 2, "samples": 1, "sample_tokens": 4}

    eval_data: str | None = Field(None, min_length=1)
    """The guard set: rows on which the loss must not rise. Default: built-in rows, and no part of --data."""
    engine: Annotated[Literal["auto", "sglang", "vllm"], AnyCase] = "auto"
    """The engine to start, without --server. auto is SGLang, unless only vLLM is installed."""
    keep_serving: bool = False
    """Leave the engine that the job started running."""
    share_dir: str | None = Field(None, min_length=1)
    """The private folder that the engine's plugin was given. Default: one for the engine's port, in Strop's cache."""
    recover: bool = False
    """Restore the last checkpoint on a --server whose trainer was killed in an update, and stop."""
    rollback: str | None = Field(None, min_length=1)
    """Give --server back the weights that it had before the run in this folder, and stop."""
    watch: str | None = Field(None, min_length=1)
    """After --data, learn from each file that appears in this folder, once."""
    idle_minutes: float | None = Field(None, ge=0)
    """Finish when --watch has had no new file for this long. Default: never."""

    epochs: float = Field(8, gt=0, le=1e6)
    """Passes over --data, and over each watched file."""
    max_steps: int | None = Field(None, ge=1)
    """Make exactly this many updates on --data and on each watched file, whatever --epochs says."""
    batch_size: int = Field(4, ge=1)
    """Rows in one update."""
    max_length: int = Field(2048, ge=2, le=2**24)
    """Rows are cut to this many tokens."""
    train_context: bool = False
    """Take gradients through the context too, which costs its activations."""
    optimizer: Annotated[Literal["apollo", "apollo-mini"], AnyCase] = "apollo"
    """apollo scales each channel; apollo-mini has rank 1 and scales whole matrices, with next to no state."""
    rank: int = Field(64, ge=1, le=4096)
    """The rank of apollo's projection. A tensor with a side no longer than this gets AdamW."""
    projection: Annotated[Literal["sketch", "gaussian"], AnyCase] = "sketch"
    """Its kind. gaussian is the paper's, and slower."""
    lr: float = Field(1e-4, gt=0, le=1e3)
    """The learning rate. It is constant."""
    optimizer_state: str | None = Field(None, min_length=1)
    """An earlier run's optimizer folder, or none. Default: that of the run that made the served weights."""
    save_minutes: float = Field(5, ge=0)
    """Minutes between checkpoints. Recovery after a kill goes back to the last one."""

    kl_weight: float = Field(2.0, ge=0, le=1e3)
    """The weight in the loss of the KL from the model that the run began with, against forgetting; 0 is none."""
    kl_data: str | None = Field(None, min_length=1)
    """Rows like your traffic, on whose answers that KL is taken, one in each update. Default: built-in rows."""
    kl_rows: int = Field(24, ge=1)
    """The most examples to take from those."""

    eval_rows: int = Field(12, ge=1)
    """Examples taken from the guard set. The trainer scores them before each update, and the server after it."""
    max_regression: float = Field(0.1, ge=0)
    """How far the guard loss may rise above where it began, in nats per token."""
    max_gap: float = Field(0.15, gt=0)
    """How far the server's log-probabilities may lie from the trainer's, on average."""
    recall_data: str | None = Field(None, min_length=1)
    """Reworded questions with short answers, which are not trained. The server is asked them before and after."""
    samples: int = Field(3, ge=0, le=1000)
    """Prompts of --data, and of each watched file, that the server answers before and after training on it."""
    sample_tokens: int = Field(40, ge=1, le=2**16)
    """The most tokens in one of those answers."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.recover or self.rollback) and not self.server:
            raise ValueError("--recover and --rollback work on a running engine. Name it with --server.")
        if (self.recover or self.rollback) and self.dry_run:
            raise ValueError("--recover and --rollback write weights, so they have no --dry-run.")
        if self.server and self.smoke:
            raise ValueError("--smoke makes a model of its own, so it takes no --server.")
        if self.keep_serving and (self.smoke or self.dry_run):
            raise ValueError("--keep-serving is for a real run. Leave out --smoke and --dry-run.")
        return self

    @property
    def engine_outlives_job(self) -> bool:
        return bool(self.server or self.keep_serving)

    def total_steps(self, examples: int) -> int:
        return self.max_steps or math.ceil(self.epochs * math.ceil(examples / self.batch_size))

    def chosen_engine(self, on_gpu: bool) -> str:
        if self.engine != "auto":
            return self.engine
        return "vllm" if find_python("vllm", on_gpu) and not find_python("sglang", on_gpu) else "sglang"

    def engines_to_start(self) -> list[str]:
        on_gpu = has_gpu() and self.device != "cpu"
        return [] if self.server or self.smoke or (self.for_gpu and not on_gpu) else [self.chosen_engine(on_gpu)]
