"""Saving a model so that transformers, the engines and the converters to GGUF all read it alike."""

import itertools
import re
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from shared.files import read_json_or_empty, remove, write_json

_PROCESSOR_FILES, _INDEX = "*processor_config.json", "model.safetensors.index.json"
SHARD_BYTES = 2e9
_IN_BLOCK = re.compile(r"(\.\d+)\..*")


def save_model(model: Any, tokenizer: Any, folder: Path, weights: Iterable[tuple[str, Tensor]] | None = None) -> None:
    """`weights` take the place of the model's own, and are written shard by shard as they come."""
    remove(folder)
    # Saving refuses settings that loading accepts, such as a temperature without do_sample.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    # Qwen3.5's text model would get back the names that it had inside its wrapper, which SGLang then skips.
    as_stored = model.config.model_type not in ("qwen3_5_text", "qwen3_5_moe_text")
    model.save_pretrained(folder, save_original_format=as_stored, state_dict=None if weights is None else {})
    if weights is not None:
        # Experts are split into their stored tensors a block at a time.
        blocks = (dict(block) for _, block in itertools.groupby(weights, lambda each: _IN_BLOCK.sub(r"\1", each[0])))
        _save_shards(map(partial(revert_weight_conversion, model), blocks) if as_stored else blocks, folder)
    generation.to_json_file(folder / "generation_config.json")
    config = read_json_or_empty(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        part |= _old_rope_keys(part)
    write_json(folder / "config.json", config)
    if model.config.get_text_config() is not model.config:
        _copy_processor(Path(model.name_or_path), folder)
    if tokenizer is not None:
        _save_tokenizer(tokenizer, folder)


def _save_shards(blocks: Iterable[dict[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0
    for block in itertools.chain(blocks, [{}]):
        pending |= {name: tensor.contiguous() for name, tensor in block.items()}
        size = sum(tensor.nbytes for tensor in pending.values())
        if pending and (size >= SHARD_BYTES or not block):
            save_file(pending, folder / f"{len(shards)}.partial", {"format": "pt"})
            shards, pending, total = [*shards, list(pending)], {}, total + size
    remove(folder / "model.safetensors")
    remove(folder / _INDEX)
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def _old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` as transformers 4 wrote them. Ollama reads only these, and would take the base 10,000."""
    rope, keys = config.get("rope_parameters") or {}, {}
    if config.get("model_type") == "gemma3_text":
        rope, keys = rope["full_attention"], {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
    if "rope_theta" not in rope:
        return {}
    keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    return keys


def _copy_processor(original: Path, folder: Path) -> None:
    """Engines need these files to load a vision or audio tower. A template among them would hide the trained one."""
    for file in original.glob(_PROCESSOR_FILES):
        fields = read_json_or_empty(file)
        if "chat_template" in fields:
            write_json(folder / file.name, {key: value for key, value in fields.items() if key != "chat_template"})
        else:
            shutil.copyfile(file, folder / file.name)


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    if isinstance(tokenizer.chat_template, str):  # Ollama reads no chat_template.jinja
        config = folder / "tokenizer_config.json"
        write_json(config, read_json_or_empty(config) | {"chat_template": tokenizer.chat_template})
    pieces = Path(tokenizer.name_or_path, "tokenizer.model")  # the converters to GGUF read SentencePiece from it
    if tokenizer.name_or_path and pieces.is_file():
        shutil.copyfile(pieces, folder / pieces.name)
