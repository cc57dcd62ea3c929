"""A folder of tensors that several ranks write, and any number of ranks reads: torch.distributed.checkpoint.

Its default format, and its planning between ranks, use pickle. So the files are safetensors, and each rank plans its
own part, which it then lists in checksums-RANK.json.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor, distributed
from torch.distributed import checkpoint as dcp

from shared.errors import OutsideError
from shared.files import read_checked_json, remove, write_checked_json

# Of whole tensors. A file passes through host memory twice, and every read opens all the files.
_FILE_BYTES, _READ_BYTES = 2**28, 2**31


def saving_bytes(size: float, device: torch.device) -> float:
    """What writing tensors of this size adds to their device's memory."""
    return 2 * min(size, _FILE_BYTES) if device.type == "cpu" else 0


def _numbered(sizes: Mapping[str, int], limit: int) -> dict[str, int]:
    """Give names in a row the same number, from 1, until they have `limit` bytes."""
    numbers, total = {}, 0
    for name, size in sizes.items():
        numbers[name] = 1 + total // limit
        total += size
    return numbers


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return crc


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise a full disk as itself. The warning that is dropped says that a single process is saving or loading."""
    try:
        with catch_warnings(action="ignore", category=UserWarning):
            yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise next(iter(error.failures.values()))[0] from None


def save_sharded(folder: Path, tensors: Mapping[str, Tensor], group: distributed.ProcessGroup | None = None) -> None:
    """Write this rank's part of the tensors, and wait for the others of `group`."""
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    if rank == 0:
        remove(folder)  # an attempt on other ranks may have left files here
        folder.mkdir()
    if group:
        distributed.barrier(group)
    files = _numbered({name: each.numel() * each.itemsize // ranks for name, each in tensors.items()}, _FILE_BYTES)
    files = {name: number * ranks + rank for name, number in files.items()}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)  # type: ignore[attr-defined]
    writer.per_thread_copy_ahead = 0  # or every rank's thread would open a stream on the first GPU
    with _plain_errors():
        dcp.save(dict(tensors), storage_writer=writer, no_dist=True)  # type: ignore[attr-defined]
    record_files(folder, folder.glob(f"*-of-{max(files.values()):05}.safetensors"), rank, ranks)
    if group:
        distributed.barrier(group)


def record_files(folder: Path, files: Iterable[Path], rank: int = 0, ranks: int = 1) -> None:
    checksums = {path.name: _crc(path) for path in files}
    write_checked_json(folder / f"checksums-{rank}.json", {"ranks": ranks, "files": checksums})


def _recorded(folder: Path) -> dict[str, int]:
    """The checksum of each file. Empty unless the folder has those of all ranks, and no others."""
    ranks = read_checked_json(folder / "checksums-0.json").get("ranks", 0)
    parts = [read_checked_json(folder / f"checksums-{rank}.json").get("files", {}) for rank in range(ranks)]
    files = {name: crc for part in parts for name, crc in part.items()}
    return files if all(parts) and files.keys() == {path.name for path in folder.glob("*.safetensors")} else {}


def is_whole(folder: Path, rank: int = 0, ranks: int = 1) -> bool:
    """Whether all files are there, and this rank's share of them is as it was written."""
    files = sorted(_recorded(folder).items())
    return bool(files) and all(_crc(folder / name) == crc for name, crc in files[rank::ranks])


def _reader(folder: Path) -> Any:
    if not _recorded(folder):  # torch would leave the rows of a missing file as they are
        raise OutsideError(f"A file of {folder} has gone, or does not show on this node yet. Repeat the command.")
    return dcp.HuggingFaceStorageReader(str(folder))  # type: ignore[attr-defined]


def load_sharded(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill the tensors, or this rank's part of those that are sharded. No rank waits for another."""
    with _plain_errors():
        dcp.load(dict(tensors), storage_reader=_reader(folder), no_dist=True)  # type: ignore[attr-defined]


def whole_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor, joining the shards of a few at a time."""
    stored = dict(sorted(_reader(folder).read_metadata().state_dict_metadata.items()))
    sizes = {name: each.size.numel() * each.properties.dtype.itemsize for name, each in stored.items()}
    numbers = _numbered(sizes, _READ_BYTES)
    for number in sorted(set(numbers.values())):
        names = (name for name in stored if numbers[name] == number)
        tensors = {name: torch.empty(stored[name].size, dtype=stored[name].properties.dtype) for name in names}
        load_sharded(folder, tensors)
        yield from tensors.items()
