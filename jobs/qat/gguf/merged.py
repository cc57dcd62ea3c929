"""Mainline's converter stacks two pairs of Qwen3.5 tensors. Training sees their parts."""

import torch

from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.layout import Slot

_PARTS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}


def parts_of(name: str) -> list[str]:
    """The names that a stored tensor holds: two for a merged one, otherwise its own."""
    for merged, parts in _PARTS.items():
        if name.endswith(f".{merged}"):
            return [name.removesuffix(merged) + part for part in parts]
    return [name]


def split(tensors: dict[str, Packed], slots: dict[str, Slot]) -> dict[str, Packed]:
    separate: dict[str, Packed] = {}
    for name, packed in tensors.items():
        first, *rest = parts_of(name)
        if rest and first in slots:
            rows = slots[first].shape[0]
            separate |= {first: packed.rows(slice(rows)), rest[0]: packed.rows(slice(rows, None))}
        else:
            separate[name] = packed
    return separate


def stored_parts(name: str, separate: dict[str, Packed]) -> list[torch.Tensor]:
    """The bytes of a stored tensor, from tensors that `split` gave."""
    return [separate[part].data for part in ([name] if name in separate else parts_of(name))]
