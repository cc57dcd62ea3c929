"""This process among the ranks: spreading a model over them through accelerate."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shared.device import Compute


class Ranks:
    def __init__(self, compute: Compute, sharding: str) -> None:
        self.compute, self.sharded = compute, sharding == "fsdp"
        several_gpus = distributed.is_initialized() and compute.device.type == "cuda"
        options = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
        self.accelerator: Any = Accelerator(
            cpu=not several_gpus, device_placement=False, mixed_precision="no", kwargs_handlers=[options]
        )
        self.index: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes

    def spread(self, module: nn.Module, blocks: Sequence[nn.Module]) -> nn.Module:
        """Move the module to the device with fp32 master weights. Only one block is ever whole in that precision."""
        mesh = init_device_mesh(self.compute.device.type, (self.count,)) if self.sharded else None
        policy = MixedPrecisionPolicy(self.compute.dtype, torch.float32, cast_forward_inputs=False)
        placed: set[int] = set()
        for part in (*blocks, module):
            for parameter in part.parameters():
                if id(parameter) not in placed:
                    dtype = torch.float32 if parameter.requires_grad or parameter.ndim < 2 else self.compute.dtype
                    parameter.data = parameter.data.to(self.compute.device, dtype, copy=True)
            if mesh:
                # Called directly, because accelerate offers FSDP on GPUs alone, and this way CPUs can test it.
                fully_shard(part, mesh=mesh, mp_policy=policy)
            placed.update(map(id, part.parameters()))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of accelerate's arguments to DDP
            prepared: nn.Module = module if mesh else self.accelerator.prepare(module.to(self.compute.device))
        return prepared

    def accumulating(self, module: nn.Module, last: bool) -> AbstractContextManager[None]:
        """DDP averages gradients once a step. FSDP does so every pass, which keeps them sharded."""
        context: AbstractContextManager[None] = (
            nullcontext() if last or self.sharded else self.accelerator.no_sync(module)
        )
        return context

    def total(self, values: Tensor) -> Tensor:
        total: Tensor = self.accelerator.reduce(values, "sum")
        return total
