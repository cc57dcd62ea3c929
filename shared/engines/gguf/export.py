"""Setting llama.cpp's converter up for a model, and converting a model or its drafter as it is."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from shared.engines.converter import importing_converter
from shared.engines.gguf.vocabulary import add_vocabulary, converter_folder, general_name
from shared.errors import InputError
from shared.files import atomic, read_json_or_empty, write_json
from shared.model.loading import ModelSource, empty_model

_FILE_TYPES = {torch.float32: "ALL_F32", torch.bfloat16: "MOSTLY_BF16", torch.float16: "MOSTLY_F16"}


def full_attention_interval(config: Any) -> int | None:
    """Every how many layers one has full attention. None where they are unevenly spaced."""
    kinds = getattr(config, "layer_types", None) or ()
    full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    interval = full[0] if full else len(kinds) + 1
    return interval if full == list(range(interval, len(kinds) + 1, interval)) else None


@contextmanager
def _opened(
    source: ModelSource, hparams: dict[str, Any], weights: list[Path], dtype: torch.dtype, **options: Any
) -> Iterator[Any]:
    """The converter's class for `hparams`, with these safetensors files and with the tokenizer of `source`."""
    with importing_converter() as conversion, converter_folder(source) as folder:
        for name in ("hf-to-gguf", "gguf", "metadata"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        stored = read_json_or_empty(folder / "config.json")
        if not stored.get("architectures"):  # a config that was saved without its model
            write_json(folder / "config.json", stored | {"architectures": hparams["architectures"]})
        for number, file in enumerate(weights):
            (folder / f"model-{number:05}.safetensors").symlink_to(file.absolute())
        conversion.ModelBase.load_hparams_guess = lambda _: None  # it would import every architecture, and read weights
        try:
            kind = conversion.get_model_class(hparams["architectures"][0])
            changes = {
                "model_arch": kind.model_arch,
                "no_mtp": True,  # transformers has no such blocks to train or to check
                "_SHARED_INPUT_MERGES": (),  # older builds of llama.cpp do not load merged tensors
            }
            file_type = conversion.base.gguf.LlamaFileType[_FILE_TYPES[dtype]]
            model = type(kind.__name__, (kind,), changes)(
                folder, file_type, folder / "unused", hparams=hparams, **options
            )
            model = getattr(model, "impl", model)  # one class only chooses among others
            model.dir_model_card = source.folder  # for the licence and the sampling settings
            yield model
        except (AssertionError, KeyError, NotImplementedError, OSError, RuntimeError, TypeError, ValueError) as error:
            if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):  # the disk's fault
                raise
            raise InputError(
                f"llama.cpp's converter cannot write --model {source.name}, a {source.config.model_type}: "
                f"{type(error).__name__}: {error!s:.200}. Choose a model that llama.cpp runs."
            ) from error


@contextmanager
def converter_for(source: ModelSource, architecture: str, weights: list[Path], dtype: torch.dtype) -> Iterator[Any]:
    hparams = source.config.to_dict() | {"architectures": [architecture]}
    # The converter reads these as transformers 4 spelt them.
    hparams.setdefault("rotary_pct", (hparams.get("rope_parameters") or {}).get("partial_rotary_factor", 1.0))
    hparams["full_attention_interval"] = full_attention_interval(source.config) or 1
    if source.config.model_type == "granitemoehybrid":
        hparams["layer_types"] = [kind.removeprefix("full_") for kind in hparams["layer_types"]]
    with _opened(source, hparams, weights, dtype) as model:
        yield model


def add_metadata(model: Any, source: ModelSource, with_vocabulary: bool = True) -> None:
    model.set_vocab = lambda: add_vocabulary(model, source, with_vocabulary)
    model.prepare_metadata(vocab_only=False)
    # Some architectures leave out what was a constant in their first models.
    writer, config, rope = model.gguf_writer, source.config, getattr(source.config, "rope_parameters", None) or {}
    writer.add_vocab_size(config.vocab_size)
    if "rope_theta" in rope:
        writer.add_rope_freq_base(float(rope["rope_theta"]))
    if writer.arch == "phi2":
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
    pattern = f"{writer.arch}.attention.sliding_window_pattern"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()) and pattern not in writer.kv_data[0]:
        writer.add_uint32(pattern, full_attention_interval(config) or 1)
    writer.add_name(general_name(source))


def _write(model: Any, path: Path) -> None:
    with atomic(path) as partial:
        model.gguf_writer.write_header_to_file(partial)
        model.gguf_writer.write_kv_data_to_file()
        model.gguf_writer.write_tensors_to_file()
        model.gguf_writer.close()


def write_model(source: ModelSource, trust_remote_code: bool, dtype: torch.dtype, path: Path) -> None:
    architecture = type(empty_model(source.config, trust_remote_code)).__name__
    with converter_for(source, architecture, source.weight_files(), dtype) as model:
        model.prepare_tensors()
        add_metadata(model, source)
        _write(model, path)


def write_drafter(folder: Path, target: ModelSource, dtype: torch.dtype, path: Path) -> None:
    hparams, weights = read_json_or_empty(folder / "config.json"), sorted(folder.glob("*.safetensors"))
    with _opened(target, hparams, weights, dtype, target_model_dir=target.folder) as model:
        model.prepare_tensors()
        model.set_vocab = lambda: add_vocabulary(model, target, True)
        model.prepare_metadata(vocab_only=False)
        model.gguf_writer.add_mask_token_id((hparams | (hparams.get("dflash_config") or {}))["mask_token_id"])
        model.gguf_writer.add_name(f"{general_name(target)} drafter")
        _write(model, path)
