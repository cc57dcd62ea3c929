"""CUDA graphs, which replay many small kernels at the cost of one launch. ROCm builds of torch have them too."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

_WARM_UPS = 2

Result = TypeVar("Result")


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: each stream keeps a cuBLAS workspace, which would count in later peaks."""
    return torch.cuda.Stream(device)


@torch.no_grad()
def capture(step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Run `step` a few times, and return a function that replays it on the same memory, its result included."""
    stream, graph = _capture_stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL has threads of its own
        result = step()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def captured(function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """Replay a function of tensors, and of hashable options by keyword. The next call may overwrite its results.

    The first dimension of every tensor must be a batch of independent items. Graphs are made for powers of two.
    """

    @cache
    def graph_for(size: int, items: tuple[Any, ...], **options: Any) -> tuple[list[Tensor], Callable[[], Any]]:
        inputs = [torch.zeros(size, *shape, dtype=dtype, device=device) for shape, dtype, device in items]
        return inputs, capture(lambda: function(*inputs, **options), inputs[0].device)

    def call(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
        count, items = len(tensors[0]), tuple((each.shape[1:], each.dtype, each.device) for each in tensors)
        inputs, replay = graph_for(2 ** (count - 1).bit_length(), items, **options)
        for static, given in zip(inputs, tensors, strict=True):
            static[:count] = given
        return tuple(each[:count] for each in replay())

    return call
