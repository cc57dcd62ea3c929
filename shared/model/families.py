"""What each job can do with each family of models. `python -m shared.model.families` prints the table of the docs."""

from dataclasses import dataclass
from typing import Any

from shared.errors import InputError

DRAFTER_ENGINES = ("SGLang", "vLLM", "llama.cpp")


@dataclass(frozen=True)
class Family:
    plain_head: bool = False  # the logits are the head's output, neither scaled, capped nor biased
    divides_logits: bool = False  # they are that output divided by the config's logits_scaling
    packs: bool = False  # its attention layers take the bounds of rows, so that these can share one flat batch
    gguf: bool = False  # qat's file of it is tested in llama.cpp
    live: bool = False  # live knows how the engines lay out its weights
    split_cache: bool = False  # bench's cache implements its attention
    # Engines that serve a drafter for it, and those that refuse to, as read in SGLang 0.5.23, vLLM 0.33.0 and
    # the llama.cpp of llama-cpp-python 0.3.38.
    drafter_in: tuple[str, ...] = ()
    no_drafter_in: tuple[str, ...] = ()


_ATTENTION_ONLY: dict[str, Any] = {"plain_head": True, "packs": True}
_DRAFTS: dict[str, Any] = {"drafter_in": DRAFTER_ENGINES}
_NOT_IN_LLAMA_CPP: dict[str, Any] = {"drafter_in": ("SGLang", "vLLM"), "no_drafter_in": ("llama.cpp",)}
FAMILIES = {  # by model_type
    "llama": Family(**_ATTENTION_ONLY, gguf=True, live=True, split_cache=True, **_DRAFTS),
    "mistral": Family(**_ATTENTION_ONLY, gguf=True, split_cache=True, **_DRAFTS),
    "ministral": Family(split_cache=True),  # a mistral with layer_types
    "phi3": Family(**_ATTENTION_ONLY, gguf=True, split_cache=True, **_NOT_IN_LLAMA_CPP),
    "qwen2": Family(
        **_ATTENTION_ONLY,
        gguf=True,
        live=True,
        split_cache=True,
        drafter_in=("vLLM",),
        no_drafter_in=("SGLang", "llama.cpp"),
    ),
    "qwen3": Family(**_ATTENTION_ONLY, gguf=True, live=True, split_cache=True, **_DRAFTS),
    "qwen3_5_text": Family(plain_head=True, gguf=True, live=True, split_cache=True, **_DRAFTS),
    "smollm3": Family(**_ATTENTION_ONLY),
    "gemma4_text": Family(**_DRAFTS),
    "gemma3_text": Family(**_ATTENTION_ONLY, gguf=True, split_cache=True, no_drafter_in=DRAFTER_ENGINES),
    "gpt_neox": Family(**_ATTENTION_ONLY, gguf=True),
    "mixtral": Family(**_ATTENTION_ONLY, gguf=True, split_cache=True),
    "granite": Family(divides_logits=True, packs=True, gguf=True, drafter_in=("vLLM", "llama.cpp")),
    "granitemoehybrid": Family(divides_logits=True, packs=True, gguf=True, drafter_in=("llama.cpp",)),
    "granitemoe": Family(divides_logits=True, packs=True, drafter_in=("vLLM", "llama.cpp")),
    "phi": Family(gguf=True),
    "qwen3_moe": Family(**_ATTENTION_ONLY, gguf=True, split_cache=True, **_DRAFTS),
    **dict.fromkeys(("olmoe", "qwen2_moe"), Family(**_ATTENTION_ONLY, split_cache=True)),
    "qwen3_5_moe_text": Family(plain_head=True, split_cache=True, **_DRAFTS),
    **dict.fromkeys(("gpt_oss", "qwen3_next"), Family(**_DRAFTS)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), Family(**_NOT_IN_LLAMA_CPP)),  # and Kimi K2
    "lfm2": Family(drafter_in=("SGLang", "llama.cpp"), no_drafter_in=("vLLM",)),
}


def family_of(config: Any) -> Family:
    """A model that is not listed has none of the features."""
    return FAMILIES.get(config.model_type, Family())


def logit_scale(config: Any) -> float | None:
    """The factor from the head's output to the logits. None where they are capped or biased, or that is not known."""
    family = family_of(config)
    if getattr(config, "final_logit_softcapping", None):
        return None
    return 1 / config.logits_scaling if family.divides_logits else 1.0 if family.plain_head else None


def has_experts(config: Any) -> bool:
    return bool(getattr(config, "num_experts_per_tok", 0)) and any(
        getattr(config, name, 0) for name in ("num_experts", "num_local_experts", "n_routed_experts")
    )


def has_steady_rope(config: Any) -> bool:
    """False for the kinds of RoPE that change with the longest position of a batch."""
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") not in ("dynamic", "longrope")


def require_feature(config: Any, feature: str, job: str) -> None:
    """Refuse a model whose family lacks this field of `Family`."""
    if not getattr(family_of(config), feature):
        known = ", ".join(name for name, family in FAMILIES.items() if getattr(family, feature))
        raise InputError(f"--model has the architecture {config.model_type}, and {job} handles {known}. Choose one.")


def markdown_table() -> str:
    rows = [["`model_type`", "`sft`", "`qat`", "`eval`", "`live`", "`bench`", "a drafter is served by"], ["---"] * 7]
    for name, family in [*FAMILIES.items(), ("any other", Family())]:
        sft = "flat batches" if family.packs else "padded batches" if family.plain_head else "one row a pass"
        live, bench = ("yes" if feature else "no" for feature in (family.live, family.split_cache))
        rows.append(
            [
                name,
                sft,
                "yes" if family.gguf else "untested",
                "yes",
                live,
                bench,
                ", ".join(family.drafter_in) or ("none" if family.no_drafter_in == DRAFTER_ENGINES else "not known"),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(markdown_table())
