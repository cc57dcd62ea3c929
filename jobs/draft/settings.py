from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from shared.config.settings import AS_LIST, AS_SORTED_LIST, AnyCase, SplitSettings
from shared.engines.settings import EngineSettings, check_arguments
from shared.training.settings import TrainingSettings

PROMPTS, ANSWERS, DRAFTER = "prompts.jsonl", "regenerated.jsonl", "drafter"
DRAFTER_GGUF, TARGET_GGUF = "drafter.gguf", "target.gguf"
UNREACHABLE_STATES = (
    "The SGLang that draft starts listens on loopback, so other nodes cannot ask it for hidden states. "
    "Add --cache-states, or start SGLang yourself and name it with --server."
)
Stage = Literal["prepare", "regenerate", "train", "evaluate"]
_EVALUATION = (
    *("stages", "min_acceptance", "eval_tokens", "eval_temperature", "timed_prompts", "load_target"),
    *("serve_with", "serve_on", "serve_args", "target_gguf", "served_prompts", "min_speedup", "beat_lookup"),
)
_SERVING = (
    *("server", "served_model", "max_server_gap", "api_key_file", "engine_args"),
    *("start_minutes", "request_minutes", "concurrency", "retries"),
)
_FIXED_BY_ANSWERS = (
    *("model", "data", "eval_data", "columns", "smoke", "seed", "rows", "eval_rows"),
    *("max_length", "temperature", "max_new_tokens", "drafter", "chat_template_kwargs"),
    *("system", "prompt_format", "split_from"),
)


def _has_trained(folder: Path) -> bool:
    return (folder / "checkpoint/progress.json").exists() or (folder / DRAFTER).exists()


class DraftSettings(TrainingSettings, EngineSettings, SplitSettings):
    """Train a DFlash drafter on a model's own answers, and have an engine decode with it."""

    USUAL = (
        "model",
        "data",
        "rows",
        "stages",
        "engine",
        "server",
        "init_drafter",
        "serve_with",
        "drafter",
        "out",
        "dry_run",
    )
    EXAMPLE = "--model Qwen/Qwen3-8B --data data/prompts.jsonl --engine sglang"
    SUBJECT = "Making a drafter for {model} on {data}"
    REOPENS = True
    FREE_TO_CHANGE = (*TrainingSettings.FREE_TO_CHANGE, *_EVALUATION, *_SERVING, "max_failed", "cache_states")
    SMOKE = {
        "rows": 24,
        "eval_rows": 3,
        "max_new_tokens": 16,
        "eval_tokens": 16,
        "block_size": 4,
        "max_steps": 12,
        "timed_prompts": 2,
        "min_acceptance": 1,
    }

    stages: Annotated[list[Annotated[Stage, AnyCase]], Field(min_length=1), AS_LIST] = list(get_args(Stage))
    """Which to run. Repeat the command with the same --out and other stages to go on."""
    rows: int | None = Field(None, ge=1)
    """Train on at most this many rows. Default: all."""
    eval_rows: int = Field(48, ge=1)
    """Prompts to hold out for evaluation, and as many again to choose the best step; at most a tenth of --data each."""
    max_length: int = Field(3072, ge=4, le=2**20)
    """Tokens of a conversation that are trained on."""

    engine: Annotated[Literal["transformers", "sglang"], AnyCase] = "transformers"
    """What regenerates the answers, without --server."""
    served_model: str | None = Field(None, min_length=1)
    """The name under which --server lists the target. Default: that of --model, or the server's only one."""
    max_server_gap: float = Field(0.1, ge=0)
    """Refuse a --server whose greedy tokens fall short of the target's choice by more than this, in nats a token."""
    tp: int = Field(1, ge=1, le=64)
    """GPUs that the target is spread over, by SGLang and for evaluation."""
    concurrency: int = Field(64, ge=1, le=4096)
    """Rows that are answered at once."""
    temperature: float = Field(0.0, ge=0, le=5)
    """Of the regenerated answers; 0 is greedy."""
    max_new_tokens: int = Field(96, ge=2, le=2**20)
    """The longest regenerated answer."""
    retries: int = Field(5, ge=0, le=100)
    """Further tries of a request that failed, with growing waits."""
    max_failed: float = Field(0.02, ge=0, lt=1)
    """Stop when more than this share of the rows has failed."""

    method: Annotated[Literal["dflash", "dflash2"], AnyCase] = "dflash"
    """dflash2 adds convolutions along the block, and a selector that ties each token to the one before."""
    init_drafter: str | None = Field(None, min_length=1)
    """A drafter to go on from, such as that of --model's base: a folder, a hub name, or a config.json for its shape."""
    draft_layers: int = Field(2, ge=1, le=64)
    """The drafter's depth."""
    draft_mlp: int | None = Field(None, ge=8)
    """The width of its MLPs. Default: the target's, up to four times its hidden size."""
    draft_kv_heads: int | None = Field(None, ge=1)
    """Its key-value heads. Default: 8 where the target's are a multiple of that, else one for each query head."""
    taps: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=256), *AS_SORTED_LIST] | None = (
        None
    )
    """The target's layers that it reads, such as 1,14,28. Default: one for each of its own layers, evenly spread."""
    block_size: int = Field(8, ge=2, le=64)
    """Tokens of one round: the target's last one, and those drafted."""
    mask_token_id: int | None = Field(None, ge=0)
    """The token that fills a block. Default: the tokenizer's mask token, else a special one that it never needs."""
    anchors: int = Field(64, ge=1, le=2**16)
    """Blocks that are drawn from a row each time it is trained."""
    weights: Annotated[Literal["gamma", "dpace"], AnyCase] = "gamma"
    """How a block's positions count: by a fixed decay, or by D-PACE, which follows the drafter's confidence."""
    gamma: float = Field(2.5, gt=0)
    """Each position counts exp(-1 / gamma) times as much as the one before."""
    distil: float = Field(0.0, ge=0, le=1)
    """The share of the loss that is on the target's whole distribution, and not on its chosen token."""
    distil_temperature: float = Field(0.5, gt=0, le=5)
    """Of that distribution."""
    half_blocks: float = Field(0.0, ge=0, lt=1)
    """This share of the steps trains blocks of half the size, at half the cost. For short trainings."""
    softmax_tokens: int | None = Field(None, ge=0)
    """Train against this many common tokens, the row's own and some random ones; 0 is all. Default: 1024 on a CPU."""
    states_from: Annotated[Literal["transformers", "sglang"], AnyCase] = "transformers"
    """What computes the target's hidden states for training."""
    cache_states: bool | None = None
    """Keep them on disk. Default: for several epochs, if they take under half of the free space."""
    epochs: float = Field(3, gt=0, le=1e6)
    """Passes over the training rows."""
    batch_size: int = Field(2, ge=1)
    """Rows in one step, over all GPUs."""
    lr: float = Field(1.5e-3, gt=0, le=10)
    """Peak learning rate of AdamW. It warms up, then falls along a cosine."""
    warmup: float = Field(0.04, ge=0, lt=1)
    """The share of the steps that warm up."""

    drafter: str | None = Field(None, min_length=1)
    """With --stages evaluate: the folder or hub name of any DFlash drafter."""
    eval_tokens: int = Field(64, ge=2, le=2**20)
    """The longest answer in evaluation."""
    eval_temperature: float = Field(0.8, gt=0, le=5)
    """Of the sampled evaluation."""
    timed_prompts: int = Field(2, ge=1)
    """Prompts for sampling, for the timing in transformers, for the fp32 check, and for choosing the draft tokens."""
    min_acceptance: float = Field(1.1, ge=1)
    """Fail below this many tokens a round. A drafter that is never right has 1."""
    load_target: bool | None = None
    """Evaluate in transformers too, and not in the engine alone. Default: if the target fits."""

    serve_with: Annotated[Literal["auto", "sglang", "vllm", "llama.cpp", "none"], AnyCase] = "auto"
    """The engine that checks and times the drafter; auto is an installed SGLang or vLLM on a GPU, else llama.cpp."""
    serve_on: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """The kind of device that will serve, and so the only one on which speed is judged; auto is the job's."""
    serve_args: str = ""
    """More arguments for the SGLang or vLLM of --serve-with, as in a shell."""
    target_gguf: str | None = Field(None, min_length=1)
    """Your own GGUF file of --model, to check the drafter with in llama.cpp. Default: one that the job writes."""
    served_prompts: int = Field(6, ge=1)
    """Held-out prompts that the engine decodes."""
    min_speedup: float | None = Field(None, gt=0)
    """Fail below this speed in the engine, as a multiple of plain decoding's."""
    beat_lookup: bool = False
    """Fail if the engine's prompt lookup is faster than the drafter."""

    @property
    def needs_engine(self) -> bool:
        """Whether a run without an engine's check would not be the one that was asked for."""
        asked = self.target_gguf or self.min_speedup or self.beat_lookup or self.load_target is False
        return bool(asked or self.serve_with not in ("auto", "none"))

    @property
    def loads_target(self) -> bool:
        """Whether training or evaluation runs the target in this process."""
        evaluates = "evaluate" in self.stages and self.load_target is not False
        return evaluates or ("train" in self.stages and self.states_from == "transformers")

    @property
    def regenerates_here(self) -> bool:
        """Whether the target writes the answers in this process."""
        return "regenerate" in self.stages and self.engine == "transformers" and not self.server

    @property
    def needs_cached_states(self) -> bool:
        """Whether some ranks cannot reach the SGLang that computes the states."""
        return self.nodes > 1 and "train" in self.stages and self.states_from == "sglang" and not self.server

    def softmax_size(self, device: str) -> int:
        """--softmax-tokens. On a CPU, the whole head would cost more than the drafter."""
        return (1024 if device == "cpu" else 0) if self.softmax_tokens is None else self.softmax_tokens

    def free_to_change(self, folder: Path) -> tuple[str, ...]:
        """Until training has begun, only what the answers depend on is fixed."""
        if _has_trained(folder):
            return self.FREE_TO_CHANGE
        return tuple(name for name in type(self).model_fields if name not in _FIXED_BY_ANSWERS)

    def has_work_left(self, folder: Path, report: dict[str, Any]) -> bool:
        """Rows that failed get another try, until training has counted on the others."""
        has_failed_rows = bool(report.get("metrics", {}).get("rows_failed"))
        return has_failed_rows and "regenerate" in self.stages and not _has_trained(folder)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.drafter and {"regenerate", "train"} & set(self.stages):
            raise ValueError("--drafter names a finished drafter. Add --stages evaluate.")
        if self.server and self.engine == "sglang":
            raise ValueError("--server names a running engine, and --engine sglang starts one. Leave out one of them.")
        if self.needs_cached_states and self.cache_states is False:
            raise ValueError(UNREACHABLE_STATES)
        if self.drafter and self.init_drafter:
            raise ValueError("--drafter is only evaluated, and --init-drafter is trained on. Give one of them.")
        if self.distil and self.states_from == "sglang":
            raise ValueError("--distil needs the target's last states, which SGLang does not send. Add --distil 0.")
        if self.serve_with == "none" and self.needs_engine:
            raise ValueError("--serve-with none leaves no engine for what else is asked of one. Leave it out.")
        if self.target_gguf and self.serve_with not in ("auto", "llama.cpp"):
            raise ValueError(f"--target-gguf is for llama.cpp, and --serve-with is {self.serve_with}. Leave one out.")
        if self.load_target is False and self.loads_target:
            raise ValueError("--no-load-target needs another source of hidden states. Add --states-from sglang.")
        if "--port" in "".join(check_arguments(self.serve_args, "--serve-args")):
            raise ValueError("--serve-args goes to several servers at once. Leave out its --port.")
        return self

    def engines_to_start(self) -> list[str]:
        answers = self.engine == "sglang" and "regenerate" in self.stages
        states = self.states_from == "sglang" and "train" in self.stages
        states |= self.load_target is False and "evaluate" in self.stages
        engines = {"sglang"} if (answers or states) and not self.server else set()
        engines |= {self.serve_with} & {"sglang", "vllm"} if "evaluate" in self.stages else set()
        return [] if self.dry_run else sorted(engines)
