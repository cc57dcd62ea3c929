"""The models that the split cache supports, their sizes, and loading them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shared.errors import InputError
from shared.model.devices import Compute, free_memory
from shared.model.families import FAMILIES, family_of
from shared.model.loading import ModelSource, load_config, load_model
from shared.model.stock import upcast_on_use


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def compute_dtype(model: Any) -> torch.dtype:
    """That of a weight as it is used. `model.dtype` is that in which it is held."""
    return model.model.norm.weight.dtype


def max_context(config: Any) -> int:
    """The most tokens to cache. Beyond its original context LongRoPE changes frequencies, so cached keys go stale."""
    if config.rope_parameters["rope_type"] == "longrope":
        return int(config.rope_parameters["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def check_supported(source: ModelSource, trust_remote_code: bool = False) -> None:
    """Refuse attention that the split cache does not implement: it would silently compute another model."""
    config, whole = source.config, load_config(source.folder, trust_remote_code)
    layer_types = set(getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None)
    slides = window and window < config.max_position_embeddings
    unsupported = {
        f"a {whole.model_type} wrapper around its language model": whole.model_type != config.model_type,
        "recurrent layers": layer_types - {"full_attention", "sliding_attention"},
        "soft-capped attention": getattr(config, "attn_logit_softcapping", None),
        "a native sliding window": slides and layer_types != {"full_attention"},
        f"the architecture {config.model_type}": not family_of(config).split_cache,
    }
    found = [feature for feature, used in unsupported.items() if used]
    if found:
        supported = ", ".join(name for name, family in FAMILIES.items() if family.split_cache)
        raise InputError(
            f"--model has {' and '.join(found)}, which the split cache does not implement. "
            f"Choose a model with full attention: {supported}."
        )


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
            model = load_model(folder, self.trust_remote_code, dtype=held_in, device_map=device)
            self._loaded[folder, dtype] = model if held_in == dtype else upcast_on_use(model, device)
        return self._loaded[folder, dtype]

    def unload(self) -> None:
        self._loaded.clear()
        free_memory()
