"""A frozen base in 4 or 8 bits, through bitsandbytes, for QLoRA (Dettmers et al., 2023)."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.sft.settings import SftSettings
from shared.errors import InputError
from shared.model.devices import Compute
from shared.model.loading import is_packed, is_quantised, load_config, load_model


def bits_of(config: Any, settings: SftSettings) -> int | None:
    """The bits in which the base's linear layers are held, or None where they are not quantised."""
    if is_quantised(config):
        return 4 if config.quantization_config.get("load_in_4bit") else 8
    return settings.load_in and int(settings.load_in[0])


def check_quantisation(config: Any, settings: SftSettings) -> None:
    """Refuse a base that cannot be trained in the form in which it is stored or asked for."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method and method != "bitsandbytes" and (settings.load_in or is_quantised(config)):
        mend = "Name the full-precision one" + ("." if is_quantised(config) else ", or leave out --load-in.")
        raise InputError(f"--model is a quantised checkpoint in {method}, which cannot be trained so. {mend}")
    bits = bits_of(config, settings)
    if not bits:
        return
    if settings.load_in not in (None, f"{bits}bit"):
        raise InputError(f"--model is stored in {bits} bits. Leave out --load-in, or name the full-precision model.")
    if not settings.trains_adapter:
        raise InputError(f"Weights in {bits} bits are frozen, and only an adapter can be trained. Add --lora-rank 16.")
    if settings.sharded:
        raise InputError(f"--sharding fsdp cannot split weights in {bits} bits. Leave it out.")
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError(
            f"Weights in {bits} bits need bitsandbytes. Install it with `pip install 'strop[bitsandbytes]'`, or in a "
            "checkout with `make bitsandbytes`."
        )


def load_quantised(folder: Path, settings: SftSettings, compute: Compute, whole: bool, config: Any = None) -> Any:
    """Load onto the device, a tensor at a time. 4 bits are NF4 with quantised scales, unless they are stored so."""
    import transformers

    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # in 8 bits it warns of a cast in every product
    config, options = config or load_config(folder, settings.trust_remote_code), dict[str, Any]()
    if is_quantised(config):
        config.quantization_config["bnb_4bit_compute_dtype"] = str(compute.dtype).removeprefix("torch.")
    else:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            **{f"load_in_{settings.load_in}": True},
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=compute.dtype,
        )
    device = torch.cuda.current_device() if compute.device.type == "cuda" else "cpu"
    options |= {"config": config, "dtype": compute.dtype, "device_map": {"": device}}
    model = load_model(folder, settings.trust_remote_code, whole, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # an evaluation would repack the weights for inference alone
    return model


def plain_weight(model: Any, name: str) -> Tensor:
    """A parameter's values, also where bitsandbytes holds them."""
    weight = model.get_parameter(name)
    if not is_packed(weight):
        return weight.data
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    return dequantize_bnb_weight(weight, getattr(model.get_submodule(name.rpartition(".")[0]), "state", None))
