import torch

from shared.model.devices import available_memory, keeping_freed_memory


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert available_memory(tmp_path) == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert available_memory(tmp_path) > 10**6


def test_the_allocator_is_tuned_only_where_the_cpu_computes(monkeypatch):
    calls = []
    monkeypatch.setattr("shared.model.devices._call", lambda *call: calls.append(call))
    for device in "cuda", "cpu":
        with keeping_freed_memory(torch.device(device)):
            assert bool(calls) == (device == "cpu")
