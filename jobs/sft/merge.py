"""Adding an adapter to the original weights one tensor at a time, so that the merged model is never in memory."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jobs.sft.quantised import plain_weight
from shared.training.rounding import to_bf16


def cast(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Cast a weight, to bf16 stochastically: a short training moves most by less than rounding to nearest keeps."""
    return to_bf16(weight, zlib.crc32(name.encode())) if dtype == torch.bfloat16 else weight.to(dtype)


def merge_tokens(adapter: Any) -> None:
    """Write the rows that the adapter trains into the embedding and the head."""
    import peft

    for layer in adapter.modules():
        if isinstance(layer, peft.tuners.trainable_tokens.TrainableTokensLayer):
            layer.merge()


def merged_weights(adapter: Any, dtype: torch.dtype) -> tuple[Any, Iterator[tuple[str, Tensor]]]:
    """Take the adapter off. Returns the model as it was, with its weights still mapped, and the merged ones."""
    import peft

    merge_tokens(adapter)
    layers = defaultdict[int, list[Any]](list)
    for layer in adapter.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layers[id(getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")))].append(layer)
    model = adapter.unload()
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())

    @torch.no_grad()
    def merge() -> Iterator[tuple[str, Tensor]]:
        for name in model.state_dict():
            if name in buffers:
                yield name, buffers[name]
            elif name in parameters:  # a tied head and the scales of quantised weights are not
                weight, updates = plain_weight(model, name), layers[id(parameters[name])]
                for layer in updates:
                    weight = weight.float() + layer.get_delta_weight("default")
                yield name, cast(weight, dtype, name) if updates else weight.to(dtype)

    return model, merge()
