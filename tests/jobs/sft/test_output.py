import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from jobs.sft.model import InitialModel
from shared.model.tiny import save_tiny_model
from shared.training.loop import Trainer
from tests.helpers import failed_checks, in_release, lines_of, logged, planting, report_of, statuses, strop, write_rows

SHORT_ANSWERS = [{"prompt": f"Is {number} a number?", "answer": "It is."} for number in range(40)]


@pytest.fixture
def short_answers(tmp_path):
    return write_rows(tmp_path / "short.jsonl", SHORT_ANSWERS)


def chat(folder):
    """As a user would: with nothing but what the folder says."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Is 77 a number?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("name", ["tied", *in_release("qwen3", "qwen35")])
def test_the_saved_model_answers_and_stops(sft, tiny_model, short_answers, name):
    folder = sft(
        model=tiny_model(name), data=short_answers, max_steps=20, samples=3, sample_tokens=12, min_stop_share=1
    )
    assert chat(folder / "model") == "It is.<|im_end|>"
    metrics = report_of(folder)["metrics"]
    assert (metrics["stopped_before"], metrics["stopped_after"]) == (0, 3)
    assert metrics["eval_loss_after"] < 0.1 * metrics["eval_loss_before"] and metrics["trained_tokens_per_second"] > 0
    assert set(statuses(folder).values()) == {"passed"}
    assert not list(folder.glob("checkpoint/*.safetensors"))


@pytest.mark.parametrize(("tied", "rank"), [*in_release((False, 0), (False, 16)), (True, 16)])
def test_chat_tokens_that_a_base_model_never_learnt_are_trained_and_become_its_stop(
    sft, tmp_path, short_answers, tied, rank
):
    base = save_tiny_model(tmp_path / "base", eos_token_id=0, tie_word_embeddings=tied)
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(base)
    weights = load_file(base / "model.safetensors")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name][1:3] = 0
    save_file(weights, base / "model.safetensors")
    folder = sft(model=base, data=short_answers, max_steps=40, lora_rank=rank, lr=3e-3)
    assert chat(folder / "model") == "It is.<|im_end|>"
    assert json.loads((folder / "model/generation_config.json").read_text())["eos_token_id"] == [2, 0]
    assert AutoTokenizer.from_pretrained(folder / "model").eos_token == "<|im_end|>"
    if rank:
        assert_adapter_gives_the_merged_model(base, folder)


def assert_adapter_gives_the_merged_model(base, folder):
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "adapter")
    merged, ids = AutoModelForCausalLM.from_pretrained(folder / "model"), torch.tensor([[1, 50, 2, 9]])
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_lora_changes_only_linear_layers_and_keeps_the_adapter(sft, narrow_model, name):
    folder = sft(model=narrow_model(name), lora_rank=4, lora_dropout=0.1, recompute=True)
    assert_adapter_gives_the_merged_model(narrow_model(name), folder)
    before, after = (load_file(path / "model.safetensors") for path in (narrow_model(name), folder / "model"))
    assert all(torch.equal(before[key], after[key]) != ("_proj" in key) for key in before)
    assert set(report_of(folder)["outputs"]) == {"model", "adapter"}


@pytest.mark.parametrize("rank", [0, 4])
def test_bf16_compute_keeps_fp32_master_weights(sft, narrow_model, tmp_path, rank):
    shutil.copytree(narrow_model(), tmp_path / "half")
    AutoModelForCausalLM.from_pretrained(narrow_model(), dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    settings = {"model": tmp_path / "half", "dtype": "bf16", "lora_rank": rank}
    assert {each.dtype for each in load_file(sft("auto", **settings) / "model/model.safetensors").values()} == {
        torch.bfloat16
    }
    # Steps this small would vanish in bf16 weights.
    folder = sft(**settings, save_dtype="fp32", lr=2e-5)
    before, after = (load_file(path / "model.safetensors") for path in (tmp_path / "half", folder / "model"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert (before[name].float() != after[name]).float().mean() > 0.99


def test_validation_rows_choose_the_step_and_held_out_rows_change_nothing(sft, tmp_path):
    # Each row has an ending of its own, so the validation loss falls with the common start and rises again.
    rows = [{"prompt": [3 + n], "answer": [100, 101, 200 + n]} for n in range(24)]
    settings = {"data": write_rows(tmp_path / "a.jsonl", rows), "max_steps": 30, "eval_every": 2, "lr": 1e-2}
    first, second = (
        sft(name, eval_data=write_rows(tmp_path / f"{name}.jsonl", [{"prompt": [50], "answer": answer}]), **settings)
        for name, answer in [("first", [100, 101]), ("second", [100, 101, 100])]
    )
    losses = {each["step"]: each["loss"] for each in lines_of(first / "metrics.jsonl") if each["stage"] == "eval"}
    metrics = report_of(first)["metrics"]
    assert metrics["best_step"] == min(losses, key=losses.get) < 30
    assert [metrics[f"{part}_examples"] for part in ("training", "validation", "held_out")] == [23, 1, 1]
    assert report_of(first)["outputs"] == report_of(second)["outputs"]


def test_data_that_cannot_spare_validation_rows_keeps_the_last_step(sft, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": [3 + n], "answer": [100, 101, 102]} for n in range(12)])
    held_out = write_rows(tmp_path / "b.jsonl", [{"prompt": [50], "answer": [100, 101, 200]}])
    folder = sft(data=data, eval_data=held_out, max_steps=20, eval_every=1, lr=1e-2)
    losses, metrics = [loss for loss, _ in logged(folder, "eval")], report_of(folder)["metrics"]
    assert min(losses) < losses[-1] - 0.01 and metrics["eval_loss_after"] == pytest.approx(losses[-1], rel=1e-4)
    assert metrics["training_examples"] == 12


@pytest.mark.plants("stops")
def test_a_model_that_has_unlearnt_to_stop_fails_and_one_with_longer_answers_does_not(sft, short_answers, tmp_path):
    stopping = sft("stopping", data=short_answers, max_steps=20, lr=1e-2) / "model"
    longer = [row | {"answer": "Yes, and here are two more: 17 or 42."} for row in SHORT_ANSWERS]
    settings = {"model": stopping, "max_steps": 30, "lr": 1e-2, "samples": 2, "sample_tokens": 8}
    folder = sft("longer", data=write_rows(tmp_path / "longer.jsonl", longer), **settings)
    assert report_of(folder)["metrics"]["stopped_after"] == 0 and statuses(folder)["stops"] == "passed"
    (tmp_path / "endless.txt").write_text("".join(f"{n} {'and so on ' * 110}\n\n" for n in range(12)))
    assert failed_checks(sft("endless", expect=3, data=tmp_path / "endless.txt", max_length=64, **settings)) == {
        "stops"
    }


@pytest.mark.plots
def test_smoke_needs_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    assert strop("sft", smoke=True, out=tmp_path) == strop("sft", smoke=True, out=tmp_path) == 0
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("check", "settings"),
    [
        planting("eval_loss", {"lr": 1}),
        planting("eval_loss", {"lr": 1e-30}),
        planting("updated", {"lr": 1e-30, "lora_rank": 2}),
        planting("stops", {"max_steps": 1, "samples": 2, "sample_tokens": 2, "min_stop_share": 0.5}),
    ],
)
def test_bad_training_fails_its_check(sft, check, settings):
    folder = sft(expect=3, **settings)
    assert statuses(folder)[check] == "failed" and not (folder / "model").exists()


@pytest.mark.plants("finite")
def test_a_loss_that_is_not_finite_ends_the_run_at_once(sft, monkeypatch):
    monkeypatch.setattr("jobs.sft.loss.cross_entropy", lambda hidden, *_: hidden.sum() * float("nan"))
    folder = sft(expect=3, max_steps=1000)
    assert statuses(folder) == {"finite": "failed"} and report_of(folder)["metrics"]["steps"] == 1


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        planting("reload", lambda saved, base: shutil.copy(base / "model.safetensors", saved)),
        planting("reload", lambda saved, _: (saved / "model.safetensors").write_bytes(b"cut")),
        planting("stop_tokens", lambda saved, _: (saved / "generation_config.json").write_text('{"eos_token_id": 5}')),
        planting("template", lambda saved, _: (saved / "chat_template.jinja").write_text("")),
        planting("template", lambda saved, base: shutil.copy(base / "chat_template.jinja", saved)),
    ],
    ids=["untrained weights", "cut-off weights", "old stop token", "no template", "old template"],
)
def test_a_faulty_export_fails_its_check(sft, narrow_model, monkeypatch, check, fault):
    export = InitialModel.export

    def faulty(*arguments):
        outputs = export(*arguments)
        fault(outputs[0]["model"], narrow_model())
        return outputs

    monkeypatch.setattr(InitialModel, "export", faulty)
    folder = sft(expect=3, template="alpaca")
    assert statuses(folder)[check] == "failed" and not (folder / "model").exists()


def test_a_run_that_diverges_late_keeps_its_best_state(sft, monkeypatch):
    step = Trainer.step

    def diverging_step(self, rows, lr, next_rows):
        return step(self, rows, lr, next_rows) * (math.nan if lr < 4e-4 else 1)

    monkeypatch.setattr(Trainer, "step", diverging_step)
    folder = sft(expect=3, eval_every=1)
    assert statuses(folder)["finite"] == "failed" and statuses(folder)["reload"] == "passed"
    assert (folder / "checkpoint/candidate-model/model.safetensors").exists()


def test_a_failed_run_is_judged_again_without_training_when_only_the_judging_changes(sft, short_answers, monkeypatch):
    settings = {"data": short_answers, "max_steps": 20, "samples": 2, "min_stop_share": 1}
    sft(expect=3, sample_tokens=1, **settings)
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("it trained again"))
    sft(sample_tokens=12, **settings)
    sft(expect=2, sample_tokens=13, **settings)


def test_a_generation_config_that_transformers_loads_and_will_not_save(sft, narrow_model, tmp_path):
    model = shutil.copytree(narrow_model(), tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 2}')
    assert json.loads((sft(model=model) / "model/generation_config.json").read_text())["temperature"] == 0.6


def test_answers_end_with_the_context_of_a_model_with_learnt_positions(sft, tmp_path, short_answers):
    model = save_tiny_model(tmp_path / "gpt2", "gpt2", max_position_embeddings=48)
    assert report_of(sft(model=model, data=short_answers, samples=2))["metrics"]["samples"] == 2


@pytest.mark.release
def test_a_vision_tower_is_carried_along_untrained(sft, tiny_model, tmp_path):
    text = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    vision = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "image_size": 32}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "gemma")
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path / "gemma")
    folder = sft(model=tmp_path / "gemma", gpus=2)
    before, after = (load_file(path / "model.safetensors") for path in (tmp_path / "gemma", folder / "model"))
    assert all(torch.equal(before[key], after[key]) != ("language_model" in key) for key in before)


@pytest.mark.parametrize("settings", [{"lr": 1e-5}, {"lr": 3e-5, "lora_rank": 8}], ids=["full", "LoRA"])
def test_steps_smaller_than_bf16s_spacing_survive_the_export(sft, narrow_model, tmp_path, settings):
    base = shutil.copytree(narrow_model(), tmp_path / "narrow")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    metrics = report_of(sft(model=base, **settings))["metrics"]
    learnt, kept = (metrics["eval_loss_before"] - metrics[f"eval_loss_{when}"] for when in ("trained", "after"))
    assert kept == pytest.approx(learnt, rel=0.25)
