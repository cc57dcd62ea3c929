from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shared.config.settings import AS_SORTED_LIST, AnyCase, JobSettings
from shared.engines.settings import check_arguments

RESULTS, CSV, LOG = "results.jsonl", "results.csv", "vllm.log"
Counts = Annotated[list[Annotated[int, Field(ge=1, le=2**30)]], Field(min_length=1, max_length=64), *AS_SORTED_LIST]
Shares = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1, max_length=64), *AS_SORTED_LIST]


class BenchSettings(JobSettings):
    """Plan a split KV cache, check it, and measure its quality and speed against dense attention."""

    USUAL = ("model", "data", "granularity", "global_heads", "prefix_lengths", "batch_sizes", "heal_steps", "out")
    EXAMPLE = "--model Qwen/Qwen3-8B --data data/book.txt --global-heads 0.25,0.5"
    SUBJECT = "Splitting the KV cache of {model} on {data}"
    FREE_TO_CHANGE = (*JobSettings.FREE_TO_CHANGE, "max_drop", "engine_args")
    SMOKE = {
        "sinks": 2,
        "window": 16,
        "length": 128,
        "quality_rows": 2,
        "random_plans": 2,
        "heal_steps": 30,
        "heal_lr": 3e-3,
        "prefix_lengths": [32, 96],
        "decode_steps": 4,
        "repeats": 2,
    }

    granularity: Annotated[Literal["head", "layer"], AnyCase] = "head"
    """Window single KV heads, for Strop's own cache, or whole layers, in a folder that stock vLLM serves."""
    global_heads: Shares | None = None
    """The share of KV heads that keep the whole context, or several: 0.25,0.5. Default: 0.25, or 0.5 by layer."""
    sinks: int | None = Field(None, ge=0)
    """The first tokens, which the other heads always see. Default: the --plan's, else 4. By layer, none."""
    window: int | None = Field(None, ge=1)
    """The recent tokens that they see, the current one included. Default: the --plan's, else 256."""
    plan: str | None = Field(None, min_length=1)
    """A plan from an earlier run, or a DuoAttention pattern folder, in place of scoring the heads."""
    scoring: Annotated[Literal["attribution", "probe", "gates"], AnyCase] = "attribution"
    """Rank heads by their share of the KL from dense on eight rows, by a quicker copy probe, or by learnt gates."""
    gate_steps: int = Field(60, ge=1)
    """Training steps of those gates, one row each."""
    length: int | None = Field(None, ge=32)
    """Tokens in a row for the probe and for quality. Default: the model's context, up to 2048."""
    train_length: int | None = Field(None, ge=32)
    """Tokens in a row for gates and healing, and the most for attribution. Default: --length."""
    heal_steps: int | None = Field(None, ge=0)
    """Steps that train an attention adapter for each plan, one row each. Default: none, or 100 by layer."""
    heal_rank: int = Field(16, ge=1, le=1024)
    """The rank of that adapter."""
    heal_lr: float = Field(1e-3, gt=0, le=1)
    """Its peak learning rate."""
    recompute: bool = False
    """Activation checkpointing for gates and healing, and for attribution on a CPU. On a GPU that always has it."""
    quality_rows: int = Field(2, ge=1)
    """Held-out rows for perplexity; each is used again with pass keys."""
    random_plans: int = Field(1, ge=0, le=100)
    """Random plans of the same size to compare each plan's quality with."""
    task_rows: int = Field(1, ge=0)
    """Rows of eight questions, for each retrieval task and length."""
    task_lengths: Counts | None = None
    """The tokens in those rows. Default: half of --length, and all of it."""
    max_drop: float | None = Field(None, ge=0, le=1)
    """Fail a plan whose accuracy on the tasks is this far below dense's, as in 0.1. Default: none, or 0.5 by layer."""
    engine_args: str = ""
    """More arguments for the vLLM that checks a plan by layer, as in a shell."""

    prefix_lengths: Counts = [512, 2048]
    """Tokens in the cache before decoding starts."""
    batch_sizes: Counts = [1]
    """Rows at once."""
    decode_steps: int = Field(16, ge=2)
    """Cached steps after the prefix. The first is reported by itself."""
    warmup: int = Field(1, ge=0)
    """Untimed runs of each variant in each cell."""
    repeats: int = Field(3, ge=1)
    """Timed runs."""
    prefill_chunk: int | None = Field(None, ge=2)
    """Prefill this many tokens at a time, which saves memory. Default: the whole prefix."""
    graphs: bool = True
    """On a GPU, capture the decode step of dense and of the plans as a graph."""
    baseline: str | None = Field(None, min_length=1)
    """An earlier bench run's folder. Cells that are slower beyond noise are flagged."""
    fail_on_regression: bool = False
    """Make such a cell a failed check."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_arguments(self.engine_args, "--engine-args")
        if self.granularity == "layer" and self.sinks and not self.smoke:
            raise ValueError("vLLM keeps no sink tokens, so --granularity layer has none. Leave out --sinks.")
        return self

    @property
    def writes_models(self) -> bool:
        return bool(self.heal_steps) or self.granularity == "layer"

    def engines_to_start(self) -> list[str]:
        return ["vllm"] if self.granularity == "layer" and not (self.smoke or self.dry_run) else []
