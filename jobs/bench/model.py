"""The models that the split cache supports, their sizes, and loading them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shared.errors import InputError
from shared.model.devices import Compute, free_memory
from shared.model.families import FAMILIES, family_of
from shared.model.loading import ModelSource, empty_model, load_config, load_model
from shared.model.stock import upcast_on_use

_WRAPPERS = ("gemma3", "qwen3_5", "qwen3_5_moe")


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def compute_dtype(model: Any) -> torch.dtype:
    """That of a weight as it is used. `model.dtype` is that in which it is held."""
    return model.model.norm.weight.dtype


def max_context(config: Any) -> int:
    """The most tokens to cache. Beyond its original context LongRoPE changes frequencies, so cached keys go stale."""
    if config.rope_parameters.get("rope_type") == "longrope":
        return int(config.rope_parameters["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def native_windows(config: Any) -> dict[int, int]:
    """The layers without full attention, each with its own window. That of a recurrent layer is 0."""
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    sizes = {"linear_attention": 0} | ({"sliding_attention": window} if window < config.max_position_embeddings else {})
    return {layer: sizes[kind] for layer, kind in enumerate(kinds) if kind in sizes}


def check_supported(source: ModelSource, trust_remote_code: bool = False) -> None:
    """Refuse attention that the split cache does not implement: it would silently compute another model."""
    config, kind = source.config, load_config(source.folder, trust_remote_code).model_type
    unsupported = {
        f"a {kind} wrapper around its language model": kind not in (config.model_type, *_WRAPPERS),
        "soft-capped attention": getattr(config, "attn_logit_softcapping", None),
        "soft-capped logits": getattr(config, "final_logit_softcapping", None),
        f"the architecture {config.model_type}": not family_of(config).split_cache,
    }
    found = [feature for feature, used in unsupported.items() if used]
    if found:
        supported = ", ".join(name for name, family in FAMILIES.items() if family.split_cache)
        raise InputError(
            f"--model has {' and '.join(found)}, which the split cache does not implement. Choose one of {supported}."
        )


def load_text_model(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    """Load a model, without its vision tower."""
    whole = load_model(folder, trust_remote_code, **options)
    if whole.config.get_text_config() is whole.config:
        return whole
    model = empty_model(whole.config.get_text_config(), trust_remote_code).eval()
    model.model, model.lm_head, model.generation_config = whole.get_decoder(), whole.lm_head, whole.generation_config
    return model


@dataclass
class ModelLoader:
    """Keeps the last model that it loaded and no other, so that a peak of memory counts one model."""

    folder: Path
    trust_remote_code: bool
    compute: Compute
    _loaded: dict[tuple[Path, torch.dtype], Any] = field(default_factory=dict)

    def load(self, folder: Path | None = None, dtype: torch.dtype | None = None) -> Any:
        """By default --model, at the run's precision. A GPU holds it so even for fp32, and upcasts on use."""
        folder = folder or self.folder
        dtype = dtype or self.compute.dtype
        if (folder, dtype) not in self._loaded:
            self.unload()
            device = self.compute.device
            held_in = self.compute.dtype if device.type == "cuda" else dtype
            model = load_text_model(folder, self.trust_remote_code, dtype=held_in, device_map=device)
            self._loaded[folder, dtype] = model if held_in == dtype else upcast_on_use(model, device)
        return self._loaded[folder, dtype]

    def unload(self) -> None:
        self._loaded.clear()
        free_memory()
