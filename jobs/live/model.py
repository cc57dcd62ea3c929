"""The trainer's transformers model, whose parameters are views of the engine's memory: building and saving it."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_relative_import_files

from shared.errors import InputError
from shared.files import read_json_or_empty, remove, write_json
from shared.model.families import require_feature
from shared.model.loading import ModelSource, empty_model, load_config
from shared.model.weights import open_weights

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_WRAPPERS = ("model", "language_model", "self_attn")
_UNTRAINED = ("visual", "mtp")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"  # the engines pad their rows
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt")


def plain_name(name: str) -> str:
    """A tensor's name without the parts on which checkpoints, transformers and the engines differ."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def check_architecture(source: ModelSource, trust_remote_code: bool) -> None:
    config, kind = source.config, load_config(source.folder, trust_remote_code).model_type
    if getattr(config, "quantization_config", None):
        raise InputError("--model is a quantised checkpoint, whose weights cannot be trained. Serve the bf16 one.")
    require_feature(config, "live", "live")
    if kind not in (config.model_type, "qwen3_5"):
        raise InputError(
            f"--model is a {kind} wrapper around a language model. Of such wrappers, live knows only how the engines "
            "lay out qwen3_5. Serve the language model alone."
        )


def _split(name: str, tensor: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Split one of the engine's tensors [rows, ...] into views, one for each parameter that it fuses."""
    fused = next((part for part in name.split(".") if part in _FUSED), None)
    parts = [name.replace(fused, part) for part in _FUSED[fused]] if fused else [name]
    if not all(part in shapes for part in parts):
        raise InputError(f"The engine has the tensor {name}, which --model lacks. Name the model that it serves.")
    rows = [shapes[part][0] for part in parts]
    tensor = tensor[: rows[0]] if name in (_EMBEDDING, _HEAD) else tensor
    wanted = (sum(rows), *shapes[parts[0]][1:])
    if tensor.shape != wanted:
        raise InputError(
            f"The engine's {name} is {list(tensor.shape)}, and --model makes it {list(wanted)}. "
            "Name the model that the engine serves, and serve it on one GPU without repacking."
        )
    return dict(zip(parts, tensor.split(rows), strict=True))


def model_on(tensors: Mapping[str, Tensor], config: Any, trust_remote_code: bool) -> Any:
    """Build the model on the engine's tensors, without a copy. Each side must have every tensor of the other."""
    model = empty_model(config, trust_remote_code)
    shapes = {plain_name(name): parameter.shape for name, parameter in model.named_parameters()}  # a tied head once
    views: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if not set(name.split(".")) & set(_UNTRAINED):
            views |= _split(plain_name(name), tensor, shapes)
    missing = shapes.keys() - views.keys()
    if missing == {_HEAD}:
        raise InputError(
            "--model has a head of its own, and the engine serves the embedding in its place. "
            "Set tie_word_embeddings to false in the model's config.json, and start the engine again."
        )
    if missing:
        raise InputError(f"The engine has no tensor for {min(missing)}. Name the model that it serves.")
    parameters = {name: nn.Parameter(view) for name, view in views.items()}
    parameters.setdefault(_HEAD, parameters[_EMBEDDING])
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameters[plain_name(name)])
    with parameters[_EMBEDDING].device:  # its buffers were made without memory too
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def _own_files(source: ModelSource) -> set[Path]:
    """The files that transformers and the engines load beside the weights. Other files there may be private."""
    names = [*_CONFIGS, *_VOCABULARIES, "chat_template.jinja"]
    names += getattr(source.tokenizer, "vocab_files_names", {}).values()
    files = {source.folder / name for name in names}
    for config in _CONFIGS:
        classes = json.dumps(read_json_or_empty(source.folder / config).get("auto_map"))
        for module in (source.folder / f"{name}.py" for name in re.findall(r'"(\w+)\.\w+"', classes)):
            if module.is_file():
                files |= {module, *map(Path, get_relative_import_files(module))}
    return {file for file in files if file.is_file()}


def save_served(
    parameters: Mapping[str, Tensor], source: ModelSource, folder: Path, trust_remote_code: bool = False
) -> Path:
    """Copy the original checkpoint shard by shard, with the trained values in it. A vision tower stays as it was."""
    trained = {plain_name(name): tensor.detach() for name, tensor in parameters.items()}
    trained.setdefault(_HEAD, trained[_EMBEDDING])
    original = open_weights(source, trust_remote_code)
    changes: dict[str, Any] = {"tie_word_embeddings": False} if original.wrongly_tied else {}
    remove(folder)
    folder.mkdir()
    for small in _own_files(source):
        shutil.copyfile(small, folder / small.name)
    for shard in source.weight_files():
        tensors = load_file(shard)
        for name, stored in tensors.items():
            served = trained.get(plain_name(original.names.get(name, name)))
            if served is not None:
                dtype = torch.promote_types(stored.dtype, served.dtype)
                tensors[name] = served.to("cpu", dtype, copy="lm_head" in name)  # safetensors refuses a tied head
                if served.ndim > 1 and dtype != stored.dtype:
                    changes |= {"dtype": "float32", "torch_dtype": "float32"}
        save_file(tensors, folder / shard.name, {"format": "pt"})
        (folder / shard.name).chmod((folder / "config.json").stat().st_mode)
    if changes:
        config = json.loads((folder / "config.json").read_bytes())
        for part in (config, config.get("text_config", {})):
            part.update(changes)
        write_json(folder / "config.json", config)
    return folder
