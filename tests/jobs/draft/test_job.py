import json
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs.draft import speculative
from jobs.draft.loss import BlockLoss
from jobs.draft.served import engine_warnings
from shared.model.tiny import save_tiny_model
from shared.training.loop import Trainer
from tests.helpers import (
    NARROW,
    failed_checks,
    flip_a_byte,
    lines_of,
    report_of,
    signal_at,
    statuses,
    strop,
    write_rows,
)


def failed(folder):
    assert not (folder / "drafter").exists() and (folder / "regenerated.jsonl").exists()
    return failed_checks(folder)


def weights(folder):
    return load_file(folder / "drafter/model.safetensors")


@pytest.mark.integration
def test_smoke(tmp_path):
    assert strop("draft", smoke=True, out=tmp_path) == 0
    assert statuses(tmp_path) == dict.fromkeys(
        ["finite", "export", "acceptance", "agreement", "lossless", "served", "served_drafts", "served_answers"],
        "passed",
    )


def test_the_folder_and_the_commands_are_those_that_the_engines_read(finished_draft):
    config = json.loads((finished_draft / "drafter/config.json").read_text())
    assert config["architectures"] == ["DFlashDraftModel"] and config["model_type"] == "qwen3"
    assert config["dflash_config"] == {"mask_token_id": 0, "target_layer_ids": [0, 2]}
    assert (config["block_size"], config["num_target_layers"], config["tie_word_embeddings"]) == (4, 4, False)
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
    assert len(weights(finished_draft)) == 25 and weights(finished_draft)["fc.weight"].shape == (128, 256)
    notes = "\n".join(report_of(finished_draft)["commands"].values())
    assert "draft-tokens 4" in notes and '"num_speculative_tokens": 3' in notes
    assert not engine_warnings(SimpleNamespace(model_type="llama"), SimpleNamespace(**config))
    assert "SGLang cannot" in engine_warnings(SimpleNamespace(model_type="qwen2"), SimpleNamespace(**config))[0]


@pytest.mark.parametrize("settings", [{"weights": "dpace"}, {"softmax_tokens": 128, "half_blocks": 0.5}], ids=str)
@pytest.mark.release
def test_a_drafter_learns_answers_that_count_up(draft, tmp_path, settings):
    rows = [{"prompt": [100 + row, 9], "answer": [10 + (row + at) % 8 for at in range(12)]} for row in range(40)]
    data = write_rows(tmp_path / "counting.jsonl", rows)
    folder = draft(data=data, stages="train", rows=None, max_steps=120, lr=3e-3, **settings)
    assert report_of(folder)["metrics"]["acceptance_length_training"] > 3


def test_a_drafter_for_a_target_that_counts_is_right_nearly_always(draft, tmp_path):
    target = save_tiny_model(tmp_path / "target", **NARROW)
    tensors, cycle = load_file(target / "model.safetensors"), torch.arange(10, 18)
    # Its layers add nothing, and its head gives the token after the one that it is shown, round a cycle of eight.
    for name in tensors:
        tensors[name] *= not name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight"))
    tensors["lm_head.weight"][cycle.roll(-1)] = 4 * tensors["model.embed_tokens.weight"][cycle]
    save_file(tensors, target / "model.safetensors")
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": [100 + row, 10 + row % 8]} for row in range(40)])
    settings = {"model": target, "data": data, "taps": 0, "rows": None, "eval_rows": 4, "min_acceptance": 2}
    settings |= {"eval_tokens": 9, "max_new_tokens": 12}
    assert failed(draft("untrained", expect=3, max_steps=1, lr=1e-9, **settings)) == {"acceptance"}
    trained = report_of(draft(max_steps=60, lr=1e-2, **settings))["metrics"]
    assert trained["acceptance_length"] > 3.5  # of 4 at the most
    assert trained["lookup_acceptance_length"] < 1.5  # no answer is long enough to repeat itself


def test_stages_one_at_a_time_give_the_same_drafter(draft, finished_draft):
    folder = draft(stages="prepare")
    assert {row["part"] for row in lines_of(folder / "prompts.jsonl")} == {"train", "validation", "held_out"}
    draft(stages="train", expect=2)
    draft(stages="regenerate", lr=1, taps=1)  # how to train is not settled yet
    draft(stages="evaluate", expect=2)
    assert statuses(draft(stages="train"))["acceptance"] == "skipped"
    assert not (folder / "drafter").exists()
    draft(stages="evaluate", lr=1, expect=2)
    draft(stages="evaluate", eval_tokens=9)
    shutil.rmtree(folder / "checkpoint")
    assert (
        report_of(draft(stages="evaluate"))["outputs"]["regenerated.jsonl"]
        == report_of(finished_draft)["outputs"]["regenerated.jsonl"]
    )
    assert all((tensor - weights(finished_draft)[name]).abs().mean() < 1e-3 for name, tensor in weights(folder).items())


def test_an_interrupted_training_resumes_to_the_same_drafter(draft, finished_draft, monkeypatch):
    steps = signal_at(monkeypatch, Trainer, "step", 3, signal.SIGTERM)
    assert not (draft(expect=143) / "drafter").exists()
    assert report_of(draft())["outputs"] == report_of(finished_draft)["outputs"] and len(steps) == 6


def test_regenerated_answers_can_be_trained_on_again(draft, finished_draft):
    folder = draft(data=finished_draft / "regenerated.jsonl", stages="train,evaluate", cache_states=False)
    assert report_of(folder)["metrics"]["rows"] == 10 and not (folder / "regenerated.jsonl").exists()


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
@pytest.mark.release
def test_two_ranks_take_the_same_steps_as_one(draft, sharding):
    settings = {"stages": "regenerate,train", "batch_size": 3, "max_steps": 4, "recompute": sharding == "fsdp"}
    two, one = draft("two", gpus=2, sharding=sharding, **settings), draft("one", **settings)
    two, one = (weights(folder / "checkpoint") for folder in (two, one))
    assert all((tensor - one[name]).abs().mean() < 1e-5 for name, tensor in two.items())


@pytest.mark.plants("acceptance")
def test_too_little_acceptance_fails_and_can_be_evaluated_again(draft):
    assert failed(draft(min_acceptance=3.9, expect=3)) == {"acceptance"}
    assert not (draft(stages="train") / "drafter").exists()
    assert (draft() / "drafter/config.json").exists()
    assert failed(draft(min_acceptance=3.8, expect=3)) == {"acceptance"}


@pytest.mark.plants("finite")
def test_a_ruinous_rate_fails(draft, monkeypatch):
    monkeypatch.setattr("jobs.draft.loss.token_losses", lambda hidden, *_: hidden.sum(1) * torch.nan)
    assert failed(draft(expect=3)) == {"finite"}


@pytest.mark.plants("agreement")
def test_labels_that_leak_into_training_are_caught_by_real_decoding(draft, monkeypatch):
    monkeypatch.setattr("jobs.draft.verify.rounds_needed", lambda _, blocks, *__: len(blocks.tokens) // 3)
    monkeypatch.setattr("jobs.draft.loss.rounds_needed", lambda _, blocks, *__: len(blocks.tokens) // 3)
    assert failed(draft(expect=3)) == {"agreement"}


@pytest.mark.plants("export")
def test_an_export_that_is_not_the_trained_drafter_fails(draft, monkeypatch):
    forward = BlockLoss.forward
    monkeypatch.setattr(BlockLoss, "forward", lambda self, blocks: forward(self, blocks) / 2)
    assert failed(draft(expect=3)) == {"export"}


@pytest.mark.plants("lossless")
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_verifier_that_accepts_wrong_tokens_fails_whether_or_not_fp32_fits(draft, monkeypatch, dtype):
    monkeypatch.setattr("jobs.draft.verify.room_for_target", lambda *_: 0 if dtype == "bf16" else 2**40)
    verify = speculative.verify
    monkeypatch.setattr(speculative, "verify", lambda tokens, *more: tokens[:1].tolist() or verify(tokens, *more))
    assert "lossless" in failed(draft(expect=3, dtype=dtype))


def test_a_trained_drafter_with_a_damaged_byte_is_exported_again(draft, finished_draft):
    flip_a_byte(draft(stages="regenerate,train") / "checkpoint/drafter/model.safetensors")
    exported = weights(draft())
    assert all((tensor - exported[name]).abs().max() < 1e-3 for name, tensor in weights(finished_draft).items())


def test_anyones_drafter_is_evaluated(draft, finished_draft):
    folder = draft(drafter=finished_draft / "drafter", stages="evaluate", taps=None, block_size=None)
    assert (
        report_of(folder)["metrics"]["acceptance_length"] == report_of(finished_draft)["metrics"]["acceptance_length"]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_target_layers": 30}, "Name the drafter's target"),
        ({"dflash_config": {"mask_token_id": 512, "target_layer_ids": [0, 2]}}, "one of the 512 tokens"),
        ({"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 3]}}, "from 0 to 2"),
        ({"dflash_config": {"mask_token_id": 0, "selector_rank": 256}}, "selector_rank"),
        ({"architectures": ["LlamaForCausalLM"]}, "DFlashDraftModel"),
        ({"head_dim": "wide"}, "not a drafter's config"),
        ({}, "lacks fc.weight"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(draft, finished_draft, tmp_path, capsys, change, message):
    folder = shutil.copytree(finished_draft / "drafter", tmp_path / "changed")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    tensors = weights(finished_draft)
    tensors["model.fc.weight"] = tensors.pop("fc.weight")
    save_file(tensors, folder / "model.safetensors")
    assert not draft(drafter=folder, stages="evaluate", expect=2).exists()
    assert message in capsys.readouterr().err


def test_a_dry_run_estimates_and_loads_nothing(draft, monkeypatch):
    monkeypatch.setattr("jobs.draft.target.load_model", None)
    report = report_of(draft(dry_run=True))
    assert report["status"] == "dry-run" and report["metrics"]["rows"] == 135 and report["metrics"]["state_bytes"] > 0
