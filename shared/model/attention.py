"""The GPU attention kernels that torch and other packages keep, in the forms that the jobs call."""

import importlib
import importlib.util
import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from shared.model.tuning import Tuned, compiled, is_tuned

_GROUPED_HEADS: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
_compiled_flex = compiled(flex_attention)
# Functions of a hybrid model's module, and the package that transformers puts in their place if it is installed.
_LINEAR_ATTENTION = {
    "torch_chunk_gated_delta_rule": "fla",
    "torch_recurrent_gated_delta_rule": "fla",
    "causal_conv1d_fn": "causal_conv1d",
    "causal_conv1d_update": "causal_conv1d",
}


def flash_takes(tensor: Tensor) -> bool:
    """Whether tuning is on, and flash attention has a kernel for this query or value."""
    return (
        is_tuned(tensor.device) and tensor.element_size() == 2 and tensor.shape[-1] <= 256 and tensor.shape[-1] % 8 == 0
    )


def causal_varlen(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, scale: float, window: int | None
) -> Tensor:
    """Attention within rows that lie end to end in [tokens, heads, width], from `starts` [rows + 1] in int32.

    A token sees the last `window` tokens, itself among them, or else all before it.
    """
    rows, seen = (starts, starts, longest, longest), (window - 1 if window else -1, 0)
    output: Any = varlen.varlen_attn(query, key, value, *rows, scale=scale, window_size=seen, **_GROUPED_HEADS)
    return output


def decode_varlen(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, used: Tensor, scale: float) -> Tensor:
    """One token of each row: `query` [rows, group, width] reads the first `used` [rows] of [rows, slots, width].

    `starts` [2, rows + 1] counts the queries and the slots before each row. Before torch 2.12, `varlen_attn` has no
    argument for `used`, so this calls its kernel.
    """
    keys, values = (each.flatten(0, 1)[:, None] for each in (key, value))
    rows = starts[0], starts[1], 1, key.shape[1]
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query.contiguous(), keys, values, *rows, 0.0, False, False, scale=scale, seqused_k=used)[0]


def flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None = None) -> Tensor:
    """Block-sparse attention on [batch, heads, tokens, width]. It has a backward pass on GPUs alone."""
    kernel: Any = _compiled_flex if query.is_cuda else flex_attention
    # Below 128 queries torch would pick its decoding kernel, which has no tile for some numbers of grouped heads.
    options = {"FORCE_USE_FLEX_ATTENTION": True}
    return kernel(query, key, value, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options)


def check_linear_attention(config: Any) -> None:
    """Make flash-linear-attention and causal-conv1d tuned paths, for 16 bits on a GPU.

    Left alone, transformers calls them unchecked wherever they are installed: in fp32, and on a CPU, where they fail.
    """
    is_hybrid = "linear_attention" in (getattr(config, "layer_types", None) or ())
    if not is_hybrid or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    module = importlib.import_module(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__module__)
    for name, package in _LINEAR_ATTENTION.items():
        function = getattr(module, name, None)
        if hasattr(function, "__wrapped__") and importlib.util.find_spec(package):
            setattr(module, name, _in_16_bits(Tuned(package, inspect.unwrap(function), function)))  # type: ignore[arg-type]


def _in_16_bits(tuned: Tuned) -> Any:
    return lambda first, *args, **kwargs: (tuned if first.itemsize == 2 else tuned.plain)(first, *args, **kwargs)
