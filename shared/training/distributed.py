"""Collectives, and wrapping a model in DDP or FSDP.

Every rank must make the same calls in the same order. With a single process, nothing is communicated.
"""

import json
import os
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from shared.config.threads import usable_cores
from shared.errors import JobError, OutsideError
from shared.model.devices import Compute
from shared.model.loading import is_packed

# The launcher notices a dead rank, so these only have to outlast a checkpoint, and the main rank's own stages.
_DEVICE_TIMEOUT, _HOST_TIMEOUT = timedelta(hours=2), timedelta(days=20)
_TORCHRUN_VARIABLE = re.compile(r"(PET|TORCHELASTIC)_\w+|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)")

Json = TypeVar("Json")


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_main_rank() -> bool:
    return get_rank() == 0


def join_ranks(device: str) -> str:
    """Join the process group, and return this rank's device."""
    on_gpu = device != "cpu" and (device != "auto" or torch.cuda.is_available())
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
    distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=_DEVICE_TIMEOUT)
    for name in list(filter(_TORCHRUN_VARIABLE.fullmatch, os.environ)):
        del os.environ[name]  # transformers and the engines would take these as meant for them
    return device


def leave_ranks() -> bool:
    """End the process group. Returns True on the main rank, which goes on alone with the threads of its whole node."""
    is_main = is_main_rank()
    if world_size() > 1:
        barrier()
        torch.set_num_threads(min(torch.get_num_threads() * world_size(), usable_cores()))
        distributed.destroy_process_group()
    return is_main


@cache
def host_group(purpose: str = "agreeing") -> distributed.ProcessGroup:
    """A group over gloo, which never waits for a GPU. Each thread that communicates needs one of its own."""
    return distributed.new_group(backend="gloo", timeout=_HOST_TIMEOUT, group_desc=purpose)


def all_reduce_sum(*tensors: Tensor) -> None:
    """Replace each tensor by its sum over the ranks."""
    if world_size() > 1:
        for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()


def broadcast(source_rank: int, *tensors: Tensor) -> None:
    if world_size() > 1:
        for tensor in tensors:
            distributed.broadcast(tensor, source_rank)


def _all_reduce_max(values: Sequence[int]) -> list[int]:
    tensor = torch.tensor(values, dtype=torch.int64)
    if world_size() > 1:
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, host_group())
    return tensor.tolist()


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether any rank has it set."""
    return [bool(flag) for flag in _all_reduce_max(flags)]


def barrier() -> None:
    any_rank(True)


def check_same_checkpoint(step: int) -> None:
    """Refuse to resume from different steps, which a network file system can show to different nodes."""
    if _all_reduce_max([step, -step]) != [step, -step]:
        raise OutsideError("The nodes see different checkpoints in the run folder. Run the same command again.")


def on_main_rank(function: Callable[[], Json]) -> Json:
    """Call a function on rank 0 alone. All ranks get its result, which travels as JSON, or its JobError."""
    if world_size() == 1:
        return function()
    group, outcome = host_group(), dict[str, Any]()
    try:
        outcome["result"] = function() if is_main_rank() else None
    except JobError as error:
        outcome["status"] = str(error), error.exit_code
    text = json.dumps(outcome).encode() if is_main_rank() else b""
    [size] = _all_reduce_max([len(text)])
    buffer = bytearray(text.ljust(size))
    distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group)
    outcome = json.loads(buffer)
    if "status" in outcome:
        raise JobError(*outcome["status"])
    return outcome["result"]


def parallelize(module: nn.Module, blocks: Sequence[nn.Module], compute: Compute, sharded: bool) -> nn.Module:
    """Move a module to the device with fp32 master weights, and apply FSDP or, on several ranks, DDP.

    It goes block by block, so that under FSDP only one is ever whole in fp32.
    """
    mesh = init_device_mesh(compute.device.type, (world_size(),)) if sharded else None
    policy = MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
    moved: set[int] = set()
    for part in (*blocks, module):
        for parameter in part.parameters():
            if id(parameter) not in moved and not is_packed(parameter):  # quantised ones are loaded in place
                dtype = torch.float32 if parameter.requires_grad or parameter.ndim < 2 else compute.dtype
                parameter.data = parameter.data.to(compute.device, dtype, copy=True)
        if mesh:
            fully_shard(part, mesh=mesh, mp_policy=policy)
        moved.update(map(id, part.parameters()))
    if sharded:
        return module
    module.to(compute.device)  # its buffers
    if world_size() == 1:
        return module
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older torch has only this argument
        return DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)
