"""Checking that the saved model's weights are the original's plus the saved adapter, to within their rounding."""

from typing import Any

import torch

from jobs.sft.merge import merge_tokens
from jobs.sft.quantised import plain_weight

_LEAST_ERROR = 1e-5  # as a share of a tensor's norm; in fp32 the order of the sums counts too
_LOST_SHARE, _DEVIATIONS = 0.02, 5


@torch.no_grad()
def merge_fault(adapted: Any, merged: Any) -> str | None:
    """Say how the merged weights differ from those of the peft model, if rounding does not explain it.

    An update is often smaller than a step of bf16, so that no single weight shows whether it is there. Hence the
    least-squares factor from the adapter's update to the saved one, with its standard error.
    """
    import peft

    merge_tokens(adapted)
    layers = {
        f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for path, layer in adapted.get_base_model().named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }
    original, differing = adapted.unload(), None
    error = size = variance = 0.0
    for name, _ in original.named_parameters():
        expected, found = plain_weight(original, name), merged.get_parameter(name)
        step = max(torch.finfo(expected.dtype).eps, torch.finfo(found.dtype).eps, _LEAST_ERROR)
        update = layers[name].get_delta_weight("default").float() if name in layers else None
        difference = found.float() - expected
        if update is not None:
            difference -= update
            products = difference * update
            error += products.sum().item()
            size += update.square().sum().item()
            variance += products.double().square().sum().item()
        if not difference.norm() <= step * found.float().norm():
            differing = differing or name
    if size and not abs(error) <= _LOST_SHARE * size + _DEVIATIONS * variance**0.5:
        return f"the saved weights hold {1 + error / size:.0%} of the adapter's update"
    return differing and f"the saved {differing} is not the original's with the adapter"
