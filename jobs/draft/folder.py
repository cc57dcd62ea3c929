"""The standard DFlash folder: a new drafter's config, writing the folder, and loading any drafter strictly."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Qwen3Config
from transformers.activations import ACT2FN
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from jobs.draft import dflash2
from jobs.draft.dflash import ARCHITECTURES, EMBEDDING_SCALE, Drafter, method_of
from jobs.draft.settings import DRAFTER, DraftSettings
from shared.config.settings import flag
from shared.errors import InputError
from shared.files import read_text, remove, write_json
from shared.model.devices import Compute
from shared.model.loading import ModelSource, find_folder
from shared.run.run import Run

_KNOWN_KEYS = {"mask_token_id", "target_layer_ids", "block_size"}
_SCALES = (EMBEDDING_SCALE, "output_multiplier", "final_logit_softcapping")
_SMALLEST_SCALE = 1e-4
_USUAL_KV_HEADS = 8
# Far beyond any drafter. They keep a wrong figure from taking all memory.
_LARGEST = dict.fromkeys(("num_hidden_layers", "block_size", "head_dim", "num_attention_heads"), 4096)
_LARGEST |= {"intermediate_size": 2**24}


def find_drafter(name: str, flag: str = "--drafter") -> Path:
    """The folder of a drafter, or of the run that made one. One on the hub is downloaded with its weights."""
    folder = find_folder(name, flag, ["config.json", "*.safetensors"])
    return folder / DRAFTER if (folder / DRAFTER / "config.json").exists() else folder


def drafter_folder(run: Run) -> Path:
    """The run's own drafter, which lies among the checkpoints until it has passed evaluation."""
    published = run.folder / DRAFTER
    return published if published.exists() else run.checkpoint / DRAFTER


def default_taps(depth: int, layers: int) -> list[int]:
    """Spread one tap for each of the drafter's `layers` over a target of this `depth`, as dflash does."""
    if layers == 1 or depth < 5:
        return [min(depth // 2, depth - 2)]
    return sorted({round(1 + layer * (depth - 4) / (layers - 1)) for layer in range(layers)})


def _mask_token(source: ModelSource) -> int:
    """The tokenizer's mask token, else an id beyond its vocabulary, else an unused special token, else the last id."""
    tokenizer = source.tokenizer
    last_id: int = source.config.vocab_size - 1
    if tokenizer is None:
        return last_id
    if tokenizer.mask_token_id is not None and tokenizer.mask_token_id <= last_id:
        return int(tokenizer.mask_token_id)
    beyond = max(tokenizer.get_vocab().values()) + 1
    if beyond <= last_id:
        return int(beyond)
    added = [(id_, token) for id_, token in tokenizer.added_tokens_decoder.items() if id_ <= last_id]
    unused = [id_ for id_, token in added if token.special and token.content not in str(tokenizer.chat_template)]
    return int(max(set(unused) - set(source.stop_ids), default=last_id))


def first_layer_config(config: Any) -> Any:
    """A config that has one value for each size. Gemma 4's heads differ from layer to layer."""
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def new_config(settings: DraftSettings, source: ModelSource, embedding_scale: float = 1) -> Any:
    target = first_layer_config(source.config)
    hidden, heads = target.hidden_size, target.num_attention_heads
    kv_heads = getattr(target, "num_key_value_heads", None) or heads
    # All that the drafter learns of the context passes through its values, so a small target's few heads are too few.
    kv_heads = settings.draft_kv_heads or (_USUAL_KV_HEADS if kv_heads % _USUAL_KV_HEADS == 0 else heads)
    if heads % kv_heads:
        raise InputError(f"--draft-kv-heads is {kv_heads}. Choose a number that divides the target's {heads} heads.")
    head_dim = getattr(target, "head_dim", None) or hidden // heads
    if getattr(target, "kv_lora_rank", None):  # latent attention has no plain head width
        head_dim = 128
    target_mlp = getattr(target, "intermediate_size", None) or 4 * hidden
    theta = (getattr(target, "rope_parameters", None) or {}).get("rope_theta", 1e6)
    mask_id = _mask_token(source) if settings.mask_token_id is None else settings.mask_token_id
    taps = settings.taps or default_taps(target.num_hidden_layers, settings.draft_layers)
    config = Qwen3Config(
        architectures=[ARCHITECTURES["dflash"]],
        vocab_size=target.vocab_size,
        hidden_size=hidden,
        intermediate_size=settings.draft_mlp or min(target_mlp, 4 * hidden),
        num_hidden_layers=settings.draft_layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=getattr(target, "max_position_embeddings", settings.max_length),
        rope_parameters={"rope_type": "default", "rope_theta": theta},
        block_size=settings.block_size,
        num_target_layers=target.num_hidden_layers,
        dflash_config={"mask_token_id": mask_id, "target_layer_ids": taps},
    )
    if embedding_scale != 1:
        config.dflash_config[EMBEDDING_SCALE] = embedding_scale
    _check_fit(config, target, "--taps", "--mask-token-id")
    return with_method(config, settings.method)


def shape_of(config: Any) -> dict[str, Any]:
    """The settings that a drafter's config fixes."""
    shape = {"draft_layers": config.num_hidden_layers, "draft_mlp": config.intermediate_size}
    shape |= {"draft_kv_heads": config.num_key_value_heads, "taps": config.dflash_config["target_layer_ids"]}
    return shape | {"mask_token_id": config.dflash_config["mask_token_id"]}


def initial_config(path: Path, settings: DraftSettings, defaults: Collection[str], target: Any, scale: float) -> Any:
    """The config of a drafter that starts from --init-drafter. `defaults` are the settings that were left out."""
    config = read_config(path, target, scale)
    fixed = shape_of(config) | ({"method": "dflash2"} if method_of(config) == "dflash2" else {})
    for name, value in fixed.items():
        if name not in defaults and getattr(settings, name) not in (None, value):
            raise InputError(
                f"{flag(name)} is {getattr(settings, name)}, and --init-drafter has {value}. Leave it out."
            )
    if "block_size" not in defaults:
        config.block_size = settings.block_size
    for key in ("auto_map", *_KNOWN_KEYS - {"block_size"}):  # its own code, and stale copies
        vars(config).pop(key, None)
    config.num_target_layers = target.num_hidden_layers
    return with_method(config, settings.method)


def with_method(config: Any, method: str) -> Any:
    if method == "dflash2" and method_of(config) != method:
        config.architectures = [ARCHITECTURES[method]]
        config.dflash_config |= dflash2.usual_sizes(config.hidden_size)
    return config


def _check_fit(config: Any, target: Any, taps_name: str, mask_name: str) -> None:
    """Refuse taps or a mask token that the target lacks. The names say where the user gave them."""
    taps, mask_id = config.dflash_config["target_layer_ids"], config.dflash_config["mask_token_id"]
    depth = target.num_hidden_layers
    # The last layer's output is normed in transformers and not in the engines.
    valid = isinstance(taps, list) and taps and all(type(tap) is int and 0 <= tap <= depth - 2 for tap in taps)
    if not valid or taps != sorted(set(taps)):
        raise InputError(f"{taps_name} is {taps}. --model has {depth} layers: name rising ones from 0 to {depth - 2}.")
    if type(mask_id) is not int or not 0 <= mask_id < target.vocab_size:
        raise InputError(f"{mask_name} is {mask_id}. Name one of the {target.vocab_size} tokens of --model.")


def save_drafter(folder: Path, config: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
    partial = folder.with_name(f"{folder.name}.partial")
    remove(partial)
    partial.mkdir()
    stored = {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    save_file(stored, partial / "model.safetensors", {"format": "pt"})
    name = str(dtype).removeprefix("torch.")
    scaling = config.rope_parameters if config.rope_parameters["rope_type"] != "default" else None
    # Readers on transformers 4 look for these three, and would fall back to defaults without a word.
    older = {"rope_theta": config.rope_parameters["rope_theta"], "rope_scaling": scaling, "torch_dtype": name}
    write_json(partial / "config.json", config.to_diff_dict() | older | {"dtype": name})
    partial.replace(folder)


def _fault_of(config: Any) -> str | None:
    """Name a value that transformers accepts, but that would crash decoding or quietly wreck it."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if config.hidden_act not in ACT2FN:
        return f"hidden_act {config.hidden_act!r:.40} is unknown"
    sizes = heads, kv_heads, config.head_dim, config.intermediate_size, config.num_hidden_layers
    if min(sizes) < 1 or heads % kv_heads or config.head_dim % 2:
        return "its sizes are not positive, its KV heads do not divide its heads, or its head_dim is odd"
    theta = config.rope_parameters["rope_theta"]
    if not (type(theta) in (int, float) and 0 < theta < math.inf and 0 <= config.rms_norm_eps < math.inf):
        return "rope_theta or rms_norm_eps is not a positive number"
    if not Qwen3RotaryEmbedding(config).inv_freq.isfinite().all():
        return "its RoPE frequencies are not finite"
    if "sliding_attention" in config.layer_types and config.sliding_window is not None and config.sliding_window < 1:
        return "sliding_window is below 1"
    return None if getattr(config, "is_causal", None) in (None, True, False) else "is_causal is not true or false"


def _parse_config(path: Path, target_depth: int) -> Any:
    """Read a config.json of DFlash or DFlash 2, whose own keys may lie in `dflash_config` or at the top."""
    fields = dict(json.loads(read_text(path)))
    dflash = dict(fields.get("dflash_config") or {})
    architectures: Any = fields.get("architectures")
    if architectures not in [[each] for each in ARCHITECTURES.values()]:
        raise InputError(f"{path} is of {architectures}. Name a drafter of {' or '.join(ARCHITECTURES.values())}.")
    added = dflash2.KEYS if architectures == [ARCHITECTURES["dflash2"]] else ()
    extras = [key for key, value in dflash.items() if key not in (*_KNOWN_KEYS, *_SCALES, *added) and value is not None]
    if extras:
        raise InputError(f"{path} uses {', '.join(extras)}, which draft does not implement for {architectures[0]}.")
    for key, limit in (
        zip(added, (64, fields["hidden_size"], 4096, fields["vocab_size"]), strict=False) if added else ()
    ):
        size = dflash.get(key, fields.get(key))
        if type(size) is not int or not 1 <= size <= limit or (key == "conv_group_size" and limit % size):
            raise InputError(f"{path} has {key} {size!r:.40}. Give a whole number that fits its other sizes.")
    scales = {key: value for key, value in (fields | dflash).items() if key in _SCALES and value is not None}
    for key, value in scales.items():
        if type(value) not in (int, float) or not _SMALLEST_SCALE <= value <= 1 / _SMALLEST_SCALE:
            raise InputError(f"{path} has {key} {value!r:.40}. Give a positive number of a usual size, or null.")
    dflash = {key: dflash.get(key, fields.get(key)) for key in (*sorted(_KNOWN_KEYS), *added)} | scales
    for key, limit in _LARGEST.items():
        size = (fields | dflash).get(key)
        if size and isinstance(size, int | float) and not (1 <= size <= limit and size == int(size)):
            raise InputError(f"{path} has {key} {size}. Give a whole number from 1 to {limit}.")
    if dflash["target_layer_ids"] is None:
        dflash["target_layer_ids"] = default_taps(target_depth, fields["num_hidden_layers"])
    block_size = int(dflash.pop("block_size") or 16)
    return Qwen3Config.from_dict(fields | {"dflash_config": dflash, "block_size": block_size})


def read_config(folder: Path, target: Any, embedding_scale: float = 1) -> Any:
    """Read a drafter's config, and refuse one that cannot run or does not fit the `target` config and its scale."""
    path = folder if folder.is_file() else folder / "config.json"
    try:
        config = _parse_config(path, target.num_hidden_layers)
        fault = _fault_of(config)
    except InputError:
        raise
    except Exception as error:  # the config's validators raise types of their own
        raise InputError(f"{path} is not a drafter's config: {error!r:.200}. Copy it again.") from error
    if config.block_size < 2:
        raise InputError(f"{path} has a block_size of {config.block_size}. A block has at least 2 tokens.")
    if fault:
        raise InputError(f"{path} describes no drafter that can run: {fault}. Mend it, or copy it again.")
    wanted = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}
    for key, value in (wanted | {"num_target_layers": target.num_hidden_layers}).items():
        found = getattr(config, key, value)
        if found != value:
            raise InputError(f"{path} has {key} {found}, and --model {value}. Name the drafter's target.")
    if embedding_scale != 1:
        config.dflash_config.setdefault(EMBEDDING_SCALE, embedding_scale)
    scale = config.dflash_config.get(EMBEDDING_SCALE, 1)
    if not math.isclose(scale, embedding_scale, rel_tol=0.01):  # SGLang applies the target's, whatever this says
        raise InputError(
            f"{path} has {EMBEDDING_SCALE} {scale:.4g}, and --model {embedding_scale:.4g}. Name the drafter's target."
        )
    _check_fit(config, target, f"target_layer_ids in {path}", f"mask_token_id in {path}")
    return config


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return {name: x for path in sorted(folder.glob("*.safetensors")) for name, x in load_file(path).items()}
    except (SafetensorError, FileNotFoundError) as error:  # a copy of a hub folder may hold dead links
        raise InputError(f"The weights in {folder} are damaged: {error}. Copy them again.") from error


def load_drafter(folder: Path, target: Any, compute: Compute, embedding_scale: float = 1) -> Drafter:
    """Load a drafter. Every name and shape must match, because engines skip a misnamed tensor and accept little."""
    config, tensors = read_config(folder, target, embedding_scale), read_weights(folder)
    with torch.device("meta"):  # wrong sizes must not take memory
        shapes = {name: tensor.shape for name, tensor in Drafter(config).state_dict().items()}
    for name in sorted(shapes.keys() | tensors.keys()):
        if name not in shapes:
            raise InputError(f"{folder} has the tensor {name}, which {config.architectures[0]} lacks.")
        if name not in tensors or tensors[name].shape != shapes[name]:
            raise InputError(f"{folder} lacks {name} in the shape {list(shapes[name])}, as safetensors. Copy it again.")
    drafter = Drafter(config)
    drafter.load_state_dict({name: tensor.to(compute.dtype) for name, tensor in tensors.items()}, assign=True)
    return drafter.to(compute.device).eval().requires_grad_(False)
