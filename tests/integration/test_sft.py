"""sft with the real tokenizers, public data sets and the real model, against TRL, and in vLLM."""

import shlex

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.sft_peers import dpo_trainer
from jobs.sft.model import untrained_tokens
from shared.engines.client import Client
from shared.engines.install import install
from shared.engines.server import start_engine
from shared.engines.settings import EngineSettings
from shared.model.loading import load_model, open_model
from tests.helpers import report_of, statuses, strop
from tests.jobs.sft.test_dpo import ROWS, save_two, step_of

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "rows", "settings", "ending"),
    [
        ("instruct/alpaca_en_demo.json", 999, {"model": BASE}, "<|endoftext|>⟧"),
        ("instruct/gpteacher_codegen.json", 4535, {"model": BASE}, "<|endoftext|>⟧"),
        ("instruct/self_instruct_seed_tasks.jsonl", 175, {}, "<|im_end|>⟧"),
        ("chat/sharegpt_fastchat_identity.json", 500, {}, "<|im_end|>⟧"),
        ("chat/openai_gsm8k_chat_train.jsonl", 449, {}, "<|im_end|>⟧"),
        ("chat/sharegpt_glaive_toolcall_en.json", 300, {"template": "tools"}, "<|im_end|>⟧"),
        ("chat/openai_retail_agent_40.jsonl", 40, {"template": "tools", "max_length": 8192}, "<|im_end|>⟧"),
    ],
)
@pytest.mark.release
def test_public_data_sets_are_marked_up_to_their_terminator(test_data, tmp_path, name, rows, settings, ending):
    assert strop("sft", data=test_data / "data" / name, dry_run=True, out=tmp_path, **settings) == 0
    report = report_of(tmp_path)
    assert report["metrics"]["rows"] == rows and report["metrics"]["rows_dropped"] < 0.15 * rows
    assert all(row.endswith(ending) and not row.startswith("⟦") for [row] in report["tables"][0]["rows"])


@pytest.mark.parametrize("name", ["sharegpt_glaive_toolcall_en.json", "openai_retail_agent_40.jsonl"])
def test_smollm2s_template_is_refused_for_tool_calls(test_data, capsys, name):
    assert strop("sft", model=INSTRUCT, data=test_data / "data/chat" / name, dry_run=True) == 2
    assert "--template tools" in capsys.readouterr().err


def test_the_real_model_is_tuned_and_reloads_in_transformers(tmp_path):
    assert strop("sft", out=tmp_path, max_steps=2, batch_size=4, eval_rows=2, samples=1, sample_tokens=8) == 0
    assert set(statuses(tmp_path).values()) == {"passed"}
    metrics = report_of(tmp_path)["metrics"]
    assert metrics["eval_loss_after"] < metrics["eval_loss_before"] - 0.05


@pytest.mark.release
def test_the_default_run_teaches_the_samples_form_of_answer(tmp_path):
    assert strop("sft", out=tmp_path, samples=4, sample_tokens=64) == 0
    report = report_of(tmp_path)
    assert set(statuses(tmp_path).values()) == {"passed"}
    answers = next(table for table in report["tables"] if "Greedy answers" in table["title"])["rows"]
    assert sum(after.startswith("In short:") for *_, after in answers) >= 3
    assert not any(before.startswith("In short:") for *_, before, _ in answers)


@pytest.mark.parametrize(("name", "untrained"), [(BASE, [1, 2]), (INSTRUCT, [])])
def test_chat_tokens_get_a_new_start_in_the_base_model_alone(name, untrained):
    source = open_model(name)
    source.weight_files()
    assert (
        untrained_tokens(load_model(source.folder, False), source.tokenizer.added_tokens_decoder, [0, 1, 2])
        == untrained
    )


def test_dpos_loss_and_gradients_are_trls(oracles, tmp_path):
    import trl

    folders = save_two(tmp_path, "llama")
    model, reference = map(AutoModelForCausalLM.from_pretrained, folders)
    rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), row, strict=True)) for row in ROWS]
    config = trl.DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to="none")
    parts = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": AutoTokenizer.from_pretrained(folders[1]),
    }
    trainer = dpo_trainer(model=model, ref_model=reference, args=config, **parts)
    wanted = trainer.compute_loss(model.train(), trainer.data_collator(rows))
    wanted.backward()
    loss, gradients = step_of(*folders, beta=0.3)
    torch.testing.assert_close(loss, wanted.detach())
    torch.testing.assert_close(gradients, {name: x.grad for name, x in model.named_parameters()}, atol=1e-5, rtol=1e-4)


@pytest.mark.release
def test_vllm_serves_an_adapter_alone_by_the_reports_command(sft, tiny_model, tmp_path):
    install("vllm", on_gpu=False)
    folder, ids = sft(model=tiny_model(), lora_rank=4, lr=1e-2, merge=False), [1, 50, 2, 9, 77, 300]
    _, _, base, *arguments = shlex.split(report_of(folder)["commands"]["Serve it"])
    with start_engine("vllm", open_model(base), "cpu", EngineSettings(), tmp_path / "log", arguments) as server:
        request = {"model": "tuned", "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
        reply = Client(server.url, server.key_file.read_text()).post("/v1/completions", request)
    served = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)])
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "adapter")

    def distance():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        return (logprobs - served).abs().max()

    assert distance() < 0.05
    with model.disable_adapter():
        assert distance() > 0.3
