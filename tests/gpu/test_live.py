import pytest
import torch

from jobs.live.smoke import second_process
from shared.engines.install import find_python
from tests.helpers import QUICK_LIVE, statuses, strop


def test_weights_are_shared_by_ipc_without_a_copy_and_again_for_the_next_trainer(tiny_model, tmp_path):
    allocated = torch.cuda.memory_allocated()
    with second_process(tiny_model("tied"), torch.device("cuda"), tmp_path / "share") as (shared, served_digest):
        assert shared.device.type == "cuda" and torch.cuda.memory_allocated() == allocated
        before = served_digest()
        for tensors in (shared.tensors, type(shared)(shared.folder, shared.manifest).tensors):
            shared.write(tensors["model.norm.weight"].neg_)
            assert (served_digest() == before) == (tensors is not shared.tensors)


def test_the_smoke_run_steps_and_rolls_back_a_second_process(tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.live.job.find_python", lambda *_: None)
    assert strop("live", smoke=True, device="cuda", out=tmp_path) == 0
    assert statuses(tmp_path)["shared"] == statuses(tmp_path)["rollback"] == "passed"


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_real_engine_serves_the_update_in_scoring_and_in_decoding(tiny_model, tmp_path, engine):
    if not find_python(engine, on_gpu=True):
        pytest.skip(f"run `python -m shared.engines.install {engine}` first")
    settings = QUICK_LIVE | {"device": "cuda", "dtype": "auto"}
    assert strop("live", engine=engine, model=tiny_model("qwen3"), out=tmp_path, **settings) == 0
    assert set(statuses(tmp_path).values()) == {"passed"}
