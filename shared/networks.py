"""Whole transformers models: loading them strictly, and saving them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from shared.errors import InputError
from shared.files import remove


def load_model(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            trust_remote_code=trust_remote_code,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except (ValueError, SafetensorError) as error:
        raise InputError(f"{folder} does not load as a causal language model: {error!s:.300}") from error
    # transformers fills such a tensor with random numbers, and only warns.
    if faulty := [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]:
        raise InputError(f"{folder} lacks {min(faulty)} in the shape that its config.json asks for. Copy it again.")
    return model


def empty_model(config: Any, trust_remote_code: bool) -> Any:
    """The modules and their shapes, without weights."""
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as error:
        raise InputError(f"transformers cannot build --model as a causal language model: {error!s:.300}") from error


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    remove(folder)
    # Saving refuses settings that loading accepts, such as a temperature without do_sample.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    model.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
