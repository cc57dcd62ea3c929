"""Refusing a model that llama.cpp would load as something other than what it is."""

from typing import Any

from jobs.qat.gguf.layout import Layout
from shared.engines.gguf.export import full_attention_interval
from shared.errors import InputError

_YARN_EXTRAS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
_IGNORE_THEIR_WINDOW = ("phi3",)


def _activation(name: str) -> str:
    return "gelu" if name.startswith("gelu") else name.replace("swish", "silu")


def check_supported(config: Any, layout: Layout) -> None:
    def stated(key: str) -> Any:
        found = layout.metadata.get(f"{layout.architecture}.{key}")
        return found and found.data

    def refuse(feature: str, mend: str = "Choose another model") -> None:
        raise InputError(f"--model uses {feature}, which a {layout.architecture} GGUF file cannot express. {mend}.")

    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    has_window = window and window < config.max_position_embeddings and (not kinds or "sliding_attention" in kinds)
    if has_window and (not stated("attention.sliding_window") or layout.architecture in _IGNORE_THEIR_WINDOW):
        mend = f"Set max_position_embeddings to {window} in config.json, for a file that is exact in that context"
        refuse(f"a sliding window of {window} tokens", mend)
    is_periodic = stated("full_attention_interval") or type(stated("attention.sliding_window_pattern")) is int
    if is_periodic and not full_attention_interval(config):
        refuse("unevenly spaced full-attention layers")
    for key in ("hidden_act", "hidden_activation"):
        own, usual = getattr(config, key, None), getattr(type(config), key, None)
        if isinstance(usual, str) and _activation(str(own)) != _activation(usual):
            refuse(f"the activation {own}")
    ropes = getattr(config, "rope_parameters", None) or {}
    for layers, rope in ropes.items() if "rope_type" not in ropes else [("full_attention", ropes)]:
        kind = (rope or {}).get("rope_type", "default")
        is_stated = bool(layout.constants) if kind in ("llama3", "longrope") else stated("rope.scaling.type") == kind
        if kind != "default" and not (is_stated and layers == "full_attention"):
            refuse(f"RoPE scaling of type {kind}")
        if kind == "yarn" and (any(map(rope.get, _YARN_EXTRAS)) or not rope.get("truncate", True)):
            refuse("YaRN with its own ramp or attention factor")
    if layout.architecture.startswith("qwen3") and getattr(config, "attention_bias", False):
        refuse("attention biases")
    if getattr(config, "linear_key_head_dim", None) != getattr(config, "linear_value_head_dim", None):
        refuse("linear-attention keys and values of different widths")
