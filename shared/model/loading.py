"""Finding a model on disk or on the hub, and loading its config, tokenizer and weights."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers.quantizers import AutoHfQuantizer

from shared.config.settings import JobSettings
from shared.errors import InputError, OutsideError
from shared.files import file_digests, temporary_folder
from shared.logs import logger
from shared.model.tiny import save_tiny_model, stand_in_tokenizer
from shared.model.tokenizer import TOKENIZER_FILES, load_tokenizer, require_sound_tokenizer
from shared.run.revisions import split_revision

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "*.model"]
_NATIVE_TYPES = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"}
_DEQUANTISED = ("fp8", "mxfp4")  # the formats that transformers turns into 16 bits without another library


@dataclass(frozen=True)
class ModelSource:
    """A model whose small files are at hand. Its weights are fetched only when they are needed."""

    name: str  # of a hub model, without its revision
    folder: Path
    revision: str | None  # the hub commit; None for a local folder
    config: Any  # of the text model, where the checkpoint also has a vision tower
    tokenizer: Any  # None where the model has none
    stop_ids: list[int]

    def weight_files(self) -> list[Path]:
        """The safetensors files, which are downloaded if they are missing."""
        index = self.folder / "model.safetensors.index.json"
        names = sorted(set(_read_json(index).get("weight_map", {}).values())) or ["model.safetensors"]
        if self.revision and not all((self.folder / name).exists() for name in names):
            _download(self.name, names, self.revision)
        for name in names:
            if not (self.folder / name).is_file():
                raise InputError(
                    f"--model {self.name} lacks {name}. Only safetensors weights are read: "
                    "complete the download, or save the model with save_pretrained()."
                )
        return [self.folder / name for name in names]

    def download_bytes(self, parameters: int) -> int:
        """The size of the weights that are not on this machine yet."""
        if not (self.revision or self.is_config_alone()):
            return 0
        stored = _read_json(self.folder / "model.safetensors.index.json").get("metadata", {}).get("total_size")
        is_quantised = getattr(self.config, "quantization_config", None)
        stored = stored or parameters * (1 if is_quantised else (self.config.dtype or torch.bfloat16).itemsize)
        return max(0, int(stored) - sum(file.stat().st_size for file in self.folder.glob("model*.safetensors")))

    def is_config_alone(self) -> bool:
        return not self.revision and not any(path.suffix in (".safetensors", ".bin") for path in self.folder.iterdir())

    def check_weights(self, dry_run: bool) -> bool:
        """Fetch the weights or refuse a folder that lacks some. A dry run fetches none, and then returns False."""
        if dry_run and (self.revision or self.is_config_alone()):
            return False
        return bool(self.weight_files())


def find_folder(name: str, flag: str, patterns: list[str]) -> Path:
    """A local folder, or that of a hub model NAME[@REVISION] with its files that match the patterns."""
    folder = Path(name).expanduser().resolve()
    if folder.exists() or name.startswith(("/", ".", "~")):
        return folder
    repository, revision = split_revision(name)
    return _download(repository, patterns, revision, flag)


def _hub_revision(name: str, folder: Path) -> str | None:
    return None if folder == Path(name).expanduser().resolve() else folder.name


def model_digests(name: str) -> dict[str, str]:
    """A model's hub revision, or the digests of its files. A resumed run compares them."""
    folder = find_folder(name, "--model", SMALL_FILES)
    revision = _hub_revision(name, folder)
    if revision:
        return {name: revision}
    files = {file for pattern in (*SMALL_FILES, "*.safetensors") for file in folder.glob(pattern)}
    return file_digests(sorted(files))


def _quieten_transformers() -> None:
    transformers.logging.set_verbosity(logging.WARNING if logger.isEnabledFor(logging.DEBUG) else logging.ERROR)
    transformers.logging.disable_progress_bar()


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
    """Kimi's own model code does not import in transformers 5, whose classes compute the same."""
    native = _NATIVE_TYPES.get(_read_json(folder / "config.json").get("model_type", ""))
    if not native:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    fields: dict[str, Any] = _read_json(folder / "config.json") | {"model_type": native}
    for part in (fields, fields.get("text_config") or {}):
        part.pop("auto_map", None)
    return transformers.CONFIG_MAPPING[native].from_dict(fields)


def open_model(name: str, trust_remote_code: bool = False, check_tokenizer: bool = True) -> ModelSource:
    """Find a model, and load its config and tokenizer."""
    _quieten_transformers()
    folder = find_folder(name, "--model", SMALL_FILES + ["*.py"] * trust_remote_code)
    revision = _hub_revision(name, folder)
    _refuse_adapter(name, folder)
    if not (folder / "config.json").is_file():
        hint = " A GGUF file goes in --student." if name.endswith(".gguf") else ""
        raise InputError(f"--model {name} has no config.json. Name a hub model or a transformers folder.{hint}")
    try:
        config = _read_config(folder, trust_remote_code)
        tokenizer = None
        if any((folder / file).exists() for file in TOKENIZER_FILES):
            tokenizer = load_tokenizer(folder, trust_remote_code)
    except Exception as error:  # the loaders raise anything from KeyError to plain Exception on a bad file
        raise InputError(f"--model {name}: its config or tokenizer does not load: {error}") from error
    text_config = config.get_text_config()
    quantization = getattr(config, "quantization_config", None)
    if quantization:
        text_config.quantization_config = quantization
    if tokenizer is not None and check_tokenizer:
        require_sound_tokenizer(tokenizer, text_config, f"The tokenizer of --model {name}")
    name = split_revision(name)[0] if revision else name
    return ModelSource(name, folder, revision, text_config, tokenizer, _stop_ids(folder, text_config, tokenizer))


def _refuse_adapter(name: str, folder: Path) -> None:
    """Beside a whole model too, because transformers would apply the adapter and the engines would not."""
    if (folder / "adapter_config.json").is_file():
        base = _read_json(folder / "adapter_config.json").get("base_model_name_or_path") or "another model"
        raise InputError(
            f"--model {name} holds a peft adapter for {base}. Name the merged model: sft saves it as OUT/model, and "
            "peft's merge_and_unload() makes it from any adapter. To train the adapter further, give sft --adapter."
        )


def for_planning(source: ModelSource) -> ModelSource:
    """Let a dry run go by a config alone."""
    if not source.is_config_alone():
        return source
    logger.warning(f"--model {source.name} has no weights. A real run needs them.")
    if source.tokenizer is not None:
        return source
    logger.warning(f"--model {source.name} has no tokenizer, so a stand-in counts the tokens of text.")
    stand_in = stand_in_tokenizer(source.config.vocab_size)
    return replace(source, tokenizer=stand_in, stop_ids=[stand_in.eos_token_id])


@contextmanager
def model_for(settings: JobSettings, check_tokenizer: bool = True, **smoke_sizes: Any) -> Iterator[ModelSource]:
    """Open --model, or with --smoke a tiny random one of these sizes that lasts as long as the block."""
    if not settings.smoke:
        source = open_model(settings.model, settings.trust_remote_code, check_tokenizer)
        yield for_planning(source) if settings.dry_run else source
        return
    with temporary_folder() as folder:
        yield replace(open_model(str(save_tiny_model(folder, **smoke_sizes))), name="smoke", revision="random")


def _stop_ids(folder: Path, config: Any, tokenizer: Any) -> list[int]:
    declared = _read_json(folder / "generation_config.json").get("eos_token_id", getattr(config, "eos_token_id", None))
    stops = [*(declared if isinstance(declared, list) else [declared]), getattr(tokenizer, "eos_token_id", None)]
    return [stop for stop in dict.fromkeys(stops) if stop is not None and stop < config.vocab_size]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}. Restore it from the original model.") from error


def _download(name: str, patterns: list[str], revision: str | None = None, flag: str = "--model") -> Path:
    try:
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns)))
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"{flag} {name} has no revision {revision}. Name a branch, a tag or a commit.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise InputError(
            f"{flag} {name} is neither a folder nor a hub model that you may read. "
            "Check the name, and set HF_TOKEN for a private or gated model."
        ) from error
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        raise OutsideError(
            f"Cannot download {name} from the hub ({type(error).__name__}). "
            f"Check the network and the name, or give {flag} a local folder."
        ) from error


def auto_class(config: Any, whole: bool = False) -> Any:
    """The class that loads a config. Of some wrappers with a vision tower it takes the text model, unless `whole`."""
    is_wrapper = config.get_text_config() is not config
    wanted = whole or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_wrapper and wanted and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def is_quantised(config: Any) -> bool:
    """Whether the model stays quantised in memory. `load_model` turns FP8 and MXFP4 weights into 16 bits."""
    quantization = getattr(config, "quantization_config", None)
    return bool(quantization and quantization.get("quant_method") not in _DEQUANTISED)


def is_packed(parameter: torch.Tensor) -> bool:
    """Whether bitsandbytes holds it. Its 4 bits may be stored in a floating type."""
    return hasattr(parameter, "quant_state") or not parameter.is_floating_point()


def require_loadable(config: Any) -> None:
    """Refuse quantised weights that transformers cannot run here. It would read an unknown format as plain numbers."""
    if not is_quantised(config):
        return
    try:
        quantizer = AutoHfQuantizer.from_config(config.quantization_config, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        method = config.quantization_config.get("quant_method", "an unnamed method")
        raise InputError(
            f"--model is quantised with {method}, which transformers cannot load here: {error!s:.200} "
            "Name the full-precision model."
        ) from error


def load_model(folder: Path, trust_remote_code: bool, whole: bool = False, **options: Any) -> Any:
    """Load a causal language model, and refuse one that lacks a tensor. `options` go to `from_pretrained`."""
    _quieten_transformers()
    try:
        config = options.pop("config", None) or load_config(folder, trust_remote_code)
        require_loadable(config)
        dequantises = getattr(config, "quantization_config", None) and not is_quantised(config)
        model, found = auto_class(config, whole).from_pretrained(
            folder,
            config=config,
            trust_remote_code=trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # newer transformers would fetch them from the hub
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except (ValueError, ImportError, SafetensorError) as error:
        raise InputError(f"{folder} does not load as a causal language model: {error!s:.300}") from error
    # transformers fills such a tensor with random numbers, and only warns.
    faulty = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if faulty:
        raise InputError(f"{folder} lacks {min(faulty)} in the shape that its config.json asks for. Copy it again.")
    if dequantises:
        model._weight_conversions = None  # or saving would quantise the weights again
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        # transformers keeps a stored head that differs, whatever the config says. peft and the engines obey that.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    """The whole config, as `load_model` applies it."""
    config = _read_config(folder, trust_remote_code)
    if getattr(config, "quantization_config", None) and not is_quantised(config):
        config.quantization_config["dequantize"] = True
    return config


def empty_model(config: Any, trust_remote_code: bool) -> Any:
    """The modules and their shapes, without weights."""
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as error:
        raise InputError(f"transformers cannot build --model as a causal language model: {error!s:.300}") from error
