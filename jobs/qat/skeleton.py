"""The transformers model without its weights, and its parts, which are found without knowing the architecture."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM

from shared.errors import InputError


def build_skeleton(config: Any, device: torch.device) -> Any:
    """Its buffers, such as RoPE's frequencies, are real. Its head is never tied, and each expert is a linear call."""
    config = copy.deepcopy(config)
    config.tie_word_embeddings = False
    try:
        with init_empty_weights(include_buffers=False):
            skeleton = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    except (ValueError, ImportError) as error:
        raise InputError(f"transformers cannot build --model as a causal language model: {error!s:.300}") from error
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    skeleton.get_input_embeddings().padding_idx = None  # it will only be given the rows in use
    return skeleton.eval().requires_grad_(False)


def layers_name(skeleton: Any) -> str:
    for name, module in skeleton.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == skeleton.config.num_hidden_layers:
            return str(name)
    raise InputError(f"qat finds no list of layers in --model, a {skeleton.config.model_type}. Choose another model.")


def module_name(skeleton: Any, module: nn.Module) -> str:
    return next(name for name, each in skeleton.named_modules() if each is module)


def head_name(skeleton: Any) -> str:
    return f"{module_name(skeleton, skeleton.get_output_embeddings())}.weight"
