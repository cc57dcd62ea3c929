from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from shared.config.settings import AS_LIST, AS_SORTED_LIST, AnyCase, flag
from shared.evaluation.settings import LIMITS, HeldOutAccuracySettings
from shared.training.settings import TrainingSettings

MODEL, ADAPTER = "model", "adapter"
# By the loss, and by whether an adapter is trained.
_DEFAULT_LR = {("sft", False): 5e-5, ("sft", True): 2e-4, ("dpo", False): 2e-6, ("dpo", True): 2e-5}
_OF_ADAPTERS = ("lora_targets", "load_in", "merge")


class SftSettings(TrainingSettings, HeldOutAccuracySettings):
    """Fine-tune a model on instructions, chats or preferences, with loss on the answers alone."""

    USUAL = ("model", "data", "epochs", "lr", "lora_rank", "load_in", "loss", "template", "out", "dry_run")
    EXAMPLE = "--model Qwen/Qwen3-8B --data data/chats.jsonl --lora-rank 16"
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

    lr: float = Field(5e-5, gt=0, le=10)
    """Peak learning rate of AdamW. It warms up, then falls along a cosine. With LoRA the default is 2e-4; with
    --loss dpo it is 2e-6, or with both 2e-5."""
    loss: Annotated[Literal["sft", "dpo"], AnyCase] = "sft"
    """sft is the cross-entropy of the answers; dpo teaches to prefer a row's chosen answer to its rejected one."""
    beta: float = Field(0.1, gt=0, le=100)
    """With --loss dpo: the higher, the nearer the model stays to the one that it starts from."""
    mix: Annotated[list[PositiveFloat] | None, AS_LIST] = None
    """The shares of the training rows that each --data gives, such as 3,1. Default: every row once."""
    patience: int | None = Field(None, ge=1)
    """End the run after this many evaluations in a row without a lower validation loss."""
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
    """Train a LoRA adapter of this rank; 0 trains the whole model."""
    lora_alpha: float | None = Field(None, gt=0)
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    lora_targets: Annotated[list[str], *AS_SORTED_LIST, Field(min_length=1)] = ["all"]
    """What gets the adapter: all, attention, mlp, experts, or names of linear layers, such as q_proj,v_proj."""
    adapter: str | None = Field(None, min_length=1)
    """Go on training this LoRA adapter: a hub name, a peft folder or a run folder. --model is then its base."""
    load_in: Annotated[Literal["4bit", "8bit"] | None, AnyCase] = None
    """Hold the frozen base in 4bit (QLoRA) or 8bit, through bitsandbytes."""
    merge: bool = True
    """Also write the model with the adapter merged in. --no-merge keeps the adapter alone."""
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

    @property
    def trains_adapter(self) -> bool:
        return bool(self.lora_rank or self.adapter)

    @property
    def reads_pairs(self) -> bool:
        return self.loss == "dpo"

    @property
    def outputs(self) -> list[str]:
        return [MODEL] * self.merge + [ADAPTER] * self.trains_adapter

    @model_validator(mode="wrap")
    @classmethod
    def _with_lr(cls, values: Any, validate: Any) -> Any:
        settings = validate(values)
        if "lr" not in settings.model_fields_set:
            vars(settings)["lr"] = _DEFAULT_LR[settings.loss, settings.trains_adapter]  # it is frozen
        return settings

    @model_validator(mode="after")
    def _each_applies(self) -> Self:
        changed = {name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default}
        for name in sorted(changed.intersection(_OF_ADAPTERS)) if not self.trains_adapter else ():
            raise ValueError(f"{flag('no_merge' if name == 'merge' else name)} is for an adapter. Add --lora-rank 16.")
        if self.adapter and "lora_targets" in changed:
            raise ValueError("--adapter keeps its own targets. Leave out --lora-targets.")
        if self.adapter and self.smoke:
            raise ValueError("--smoke makes a model that --adapter does not fit. Leave one out.")
        if self.load_in and self.sharded:
            raise ValueError("--sharding fsdp cannot split the weights of --load-in. Leave one out.")
        if "beta" in changed and not self.reads_pairs:
            raise ValueError("--beta is for preferences. Add --loss dpo, or leave it out.")
        if self.lora_dropout and self.reads_pairs:
            raise ValueError("--loss dpo compares log-probabilities, which dropout blurs. Leave out --lora-dropout.")
        sources = len(self.data) if isinstance(self.data, tuple) else 1
        if self.mix is not None and (len(self.mix) != sources or sources < 2):
            raise ValueError(
                f"--mix has {len(self.mix)} shares, and --data names {sources} different "
                f"source{'s' * (sources > 1)}. Repeat --data for each share."
            )
        return self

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
