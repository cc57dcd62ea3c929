"""Checking that the saved model's weights are the original's plus the saved adapter, to within their rounding."""

from pathlib import Path
from typing import Any

import torch

from shared.model.adapters import with_adapter
from shared.model.loading import load_model

_LEAST_ERROR = 1e-5  # as a share of a tensor's norm; in fp32 the order of the sums counts too
_LOST_SHARE, _DEVIATIONS = 0.02, 5


@torch.no_grad()
def merge_fault(original: Path, adapter: Path, saved: Path, trust_remote_code: bool) -> str | None:
    """Say how the saved weights differ from peft's own merge of the adapter, if rounding does not explain it."""
    merged = load_model(saved, trust_remote_code, whole=True)
    adapted = with_adapter(load_model(original, trust_remote_code, whole=True), adapter)
    kept, noise = _kept_share(adapted.get_base_model(), merged)
    if not abs(kept - 1) <= _LOST_SHARE + _DEVIATIONS * noise:
        return f"the saved weights hold {kept:.0%} of the adapter's update"
    for name, expected in adapted.merge_and_unload().named_parameters():
        found = merged.get_parameter(name)
        step = max(torch.finfo(expected.dtype).eps, torch.finfo(found.dtype).eps, _LEAST_ERROR)
        if not (found.float() - expected.float()).norm() <= step * expected.float().norm():
            return f"the saved {name} is not the original's with the adapter"
    return None


def _kept_share(adapted: Any, merged: Any) -> tuple[float, float]:
    """The least-squares factor from the adapter's update to the saved one, and its standard error.

    An update is often smaller than a step of bf16, so that no single weight shows whether it is there.
    """
    import peft

    error = size = variance = 0.0
    for name, layer in adapted.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            update = layer.get_delta_weight("default").float()
            saved_update = merged.get_submodule(name).weight.float() - layer.get_base_layer().weight.float()
            products = (saved_update - update) * update
            error += products.sum().item()
            size += update.square().sum().item()
            variance += products.double().square().sum().item()
    return (1 + error / size, variance**0.5 / size) if size else (1, 0)
