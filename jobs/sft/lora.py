"""The adapter (Hu et al., 2021): which weights get one, and an earlier one to go on from."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from jobs.sft.settings import ADAPTER, MODEL, SftSettings
from shared.errors import InputError, did_you_mean
from shared.files import read_json_or_empty
from shared.model.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of, needs_whole_model, with_adapter
from shared.model.loading import SMALL_FILES, find_folder, model_digests

_ROUTER = re.compile(r"\.(gate|shared_expert_gate)$|\.router\b")
_ATTENTION = re.compile(r"attn|attention|mamba|mixer")
_LAYER = re.compile(r".*?\.\d+\.")
_MLP = re.compile("MLP|Mlp|Mo[eE]|FeedForward")
_WITH_FUSED_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # peft refuses their out_proj
_NOT_PLAIN = ("use_dora", "lora_bias", "modules_to_save", "layer_replication", "alora_invocation_tokens")
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # starts from which peft rewrites the base's weights
_OF_TABLES = re.compile(r"lora_embedding_|(embed|lm_head|wte|output)\w*\.(lora_[AB]\.|base_layer\.)?weight$")


def _group(decoder: Any, path: str) -> str:
    owner = type(decoder.get_submodule(path.rpartition(".")[0])).__name__
    return "attention" if _ATTENTION.search(path) and not _MLP.search(owner) else "mlp"


def _shapes(adapter: Path) -> dict[str, list[int]]:
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}


def find_targets(model: Any, wanted: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The linear layers, and the stacked weights of experts, that --lora-targets names, by their paths.

    They are the same in every family, whatever it calls them and however it stores them. Routers are never among them.
    """
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    kinds = torch.nn.Linear, Conv1D
    linears = {path: each for path, each in decoder.named_modules() if isinstance(each, kinds) and each is not head}
    linears = {path: each for path, each in linears.items() if not _ROUTER.search(path)}
    if decoder.config.model_type in _WITH_FUSED_MAMBA:
        linears = {path: each for path, each in linears.items() if not path.endswith(".out_proj")}
    experts = {path: each for path, each in decoder.named_parameters() if each.ndim == 3 and "experts." in path}
    names = {path: {"all", _group(decoder, path), path.rpartition(".")[2]} for path in linears}
    names |= {path: {"all", "experts"} for path in experts}
    known = sorted(set().union(*names.values()))
    for name in set(wanted) - set(known):
        raise InputError(
            f"--lora-targets: the model has no {name}, only {', '.join(known)}.{did_you_mean(name, known)}"
        )
    linears, experts = ({path: x for path, x in each.items() if names[path] & {*wanted}} for each in (linears, experts))
    return linears, experts


def trained_weights(model: Any, settings: SftSettings, earlier: Path | None) -> int:
    """How many weights the adapter has."""
    if earlier:
        return sum(map(math.prod, _shapes(earlier).values()))
    linears, experts = find_targets(model, settings.lora_targets)
    if experts and settings.lora_dropout:
        raise InputError("peft has no dropout for experts. Leave out --lora-dropout, or add --lora-targets attention.")
    edges = sum(sum(each.weight.shape) for each in linears.values())
    return settings.lora_rank * (edges + sum(len(each) * sum(each.shape[1:]) for each in experts.values()))


def add_lora(model: Any, settings: SftSettings, tokens: list[int], on_all_linear: bool) -> Any:
    """Wrap the model in a new adapter, which also trains the rows of `tokens` in the embedding and the head."""
    import peft

    paths = {module: path for path, module in model.named_modules()}
    tables = {module.weight: module for module in (model.get_output_embeddings(), model.get_input_embeddings())}
    table_names = [paths[module].rpartition(".")[2] for module in tables.values()]
    # An adapter on a vision tower would stay zero.
    is_wrapper = model.config.get_text_config() is not model.config
    towers = rf"(?!{re.escape(paths[model.get_decoder()])}\.).*" if is_wrapper else None
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        **{"target_modules": "all-linear"} if on_all_linear else _as_peft_names(model, settings.lora_targets),
        exclude_modules=towers,
        trainable_token_indices=dict.fromkeys(table_names, tokens) if tokens else None,
    )
    return peft.get_peft_model(model, config)


def _as_peft_names(model: Any, wanted: Collection[str]) -> dict[str, Any]:
    """The usual short names where they say the same. Beside experts, peft would read `down_proj` as theirs too."""
    linears, experts = find_targets(model, wanted)
    short = {path.rpartition(".")[2] for path in linears}
    others = [path for path, _ in model.get_decoder().named_modules() if path not in linears]
    is_clear = not any(path.rpartition(".")[2] in (*short, "experts") for path in others)
    modules, parameters = (sorted({_LAYER.sub("", path) for path in each}) for each in (linears, experts))
    return {"target_modules": sorted(short) if is_clear else modules, "target_parameters": parameters or None}


def _within_run(name: str) -> str:
    folder = Path(name).expanduser() / ADAPTER
    return str(folder) if (folder / ADAPTER_CONFIG).is_file() else name


def adapter_digests(name: str) -> dict[str, str]:
    return model_digests(_within_run(name))


def find_adapter(name: str) -> Path:
    """The folder of --adapter, which is a hub name, a peft folder or a run folder."""
    folder = find_folder(_within_run(name), "--adapter", [*SMALL_FILES, ADAPTER_WEIGHTS])
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"--adapter {name} has no {ADAPTER_CONFIG}. Name a peft folder, or a passed run with LoRA.")
    needs_whole_model(folder)  # refuses weights that are missing or damaged
    return folder


def with_base_of_adapter(given: SftSettings) -> SftSettings:
    """Without --model, an adapter goes on over the base that it names."""
    if not given.adapter or "model" in given.model_fields_set:
        return given
    return given.model_copy(update={"model": base_of(find_adapter(given.adapter))})


def check_adapter(folder: Path, settings: SftSettings, base: Path) -> None:
    """Refuse an adapter that cannot be merged as plain LoRA, or that the settings contradict."""
    config = read_json_or_empty(folder / ADAPTER_CONFIG)
    special = [name for name in _NOT_PLAIN if config.get(name)] + ["bias"] * (config.get("bias", "none") != "none")
    special += [f"a start by {name}" for name in _CHANGES_BASE if name in str(config.get("init_lora_weights")).lower()]
    special += ["weights of the embedding or the head"] * any(map(_OF_TABLES.search, _shapes(folder)))
    if config.get("peft_type") != "LORA" or special:
        raise InputError(
            f"--adapter is not plain LoRA: it has {', '.join(special) or config.get('peft_type')}. Merge it with "
            "peft's merge_and_unload(), and name the result as --model."
        )
    if base == folder.parent / MODEL:
        raise InputError("--model has --adapter merged into it already. Leave out one of them.")
    given = {"--lora-rank": (settings.lora_rank, "r"), "--lora-alpha": (settings.lora_alpha, "lora_alpha")}
    for flag, (value, key) in given.items():
        if value and value != config.get(key):
            raise InputError(f"{flag} is {value:g}, and --adapter keeps its own {config.get(key)}. Leave it out.")


def tokens_of_adapter(folder: Path) -> set[int]:
    """The tokens whose rows it trains."""
    indices = read_json_or_empty(folder / ADAPTER_CONFIG).get("trainable_token_indices") or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def continue_adapter(model: Any, folder: Path, dropout: float) -> Any:
    import peft

    config = peft.LoraConfig.from_pretrained(str(folder))
    config.lora_dropout = dropout
    return with_adapter(model, folder, config=config, is_trainable=True)
