"""Generating text with a streamed network, which is put together as one transformers model for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.qat.gguf.rotation import EMBEDDING
from jobs.qat.network import Network, Weights
from jobs.qat.skeleton import build_skeleton, head_name, layers_name
from shared.model.generation import Decoder
from shared.run.checkpoints import scratch_tensor

_GPU_SHARE = 0.7  # of the free memory; blocks beyond it are fetched again for every token


class _StreamedEmbedding(torch.nn.Module):
    """Stands in for the embedding, of which only the rows in use are ever decoded."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.weight = torch.nn.Parameter(network.rows(network.slots[EMBEDDING], slice(1)), requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.network.look_up(ids)


@contextmanager
def assembled(network: Network, scratch: Path) -> Iterator[Any]:
    """Yield the network as a whole transformers model.

    Decoding needs every block for every token, so blocks are decoded once: into GPU memory while it lasts, and
    on a CPU into mapped scratch files.
    """
    device = network.compute.device
    model = build_skeleton(network.config, device)
    model.set_input_embeddings(_StreamedEmbedding(network))
    model.load_state_dict(network.outer_weights() | {head_name(model): network.head}, strict=False, assign=True)
    torch.cuda.empty_cache()  # or what training has freed would count as taken
    room = _GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    for layer, block in enumerate(model.get_submodule(layers_name(model))):
        network.release_blocks(layer)
        weights = network.block(layer)
        room -= sum(weight.nbytes for weight in weights.values())
        if device.type == "cpu":
            block.load_state_dict(_mapped(weights, network.compute.dtype, scratch), assign=True)
        elif room >= 0:
            block.load_state_dict(weights, assign=True)
        else:
            _stream(block, network, layer)
    try:
        yield model
    finally:
        model.to("meta")


@contextmanager
def decoding(network: Network, scratch: Path) -> Iterator[Decoder]:
    with assembled(network, scratch) as model, network.compute.autocast():
        yield Decoder(model)


def _mapped(weights: Weights, dtype: torch.dtype, scratch: Path) -> Weights:
    """Move a block's matrices into one mapped scratch file."""
    matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1 and weight.dtype == dtype}
    sizes = [weight.numel() for weight in matrices.values()]
    mapped = dict(zip(matrices, scratch_tensor(scratch, (sum(sizes),), dtype).split(sizes), strict=True))
    return weights | {name: mapped[name].view_as(weight).copy_(weight) for name, weight in matrices.items()}


def _stream(block: torch.nn.Module, network: Network, layer: int) -> None:
    """Fetch the block's weights before each forward pass, and drop them after it."""

    def load(*_: Any) -> None:
        block.load_state_dict(network.block(layer), assign=True)

    def unload(*_: Any) -> None:
        block.to("meta")

    block.register_forward_pre_hook(load)
    block.register_forward_hook(unload)
