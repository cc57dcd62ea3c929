"""What ranks compute together. All ranks must make the same calls in the same order; a single one returns at once."""

from datetime import timedelta
from functools import cache

import torch
from torch import Tensor, distributed

from shared.errors import OutsideError

# The supervisors notice a dead rank, so this only has to outlast the slowest honest wait, such as a checkpoint.
PATIENCE = timedelta(hours=2)


def rank_index() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def rank_count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def add_up(*tensors: Tensor) -> None:
    """Each becomes its sum over the ranks."""
    if rank_count() > 1:
        for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()


def broadcast(owner: int, *tensors: Tensor) -> None:
    """Each gets the values that it has on the owner."""
    for tensor in tensors if rank_count() > 1 else ():
        distributed.broadcast(tensor, owner)


@cache
def _host_group() -> distributed.ProcessGroup:
    """Flags travel over gloo, so that agreeing on them never waits for a GPU."""
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether any rank has it set."""
    votes = torch.tensor(flags, dtype=torch.int32)
    if rank_count() > 1:
        distributed.all_reduce(votes, group=_host_group())
    return [bool(vote) for vote in votes]


def check_same_checkpoint(mark: int) -> None:
    """A network file system can show a node an older state. Ranks that resumed from different ones would not notice."""
    if rank_count() > 1:
        distributed.all_reduce(bounds := torch.tensor([mark, -mark]), distributed.ReduceOp.MAX, _host_group())
        if bounds.sum():
            raise OutsideError("The nodes see different checkpoints in the run folder. Run the same command again.")


def wait_for_all() -> None:
    any_rank(True)
