"""The loop's state on disk: folders state-STEP and best-STEP, and progress.json, which says which of them count."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from shared.files import read_checked_json, remove, write_checked_json
from shared.logs import logger
from shared.model.devices import available_memory
from shared.run.sharded import is_whole, load_sharded, save_sharded, whole_tensors
from shared.training.distributed import any_rank, barrier, check_same_checkpoint, get_rank, host_group, world_size

PROGRESS_FORMAT = 2
_PROGRESS = "progress.json"
_HOST_SHARE = 0.5  # of the free memory, which a copy of the state may take


@dataclass
class Progress:
    step: int = 0
    best_step: int = 0
    best_loss: float | None = None  # on the validation rows, or else the held-out ones; None until one is finite
    held_out_loss: float | None = None  # of the best step; None if best_loss is the held-out loss already
    trained_tokens: int = 0
    seconds: float = 0.0  # inside training steps
    finished: bool = False
    diverged: bool = False


def read_progress(folder: Path) -> Progress:
    """Read where the run stands, or start again if a file that it needs is damaged. All ranks must call this."""
    progress = _read_progress(folder)
    if any_rank(progress is None)[0] or progress is None:
        logger.warning(f"The checkpoint in {folder} is not whole, so training starts again.")
        progress = Progress()
    check_same_checkpoint(2 * progress.step + progress.finished)
    return progress


def _read_progress(folder: Path) -> Progress | None:
    """Return None if progress.json is damaged, or one of this rank's share of the files."""
    if not (folder / _PROGRESS).exists():
        return Progress()
    try:
        progress = Progress(**read_checked_json(folder / _PROGRESS)["progress"])
    except (KeyError, TypeError):
        return None
    needed = {"best": progress.best_step, "state": 0 if progress.finished else progress.step}
    whole = (is_whole(folder / f"{kind}-{step}", get_rank(), world_size()) for kind, step in needed.items() if step)
    return progress if all(whole) else None


def best_weights(folder: Path, progress: Progress) -> Iterator[tuple[str, Tensor]]:
    """Yield the trained parameters of the best evaluation."""
    return whole_tensors(folder / f"best-{progress.best_step}")


def discard_tensors(folder: Path, keep: tuple[str, ...] = ()) -> None:
    for path in [*folder.glob("state-*"), *folder.glob("best-*")]:
        if path.name not in keep:
            remove(path)


class Checkpoints:
    """From a GPU, the state is copied to the host if it fits there, and is written while training goes on."""

    def __init__(
        self, folder: Path, sharded: bool, parameters: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer
    ) -> None:
        self.folder, self.parameters, self.optimizer = folder, parameters, optimizer
        self._group = host_group("checkpoints") if sharded else None  # the writing thread's own
        self._writes = sharded or get_rank() == 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def _state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = dict(self.parameters)
        for name, parameter in self.parameters.items():
            tensors |= {f"{name}/{key}": moment for key, moment in self.optimizer.state[parameter].items()}
        return tensors

    def _wait(self) -> None:
        """Return once the last checkpoint is on disk, or raise what stopped it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Let a write end before the run folder is unlocked, also where training has failed."""
        self._thread.shutdown()

    @torch.no_grad()
    def save(self, progress: Progress, blocks: bool) -> None:
        """Write the state, and the weights as the best ones if this step is that. All ranks must call this."""
        self._wait()
        state: dict[str, Tensor] = dict(self.parameters) if progress.finished else self._state()
        has_room = sum(each.numel() * each.itemsize for each in state.values()) < _HOST_SHARE * available_memory()
        on_gpu = next(iter(state.values())).is_cuda
        [blocks] = any_rank(blocks or not (on_gpu and has_room))
        if self._writes:
            tensors = {name: each.detach() if blocks else each.to("cpu") for name, each in state.items()}
            if blocks:
                self._write(tensors, progress)
            else:
                self._writing = self._thread.submit(self._write, tensors, replace(progress))
        if blocks:
            barrier()

    def _write(self, tensors: dict[str, Tensor], progress: Progress) -> None:
        state, best = f"state-{progress.step}", f"best-{progress.best_step}"
        if progress.best_step == progress.step:
            save_sharded(self.folder / best, {name: tensors[name] for name in self.parameters}, self._group)
        if not progress.finished:
            save_sharded(self.folder / state, tensors, self._group)
        if get_rank() == 0:
            write_checked_json(self.folder / _PROGRESS, {"format": PROGRESS_FORMAT, "progress": asdict(progress)})
            discard_tensors(self.folder, keep=(state, best))

    @torch.no_grad()
    def restore(self, step: int) -> None:
        load_sharded(self.folder / f"state-{step}", self._state())
