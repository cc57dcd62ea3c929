"""Comparing a job's own view of a model with stock transformers on a few rows, before the job starts."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shared.errors import InputError
from shared.logs import logger
from shared.model.devices import Compute, free_memory
from shared.model.loading import ModelSource, auto_class, is_quantised, load_config
from shared.model.weights import open_weights

_ROWS, _TOKENS = 2, 64
_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # FP8 and MXFP4 are loaded into bf16
# Mean distance of a token's vector, as a share of its length. Unrelated vectors are 1.4 apart.
_FP32_LIMIT, _16_BIT_LIMIT = 0.005, 0.2


class Activations(NamedTuple):
    """What a model computes for one row. Each is [tokens, width]."""

    embedded: Tensor  # the embedding module's output, with its scale
    hidden: Tensor  # what the head reads
    logits: Tensor  # after any scaling or capping


_PARTS = ("the embedding and its scale", "the layers, RoPE and the final norm", "the head and its scaling")


def sample_rows(rows: Iterable[Sequence[int]]) -> list[list[int]]:
    """The starts of the first few rows of token ids."""
    return [list(ids[:_TOKENS]) for ids in islice(rows, _ROWS)]


@torch.no_grad()
def stock_activations(model: Any, ids: Tensor) -> Activations:
    """Run a model's own forward pass on `ids` [tokens]."""
    embedded: list[Tensor] = []
    hidden: list[Tensor] = []
    with (
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output.clone())),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])),
    ):
        logits = model(input_ids=ids[None], use_cache=False).logits
    return Activations(embedded[0][0], hidden[0][0], logits[0])


def require_close(part: str, own: Tensor, stock: Tensor, dtype: torch.dtype) -> None:
    """Refuse the model unless two results [tokens, width] differ by no more than rounding in `dtype`."""
    own, stock = own.float().cpu(), stock.float().cpu()
    if not stock.isfinite().all():
        raise InputError(f"In stock transformers, --model gives NaN or infinity in {part}. Its weights are damaged.")
    distance = ((own - stock).norm(dim=-1) / stock.norm(dim=-1).clamp_min(1e-12)).mean().item()
    limit = _FP32_LIMIT if dtype == torch.float32 else _16_BIT_LIMIT
    logger.debug(f"Distance from stock transformers in {part}: {distance:.2g}")
    if not distance <= limit:
        raise InputError(
            f"This job and stock transformers disagree on --model, first in {part}: by {distance:.1%}, where rounding "
            f"explains {limit:.1%}. The job's results would be those of another model. Check that config.json "
            "belongs to the weights, or choose another model."
        )


def require_same(own: Activations, stock: Activations, dtype: torch.dtype) -> None:
    for part, own_part, stock_part in zip(_PARTS, own, stock, strict=True):
        require_close(part, own_part, stock_part, dtype)


class _InFloat32(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.device).float()


def upcast_on_use(model: Any, device: torch.device) -> Any:
    """Make a model compute in fp32 on the device, while its weights stay where and as they are."""
    for module in list(model.modules()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _InFloat32(device), unsafe=True)
    return model


def _streamed(source: ModelSource, trust_remote_code: bool, dtype: torch.dtype, device: torch.device) -> Any:
    """The stock model in fp32, holding one weight at a time. In their stored `dtype`, the weights stay mapped."""
    config = load_config(source.folder, trust_remote_code)
    options = {"config": config, "trust_remote_code": trust_remote_code, "dtype": dtype}
    model = auto_class(config).from_pretrained(source.folder, use_kernels=False, **options)
    return upcast_on_use(model, device)


@torch.no_grad()
def check_against_stock(
    source: ModelSource,
    trust_remote_code: bool,
    rows: Iterable[Sequence[int]],
    activations: Callable[[Tensor], Activations],
    compute: Compute,
    held_in: torch.dtype = torch.float32,
) -> None:
    """Refuse the model unless `activations(ids)` of the first rows, computed in `compute`, are those of its files.

    `held_in` is the type of the job's weights. The memory that this needs is that of the largest weight in fp32.
    """
    if is_quantised(source.config):
        return  # such weights have no fp32 form, and the job itself runs them through stock transformers
    logger.info("Comparing the model with stock transformers")
    sizes = Counter[torch.dtype]()
    for tensor in open_weights(source, trust_remote_code).tensors.values():
        sizes[tensor.dtype if tensor.dtype in _PLAIN_TYPES else torch.bfloat16] += tensor.numel()
    stored = max(sizes, key=sizes.__getitem__)
    rounded = len(sizes) > 1 or held_in not in (stored, torch.float32)  # transformers loads all in one type
    precision = torch.bfloat16 if rounded else compute.dtype
    model = _streamed(source, trust_remote_code, stored, compute.device)
    for row in sample_rows(rows):
        ids = torch.tensor(row, device=compute.device)
        stock = stock_activations(model, ids)
        logits = stock.logits[:, : source.config.vocab_size]  # a job may leave out the padding of the vocabulary
        require_same(activations(ids), stock._replace(logits=logits), precision)
    del model
    free_memory()
