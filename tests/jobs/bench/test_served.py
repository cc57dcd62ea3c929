import json

import pytest
import torch

from jobs.bench import api, served
from shared.model.loading import load_model
from tests.helpers import report_of, statuses, write_rows

BY_LAYER = {"granularity": "layer", "sinks": None, "heal_steps": 0, "random_plans": 0}


@pytest.fixture
def stock_engine(monkeypatch):
    """Stock transformers in vLLM's place. The returned dict changes the config that it reads."""
    changes = {}

    def serve(folder, row, *_):
        model, ids = load_model(folder, False), torch.tensor(row)
        model.config.update(changes)
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].detach(), 100

    monkeypatch.setattr(served, "_in_vllm", serve)
    for name in ("find_python", "require_python"):
        monkeypatch.setattr(served, name, lambda *_: "python")
    return changes


def test_a_plan_of_layers_is_a_folder_whose_windows_stock_transformers_applies(bench, narrow_model, stock_engine):
    folder = bench(model=narrow_model(), **BY_LAYER | {"heal_steps": 12, "heal_lr": 2e-3})
    config = json.loads((folder / "model-q50/config.json").read_text())
    assert sorted(config["layer_types"]) == ["full_attention", "sliding_attention"] and config["sliding_window"] == 8
    assert statuses(folder)["served"] == "passed" and "vllm serve" in report_of(folder)["commands"]["Serve q50"]
    own, prompt = api.load(folder / "model-q50", dtype="fp32"), list(range(5, 40))
    stock = load_model(folder / "model-q50", False).generate(torch.tensor([prompt]), max_new_tokens=8)
    assert own.generate(prompt, 8) == stock[0, len(prompt) :].tolist()


@pytest.mark.plants("served")
@pytest.mark.parametrize("window", [9, 4096], ids=["one too long", "ignored"])
def test_an_engine_with_another_window_fails(bench, narrow_model, stock_engine, window):
    stock_engine["sliding_window"] = window
    folder = bench(expect=3, model=narrow_model(), **BY_LAYER)
    assert statuses(folder)["served"] == "failed" and not (folder / "model-q50").exists()


def test_what_vllm_would_serve_otherwise_is_refused(bench, narrow_model, stock_engine, tmp_path, capsys):
    plan = {"format": 1, "sinks": 2, "window": 8, "kv_heads": 2, "global_heads": [[0], []]}
    bench(expect=2, model=narrow_model("qwen3"), **BY_LAYER)
    assert "--model is a qwen3" in capsys.readouterr().err
    bench(expect=2, plan=write_rows(tmp_path / "plan.json", [plan]), **BY_LAYER)
    assert "splits layers by head" in capsys.readouterr().err
