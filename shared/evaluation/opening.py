"""Opening whatever a user may name as a model: a hub name, a folder, an adapter, a GGUF file or a run folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from shared.data.encoder import Encoder
from shared.data.template import TemplateOptions
from shared.engines.llama_cpp import compiling_llama_cpp, find_llama_cpp
from shared.errors import InputError, OutsideError, is_out_of_memory
from shared.evaluation.in_llama_cpp import in_llama_cpp
from shared.evaluation.in_torch import TorchRuntime, TransformersTokenizer, context_of
from shared.evaluation.local import Encoded, LocalModel, Runtime
from shared.files import file_digests
from shared.logs import logger
from shared.model.adapters import ADAPTER_CONFIG, base_of, needs_whole_model, with_adapter, with_own_tokenizer
from shared.model.devices import Compute, free_memory
from shared.model.loading import (
    SMALL_FILES,
    find_folder,
    for_planning,
    load_model,
    model_digests,
    open_model,
    require_loadable,
)
from shared.run.lineage import model_of_run

# llama.cpp rounds activations, which moves a coarse file this far at most. A misread layout is much further.
_MOST_KL, _PROBE = 0.15, "The train to the coast leaves at seven, and the last one back arrives just before midnight."


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def any_model_digests(name: str) -> dict[str, str]:
    name = model_of_run(name)
    path = Path(name).expanduser()
    return file_digests([path.resolve()]) if path.is_file() else model_digests(name)


def open_any_model(
    name: str,
    compute: Compute,
    options: TemplateOptions,
    trust_remote_code: bool,
    stack: ExitStack,
    is_dry: bool = False,
) -> LocalModel:
    """No weights are read until the model is `loaded`. It can be used for as long as `stack` lasts."""
    found = model_of_run(name)
    path = Path(found).expanduser()
    if is_gguf(path):
        model = _open_gguf(path, compute, options, stack)
    elif path.is_file():
        raise InputError(f"{found} is not a GGUF file. Name one, or the folder of a model, an adapter or a run.")
    elif path.suffix == ".gguf" and not path.exists():
        raise InputError(f"There is no {found}. Name a GGUF file on this machine.")
    else:
        model = _open_folder(found, compute, options, trust_remote_code, is_dry)
    model.name = name
    return model


def _placement(compute: Compute) -> dict[str, Any]:
    """A model that one GPU does not hold is spread over all."""
    if compute.device.type != "cuda":
        return {"dtype": compute.dtype}
    is_any_gpu = compute.device.index is None and torch.cuda.device_count() > 1
    return {"dtype": compute.dtype, "device_map": "sequential" if is_any_gpu else compute.device}


@contextmanager
def _released(runtime: TorchRuntime) -> Iterator[Runtime]:
    try:
        yield runtime
    finally:
        runtime.model = None
        free_memory()


def _open_folder(
    name: str, compute: Compute, options: TemplateOptions, trust_remote_code: bool, is_dry: bool
) -> LocalModel:
    folder = find_folder(name, "--model", SMALL_FILES)
    is_adapter = (folder / ADAPTER_CONFIG).is_file()
    source = open_model(base_of(folder) if is_adapter else name, trust_remote_code)
    source = with_own_tokenizer(source, folder, trust_remote_code) if is_adapter else source
    source = for_planning(source) if is_dry else source
    tokenizer, stop_ids = source.tokenizer, source.stop_ids
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer, so it takes no text. Add one to its folder.")
    require_loadable(source.config)

    def load() -> Any:
        model.weight_bytes = sum(file.stat().st_size for file in source.weight_files())
        adapter = find_folder(name, "--model", ["*.json", "adapter_model.safetensors"]) if is_adapter else None
        whole = bool(adapter and needs_whole_model(adapter))
        runtime = TorchRuntime(load_model(source.folder, trust_remote_code, whole, **_placement(compute)))
        if adapter:
            runtime.model = with_adapter(runtime.model, adapter).get_base_model().eval()
        return _released(runtime)

    encoder = TransformersTokenizer(Encoder(tokenizer, source.config.vocab_size, options=options))
    model = LocalModel(name, encoder, stop_ids, context_of(source.config), load, config=source.config, source=source)
    return model


def _open_gguf(path: Path, compute: Compute, options: TemplateOptions, stack: ExitStack) -> LocalModel:
    python: Path | str | None = find_llama_cpp()
    if not python:
        with compiling_llama_cpp() as wait:
            python = wait()
    if isinstance(python, str):
        raise OutsideError(f"A GGUF file needs llama.cpp, and {python}.")
    on_gpu = compute.device.type == "cuda"
    model, is_offloaded = stack.enter_context(in_llama_cpp(python, path, options, on_gpu))
    if is_offloaded or not on_gpu:
        return model

    def load() -> Any:
        decoded = decode_in_torch(path, model, compute)
        return _released(decoded) if decoded else model.load()

    return replace(model, load=load)


def decode_in_torch(path: Path, model: LocalModel, compute: Compute) -> TorchRuntime | None:
    """The file's decoded weights in transformers, if those compute what llama.cpp does."""
    tokenizer: Any = model.tokenizer
    ids = tokenizer.encode(_PROBE)
    probe = [Encoded(ids[:1], ids[1:])], [len(ids) - 1]
    with model.loaded():
        [(_, wanted)] = model.runtime.score(*probe)
    options = _placement(compute)
    if hasattr(transformers, "GgufConfig"):  # or newer releases fetch kernels from the hub
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    try:
        network = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, **options)
        runtime = TorchRuntime(network, "transformers, decoded")
        [(_, found)] = runtime.score(*probe)
        kl = (wanted.exp() * (wanted - found)).sum(-1).mean().item()
        if kl <= _MOST_KL:
            return runtime
        problem = f"its KL from llama.cpp is {kl:.2g}"
    except Exception as error:  # it knows fewer architectures and types than llama.cpp, and fails in many ways
        problem = "it does not fit" if is_out_of_memory(error) else f"{error!s:.200}"
    logger.warning(f"transformers cannot decode {path} ({problem}), so llama.cpp runs it on the CPU.")
    return None
