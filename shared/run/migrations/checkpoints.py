"""The training loop's checkpoints of format 1: files KIND-STEP-RANK-PIECE.safetensors, split along the first axis."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from shared.files import apply_umask, read_checked_json, remove, write_checked_json
from shared.run.checkpoints import load_pieces
from shared.run.record import StoredRun
from shared.run.sharded import record_files

_FILE_BYTES = 2**28


def migrate_checkpoints(stored: StoredRun) -> None:
    """Rewrite those of a run that goes on. The old files go only once the new ones count."""
    settings = stored.record.settings
    shards = settings["gpus"] * settings["nodes"] if settings.get("sharding") == "fsdp" else 1
    for progress_file in list(stored.folder.glob("checkpoint/**/progress.json")):
        _migrate(progress_file, shards)


def _migrate(progress_file: Path, shards: int) -> None:
    document, folder = read_checked_json(progress_file), progress_file.parent
    if document.get("format") != 1 or not isinstance(progress := document.get("progress"), dict):
        return
    for name in (f"best-{progress.get('best_step')}", f"state-{progress.get('step')}"):
        parts = [part for rank in range(shards) if (part := load_pieces(folder / f"{name}-{rank}"))]
        if len(parts) == shards:  # or else the loop finds this one missing, and says so
            _write_joined(folder / name, parts)
    write_checked_json(progress_file, {"format": 2, "progress": progress})
    for path in [*folder.glob("best-*.safetensors"), *folder.glob("state-*.safetensors")]:
        path.unlink()


def _write_joined(folder: Path, parts: list[dict[str, torch.Tensor]]) -> None:
    remove(folder)
    folder.mkdir()
    joined = {}
    for number, (name, first) in enumerate(parts[0].items(), 1):
        joined[name] = torch.cat([part[name] for part in parts]) if first.ndim else first.clone()
        if number == len(parts[0]) or sum(each.nbytes for each in joined.values()) >= _FILE_BYTES:
            save_file(joined, folder / f"model-{number}.safetensors")
            joined = {}
    apply_umask(folder)
    record_files(folder, folder.glob("*.safetensors"))
