"""The Hadamard rotation that `prism.hadamard.*` describes.

A folded weight is Z = (W * signs) H, with H applied to each run of `block` inputs. The runtime multiplies Z by
H (signs * x), which undoes the fold. Rotated weights look Gaussian, so they round with less error. This is the
randomised Hadamard transform of QuIP# (Tseng et al., 2024), on the input side alone.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from jobs.qat.gguf.container import Gguf, Value, value
from shared.errors import InputError

PREFIX = "prism.hadamard."
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
FIRST_BUILD = "b11556"
ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")  # those that it undoes a rotation in
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_FOLDABLE = re.compile(r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)|ssm_out))\.weight")
_LARGEST_BLOCK = 1024
_LARGEST_FACTOR = 64


@cache
def _sylvester(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / size**0.5).to(device)


def hadamard(x: Tensor, block: int) -> Tensor:
    """Apply H to each run of `block` values of the last axis. H is its own inverse."""
    inner = min(block, _LARGEST_FACTOR)
    y = x.reshape(-1, inner) @ _sylvester(inner, x.device)
    if block > inner:
        # H of a large block is a Kronecker product of two small ones, which is far cheaper to apply.
        y = _sylvester(block // inner, x.device) @ y.view(-1, block // inner, inner)
    return y.view(x.shape)


@dataclass(frozen=True)
class Rotation:
    block: int
    signs: dict[int, Tensor] | None = field(repr=False)  # by input width; None stands for all +1
    names: tuple[str, ...] = ()  # the folded tensors, the embedding among them
    gdn_v_grouped: bool = False

    def fold(self, weight: Tensor) -> Tensor:
        return hadamard(self._flip(weight), self.block)

    def unfold(self, stored: Tensor) -> Tensor:
        return self._flip(hadamard(stored, self.block))

    def _flip(self, x: Tensor) -> Tensor:
        return x if self.signs is None else x * self.signs[x.shape[-1]].to(x.device)

    def to(self, device: torch.device) -> "Rotation":
        return replace(self, signs=self.signs and {width: signs.to(device) for width, signs in self.signs.items()})

    def including(self, widths: dict[str, int], seed: int) -> "Rotation":
        """This rotation with more tensors folded, given their input widths."""
        signs = None if self.signs is None else dict(self.signs)
        generator = torch.Generator().manual_seed(seed)
        for width in sorted(set(widths.values())):
            if signs is not None and width not in signs:
                signs[width] = torch.randint(2, (width,), generator=generator) * 2.0 - 1
        return replace(self, signs=signs, names=tuple(dict.fromkeys([*self.names, *widths])))

    def metadata(self, has_head: bool) -> dict[str, Value]:
        tied = EMBEDDING in self.names and not has_head
        keys: dict[str, Any] = {"version": 2 if tied else 1, "block_size": self.block, **_FIXED}
        keys["sign_mode"] = "identity" if self.signs is None else "explicit"
        keys["weight_names"] = [name for name in self.names if name != EMBEDDING]
        if self.signs is not None:
            keys["sign_widths"] = list(self.signs)
            keys["sign_values"] = torch.cat(list(self.signs.values())).int().tolist()
        optional = {
            "inverse_weight_names": [EMBEDDING] * (EMBEDDING in self.names),
            "tied_output": tied,
            "gdn_v_grouped": self.gdn_v_grouped,
        }
        keys |= {key: item for key, item in optional.items() if item}
        return {PREFIX + key: value(item) for key, item in keys.items()}


def can_fold(name: str) -> bool:
    return name == EMBEDDING or bool(_FOLDABLE.fullmatch(name))


def largest_block(widths: Iterable[int]) -> int:
    return min(_LARGEST_BLOCK, *(width & -width for width in widths))


def read_rotation(file: Gguf) -> Rotation | None:
    """The file's rotation. What llama.cpp would refuse to load is refused here too."""

    def refuse(problem: str) -> NoReturn:
        raise InputError(f"{file.path}: its rotation is invalid: {problem}. Get an intact copy of the student.")

    def get(key: str, kind: type, default: Any = None, item: type | None = None) -> Any:
        found = file.get(PREFIX + key, default)
        entries = found if isinstance(found, list) else []
        if type(found) is not kind or any(type(entry) is not item for entry in entries):
            refuse(f"{PREFIX}{key} is missing or has the wrong type")
        return found

    if PREFIX + "version" not in file.metadata:
        return None
    version, block, tied = get("version", int), get("block_size", int), get("tied_output", bool, False)
    names, inverse = get("weight_names", list, item=str), get("inverse_weight_names", list, [], str)
    if file.get("general.architecture") not in ARCHITECTURES:
        refuse(f"llama.cpp does not rotate {file.get('general.architecture')} models")
    if version != (2 if tied else 1):
        refuse(f"version is {version}, but must be 2 with tied_output and 1 without")
    if tied != (bool(inverse) and HEAD not in file.tensors):
        refuse("tied_output must be set exactly when the embedding is rotated and serves as the head")
    if block < 1 or block & (block - 1):
        refuse(f"block_size {block} is not a power of two")
    for key, wanted in _FIXED.items():
        if get(key, str) != wanted:
            refuse(f"{key} is not {wanted}")
    if not names or len(set(names)) < len(names) or inverse not in ([], [EMBEDDING]):
        refuse(f"weight_names is empty or repeats a name, or inverse_weight_names lists more than {EMBEDDING}")

    signs = None
    if get("sign_mode", str) == "explicit":
        widths, values = get("sign_widths", list, item=int), get("sign_values", list, item=int)
        if len(set(widths)) < len(widths) or any(width < 1 or width % block for width in widths):
            refuse(f"sign_widths are not distinct multiples of {block}")
        if not values or sum(widths) != len(values) or set(values) - {1, -1}:
            refuse("sign_values is not one +1 or -1 for each column of sign_widths")
        signs = dict(zip(widths, torch.tensor(values).float().split(widths), strict=True))
    elif get("sign_mode", str) != "identity":
        refuse("sign_mode is neither identity nor explicit")
    for name in names + inverse:
        if name not in file.tensors or (name in names and not _FOLDABLE.fullmatch(name)):
            refuse(f"{name} is not a tensor that can be folded")
        width = file.tensors[name].shape[-1]
        if width % block or (signs is not None and width not in signs):
            refuse(f"block_size or sign_widths do not cover the width {width} of {name}")
    return Rotation(block, signs, tuple(names + inverse), get("gdn_v_grouped", bool, False))
