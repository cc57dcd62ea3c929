"""Several sources, ending early, and forgetting."""

import json
import signal
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from shared.training.loop import Trainer
from tests.helpers import in_release, lines_of, report_of, signal_at, write_rows


def test_sources_are_mixed_in_their_shares_and_each_is_held_out(sft, tmp_path, monkeypatch):
    many = write_rows(tmp_path / "many.jsonl", [{"prompt": [3 + n], "answer": [100, 101]} for n in range(40)])
    few = write_rows(tmp_path / "few.jsonl", [{"prompt": [50 + n], "answer": [200, 201, 202]} for n in range(5)])
    (tmp_path / "run.yaml").write_text(json.dumps({"data": [str(many), str(few)], "mix": [3, 1]}))
    seen, step = Counter(), Trainer.step

    def counted(trainer, rows, *rest):
        seen.update(row.ids[0] for row in rows)
        return step(trainer, rows, *rest)

    monkeypatch.setattr(Trainer, "step", counted)
    folder = sft(config=tmp_path / "run.yaml", max_steps=None, epochs=1, batch_size=16)
    of_many, of_few = ([count for prompt, count in seen.items() if (prompt >= 50) == is_few] for is_few in (0, 1))
    assert set(of_many) == {1} and sum(of_few) == round(len(of_many) / 3) and max(of_few) - min(of_few) <= 1

    sources = report_of(folder)["metrics"]["sources"]
    assert [each["held_out_examples"] for each in sources.values()] == [3, 1]
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    unseen = [torch.tensor([[prompt, 200, 201, 202]]) for prompt in range(50, 55) if prompt not in seen]
    assert pytest.approx(sources[str(few)]["eval_loss_after"], rel=1e-5) in [
        model(x, labels=x).loss.item() for x in unseen
    ]


def test_patience_ends_a_run_whose_validation_loss_has_turned_and_forgetting_shows(sft, tmp_path):
    # Each row has an ending of its own, so the validation loss falls with the common start and rises again.
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": [3 + n], "answer": [100, 101, 200 + n]} for n in range(24)])
    folder = sft(data=data, max_steps=60, patience=2, lr=1e-2)
    losses = {each["step"]: each["loss"] for each in lines_of(folder / "metrics.jsonl") if each["stage"] == "eval"}
    metrics = report_of(folder)["metrics"]
    assert metrics["best_step"] == min(losses, key=losses.get) == metrics["steps"] - 2 * 3 and metrics["steps"] < 60
    assert metrics["general_loss_after"] > metrics["general_loss_before"] + 0.05


def going_on(sft, folder):
    """Settings that go on from an adapter, on two mixed sources, until patience runs out."""
    sources = [
        write_rows(
            folder / f"{start}.jsonl", [{"prompt": [n], "answer": [100, 101, 200 + n]} for n in range(start, end)]
        )
        for start, end in ((3, 33), (40, 60))
    ]
    (folder / "run.yaml").write_text(json.dumps({"data": list(map(str, sources)), "mix": [3, 1]}))
    earlier = sft("earlier", lora_rank=4, merge=False, max_steps=2)
    return {
        "config": folder / "run.yaml",
        "adapter": earlier,
        "patience": 2,
        "eval_every": 2,
        "max_steps": 60,
        "lr": 0.03,
    }


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.integration), *in_release(2)])
def test_they_end_at_the_same_step_after_a_resume_on_one_rank_or_two(sft, tmp_path, monkeypatch, ranks):
    settings = going_on(sft, tmp_path)
    unbroken = report_of(sft("unbroken", **settings))["metrics"]
    assert unbroken["steps"] < 60
    # Between the two evaluations that use up the patience.
    signal_at(monkeypatch, Trainer, "step", unbroken["steps"] - 1, signal.SIGTERM)
    sft(expect=143, **settings)
    resumed = report_of(sft(gpus=ranks, **settings))["metrics"]
    for name in ("steps", "best_step", "trained_tokens", "eval_loss_before", "eval_loss_after"):
        assert resumed[name] == pytest.approx(unbroken[name], rel=1e-5), name
