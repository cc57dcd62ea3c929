import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, ByteSize, Field, model_validator

from shared.config.settings import AnyCase, Sources, flag
from shared.errors import InputError
from shared.evaluation.settings import LIMITS, HeldOutAccuracySettings
from shared.training.settings import DistributedSettings

OUTPUT, CANDIDATE, MODELFILE = "model.gguf", "candidate.gguf", "Modelfile"
TernaryFormat = Literal["q2_0", "pq2_0", "tq2_0"]
StockFormat = Literal[
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k", "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m",
    "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q4_k_s", "q4_k_m", "q5_0", "q5_1", "q5_k_s",
    "q5_k_m", "q6_k", "q8_0", "f16", "bf16", "f32",
]  # fmt: skip
STOCK_FORMATS: tuple[str, ...] = get_args(StockFormat)
MAX_KL = 1.0
_VERIFY_SETTINGS = ("samples", "sample_tokens", "max_kl", "llama_cpp", "accuracy_rows", *LIMITS)
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


def _numbers(layers: str) -> list[int]:
    ranges = []
    for part in layers.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("expected layers counted from 0, such as 7,8 or 0-3,9, or all")
        ranges.append((int(match[1]), int(match[2] or match[1]) + 1))
    numbers: list[int] = []
    for start, end in sorted(ranges):  # ranges that overlap give each layer once
        numbers += range(max(start, numbers[-1] + 1) if numbers else start, end)
    return numbers


def _normalise_layers(value: Any) -> str:
    """Write `8, 7`, `7-8` and [7, 8] all as `7,8`, so that they are the same run."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    text = re.sub(r" ?([,-]) ?", r"\1", " ".join(text.split()).strip(" []").lower()).strip(",")
    return text if text == "all" else ",".join(map(str, _numbers(text)))


def _normalise_format(value: Any) -> Any:
    """llama-quantize takes Q4_K for Q4_K_M."""
    return re.sub(r"^(q[345]_k)$", r"\1_m", value.strip().lower()) if isinstance(value, str) else value


def _with_unit(value: Any) -> Any:
    """Read 5G as 5GB."""
    return re.sub(r"(?i)([kmgt]i?)$", r"\1B", value.strip()) if isinstance(value, str) else value


def spaced_layers(depth: int, count: int) -> list[int]:
    """Evenly spaced layers that end with the last: 7, 15, ... 63 for 8 of 64."""
    return sorted({math.ceil(depth * step / count) - 1 for step in range(1, count + 1)})


class QatSettings(DistributedSettings, HeldOutAccuracySettings):
    """Quantise a model into a GGUF file of a given size, down to ternary, or refine layers of a ternary one."""

    USUAL = ("model", "data", "size", "bits", "format", "layers", "student", "out", "dry_run")
    EXAMPLE = "--model Qwen/Qwen3-8B --size 5GB --data data/chats.jsonl"
    SUBJECT = "Quantising {model} on {data}"
    FREE_TO_CHANGE = (*DistributedSettings.FREE_TO_CHANGE, "recompute", *_VERIFY_SETTINGS)
    SMOKE = {
        "layers": "7,8",
        "max_new_tokens": 12,
        "batch_tokens": 256,
        "block_tokens": 2048,
        "sensitivity_tokens": 512,
        "steps": 4,
        "eval_rows": 8,
        "validation_rows": 4,
        "other_rows": 1,
        "sample_tokens": 8,
    }

    size: Annotated[ByteSize | None, BeforeValidator(_with_unit)] = None
    """The most that the file may take, such as 5GB, 4.5GiB or 90MB. qat chooses each tensor's type."""
    bits: float | None = Field(None, gt=0, le=32)
    """The same in bits a weight, over the whole file."""
    format: Annotated[Literal[TernaryFormat, StockFormat] | None, BeforeValidator(_normalise_format)] = None
    """One of llama-quantize's names, such as q4_k_m, for its types with better values. Or a ternary type: q2_0, pq2_0
    or tq2_0. Default: the student's, else q2_0."""
    layers: Annotated[str, BeforeValidator(_normalise_layers)] = "7,8"
    """The layers to train, counted from 0: 7,8 or 0-3,9 or all; all, where the file is not ternary."""
    student: str | None = Field(None, min_length=1)
    """A GGUF file of the same model to refine. Default: make a new file from --model."""
    convert: bool = False
    """Only rewrite --student in --format, value for value. Needs no teacher and no data."""
    rest: Annotated[Literal["q8_0", "q4_0", "f16", "bf16", "f32"], AnyCase] = "q8_0"
    """The type of the matrices that do not become ternary, in a new ternary file."""
    rotate: bool | None = None
    """Rotate what becomes ternary: a lower KL, but older llama.cpp emits garbage. Default: only a rotated student."""
    ternary_embeddings: bool = False
    """Make the embedding and the head ternary too."""

    built_in_share: float = Field(0.25, ge=0, lt=1)
    """The share of the training tokens that the teacher writes from built-in prompts of many domains, beside --data."""
    max_length: int = Field(1024, ge=2, le=2**20)
    """Rows are cut to this many tokens."""
    max_new_tokens: int = Field(96, ge=1, le=2**20)
    """The longest answer that the teacher writes to a bare prompt; 768 on a GPU unless the file is ternary."""
    temperature: float = Field(0.7, ge=0, le=10)
    """Of the teacher's answers; 0 is greedy."""
    answer_batch: int = Field(48, ge=1)
    """Prompts that the teacher answers at once."""

    alpha: float = Field(0.1, ge=0, le=1e6)
    """Weight of the relative hidden-state distance beside the KL; 0 unless the file is ternary."""
    distance_layers: int = Field(8, ge=1, le=1000)
    """At how many evenly spaced layers that distance is taken."""
    batch_tokens: int = Field(1024, ge=2)
    """Tokens in one training step, over all GPUs, which share its rows. A longer row is a step by itself."""
    sensitivity_tokens: int = Field(4096, ge=1)
    """Tokens that measure which errors matter to the output. Unless ternary: 12,288 on a CPU, 32,768 on a GPU."""
    block_tokens: int = Field(32768, ge=1)
    """Tokens that each layer is solved and trained on. Unless ternary: 12,288 on a CPU, 131,072 on a GPU."""
    block_epochs: int = Field(1, ge=0, le=10_000)
    """Training passes over those tokens for each layer; 0 unless the file is ternary."""
    code_lr: float = Field(1e-3, ge=0, le=1)
    """Learning rate of a layer's codes, in units of their scale."""
    block_lr: float = Field(3e-3, ge=0, le=1)
    """Learning rate of a layer's scales and norm gains, relative to their size."""
    steps: int = Field(6, ge=0, le=10**7)
    """End-to-end steps after the layers are done; 100 with --student, and 0 unless the file is ternary."""
    lr: float = Field(1e-3, ge=0, le=1)
    """End-to-end learning rate of scales and norm gains, relative to their size."""
    end_to_end_code_lr: float = Field(0.0, ge=0, le=1)
    """Lets codes move end to end too, at 16 bytes of memory for each trained weight."""
    validate_every: int = Field(25, ge=1)
    """End-to-end steps between validations and checkpoints."""
    recompute: bool = True
    """Recompute each block in the backward pass. --no-recompute is faster and holds all blocks in memory."""

    eval_rows: int = Field(32, ge=1)
    """Held-out rows that give the reported figures."""
    validation_rows: int = Field(8, ge=1)
    """Rows that decide which state is kept. They are neither trained on nor reported; 24 with --student."""
    other_data: Sources = None
    """Data from another domain, whose KL is reported too. Default: built-in prose."""
    other_rows: int = Field(4, ge=0)
    """Rows to use of it, and of each built-in domain; 0 leaves them out."""
    samples: int = Field(3, ge=0, le=64)
    """Held-out prompts whose answers the report shows beside the teacher's."""
    sample_tokens: int = Field(48, ge=1, le=4096)
    """The length of those answers."""
    max_kl: float = Field(MAX_KL, ge=0)
    """Fail, and publish no file, if the held-out KL ends above this. Above 1, the text is poor."""
    llama_cpp: bool = True
    """Run the file in llama.cpp, which is compiled on first use. --no-llama-cpp leaves the file unchecked there."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_mode(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A trained student has little left to gain, which takes more rows to find. Finer grids need no training."""
        if given.get("size") or given.get("bits") or _normalise_format(given.get("format")) in STOCK_FORMATS:
            return {"layers": "all", "block_epochs": 0, "steps": 0, "alpha": 0} | given
        return {"steps": 100, "validation_rows": 24} | given if given.get("student") else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        targets = [flag(name) for name in ("size", "bits", "format") if getattr(self, name) is not None]
        if len(targets) > 1:
            raise ValueError(f"{' and '.join(targets)} each decide the file's size. Give one of them.")
        if self.size == 0:
            raise ValueError("--size is 0. Give one such as 5GB.")
        for name in () if self.is_ternary else ("student", "convert", "rotate", "ternary_embeddings", "rest"):
            if getattr(self, name) not in (None, False, "q8_0"):
                raise ValueError(
                    f"{flag(name)} is for ternary files, and {targets[0]} asks for another. Leave one out."
                )
        if not self.is_ternary and not self.llama_cpp:
            raise ValueError(f"{targets[0]} needs llama.cpp, whose ggml fits the scales. Leave out --no-llama-cpp.")
        if self.convert and not self.student:
            raise ValueError("--convert needs the file to convert. Name it with --student.")
        if self.convert and self.ranks > 1:
            raise ValueError("--convert trains nothing, so it runs in one process. Leave out --gpus and --nodes.")
        if self.student and self.rest != "q8_0":
            raise ValueError("--rest is for new files, and a student's other tensors stay as they are. Leave it out.")
        return self

    @property
    def is_ternary(self) -> bool:
        return self.size is None and self.bits is None and self.format not in STOCK_FORMATS

    def sized_for(self, on_gpu: bool) -> dict[str, int]:
        """The defaults that depend on the device, for a file that is not ternary."""
        if on_gpu:
            return {"block_tokens": 131072, "sensitivity_tokens": 32768, "max_new_tokens": 768}
        return {"block_tokens": 12288, "sensitivity_tokens": 12288}

    def layer_numbers(self, depth: int) -> list[int]:
        numbers = list(range(depth)) if self.layers == "all" else _numbers(self.layers)
        if numbers[-1] >= depth:
            raise InputError(
                f"--layers has {numbers[-1]}, and the model's layers are 0-{depth - 1}. Choose from those."
            )
        return numbers

    def training_tokens(self) -> int:
        """The tokens to draw: enough for the end-to-end steps to see rows that the layers were not fitted to."""
        return self.block_tokens + self.steps * self.batch_tokens
