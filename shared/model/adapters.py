"""Loading a peft adapter onto the model that it was trained on."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from shared.errors import InputError
from shared.files import read_json_or_empty
from shared.model.loading import ModelSource
from shared.model.tokenizer import TOKENIZER_FILES, load_tokenizer
from shared.run.revisions import at_commit

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def base_of(adapter: Path) -> str:
    config = read_json_or_empty(adapter / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name:
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base model. Set base_model_name_or_path there.")
    return at_commit(name, revision) if revision and not Path(name).expanduser().exists() else name


def needs_whole_model(adapter: Path) -> bool:
    """Whether it was trained on the class with a vision tower, in which the text model has other names."""
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            return any("language_model" in name for name in file.offset_keys())
    except (FileNotFoundError, SafetensorError) as error:
        raise InputError(f"{adapter} has no sound {ADAPTER_WEIGHTS}: {error}. Copy it again.") from error


def with_own_tokenizer(source: ModelSource, adapter: Path, trust_remote_code: bool) -> ModelSource:
    """The base model with the tokenizer, the template and the end token that the adapter was saved with, if any."""
    if not any((adapter / file).exists() for file in TOKENIZER_FILES):
        return source
    tokenizer = load_tokenizer(adapter, trust_remote_code)
    tokenizer.chat_template = tokenizer.chat_template or getattr(source.tokenizer, "chat_template", None)
    stop_ids = [token for token in dict.fromkeys([tokenizer.eos_token_id, *source.stop_ids]) if token is not None]
    return replace(source, tokenizer=tokenizer, stop_ids=stop_ids)


def with_adapter(model: Any, adapter: Path, **options: Any) -> Any:
    import peft

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # peft would leave those layers as they are
            return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu", **options)
    except (ValueError, RuntimeError, SafetensorError, UserWarning) as error:
        raise InputError(f"{adapter} does not load: {error!s:.300}") from error
