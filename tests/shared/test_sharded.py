import json
from types import SimpleNamespace

import pytest
import torch

from shared.files import write_checked_json
from shared.run.checkpoints import save_pieces
from shared.run.migrations.checkpoints import migrate_checkpoints
from shared.run.sharded import is_whole, load_sharded, save_sharded, whole_tensors
from shared.training.checkpoints import Progress, best_weights, read_progress
from tests.helpers import flip_a_byte

TENSORS = {"a.weight": torch.arange(35.0).view(5, 7), "a.weight/step": torch.tensor(3.0), "b": torch.ones(1).bfloat16()}


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: path.unlink()])
def test_tensors_come_back_and_any_damaged_file_shows(tmp_path, monkeypatch, damage):
    monkeypatch.setattr("shared.run.sharded._FILE_BYTES", 100)
    monkeypatch.setattr("shared.run.sharded._READ_BYTES", 100)
    save_sharded(tmp_path, TENSORS)
    torch.testing.assert_close(dict(whole_tensors(tmp_path)), TENSORS, rtol=0, atol=0)
    assert is_whole(tmp_path)
    damage(sorted(tmp_path.glob("*.safetensors"))[1])
    assert not is_whole(tmp_path) and not is_whole(tmp_path, 1, 2)


def test_the_shards_of_format_1_are_joined(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    for rank, rows in enumerate([slice(3), slice(3, None)]):  # the second has no row of b
        shard = {name: each[rows] if each.ndim else each for name, each in TENSORS.items()}
        save_pieces(folder / f"state-7-{rank}", shard)
        save_pieces(folder / f"best-5-{rank}", {"a.weight": -shard["a.weight"]})
    write_checked_json(folder / "progress.json", {"format": 1, "progress": {"step": 7, "best_step": 5}})
    record = SimpleNamespace(settings={"gpus": 1, "nodes": 2, "sharding": "fsdp"})
    for _ in range(2):
        migrate_checkpoints(SimpleNamespace(folder=tmp_path, record=record))
    assert read_progress(folder) == Progress(7, 5) and json.loads((folder / "progress.json").read_text())["format"] == 2
    assert sorted(path.name for path in folder.iterdir()) == ["best-5", "progress.json", "state-7"]
    state = {name: torch.zeros_like(each) for name, each in TENSORS.items()}
    load_sharded(folder / "state-7", state)
    torch.testing.assert_close(state, TENSORS, rtol=0, atol=0)
    assert torch.equal(dict(best_weights(folder, Progress(7, 5)))["a.weight"], -TENSORS["a.weight"])
