import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shared.model.loading import load_model
from shared.model.tiny import save_tiny_model
from tests.helpers import NARROW, QUICK_LIVE, in_release, strop


@pytest.fixture
def folder(narrow_model, tmp_path):
    return shutil.copytree(narrow_model(), tmp_path / "model")


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def assert_every_job_refuses(folder, cause, capsys):
    for job in ("qat", "sft", "draft", "live", "bench"):
        assert strop(job, model=folder, dry_run=True, **{"qat": {"layers": 0}, "live": QUICK_LIVE}.get(job, {})) == 2
        assert cause in capsys.readouterr().err, job


def test_an_adapter_is_refused_by_name(folder, capsys):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    assert_every_job_refuses(folder, "adapter for owner/base", capsys)


@pytest.mark.parametrize("method", ["awq", *in_release("gptq", "modelopt")])
def test_quantised_weights_that_cannot_run_are_refused(folder, capsys, draft, method):
    edit_config(folder, quantization_config={"quant_method": method, "bits": 4})
    assert_every_job_refuses(folder, "quantised", capsys)
    draft(model=folder, taps=0, stages="prepare")


def store_in_fp8(folder):
    """Returns the weights that the new files stand for."""
    weights, stored = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if "_proj" in name]:
        blocks = weights[name].unflatten(0, (-1, 16)).unflatten(2, (-1, 16))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        stored |= {name: codes.view(weights[name].shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
        weights[name] = (codes.float() * scales).view(weights[name].shape)
    save_file(weights | stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return weights


@pytest.mark.parametrize("rank", [0, *in_release(2)])
def test_sft_trains_fp8_weights_and_saves_plain_ones(folder, sft, rank):
    expected = store_in_fp8(folder)
    torch.testing.assert_close(dict(load_model(folder, False).state_dict()), expected)
    saved = sft(model=folder, lora_rank=rank, max_steps=2) / "model"
    assert load_file(saved / "model.safetensors").keys() == expected.keys()
    assert "quantization_config" not in (saved / "config.json").read_text()


@pytest.mark.release
@pytest.mark.parametrize("rank", [0, 2])
def test_sft_trains_mxfp4_experts(tmp_path, sft, rank):
    folder = save_tiny_model(tmp_path / "model", "gpt_oss", num_local_experts=2, num_experts_per_tok=1, **NARROW)
    weights = {name: each.bfloat16() for name, each in load_file(folder / "model.safetensors").items()}
    names = set(weights)
    for name in [name for name in names if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"}, dtype="bfloat16")
    saved = sft(model=folder, lora_rank=rank, max_steps=2, batch_size=2, lr=3e-3) / "model"
    assert load_file(saved / "model.safetensors").keys() == names


@pytest.mark.release
def test_draft_and_bench_run_fp8_weights(folder, draft, bench):
    store_in_fp8(folder)
    draft("draft", model=folder, taps=0)
    bench("bench", model=folder)


@pytest.mark.parametrize("rank", [2, *in_release(0)])
def test_sft_keeps_a_head_that_the_config_calls_tied(folder, sft, rank):
    edit_config(folder, tie_word_embeddings=True)
    saved = sft(model=folder, lora_rank=rank, max_steps=2) / "model"
    before, after = (load_file(each / "model.safetensors")["lm_head.weight"] for each in (folder, saved))
    torch.testing.assert_close(after, before, atol=0.005, rtol=0)
    assert json.loads((saved / "config.json").read_text())["tie_word_embeddings"] is False


def test_no_load_asks_the_hub_for_kernels(sft, monkeypatch):
    """In transformers 5.27, that is the default on a GPU."""
    asked, load = [], transformers.PreTrainedModel.from_pretrained.__func__

    def watched(kind, *arguments, **options):
        asked.append(options.get("use_kernels"))
        return load(kind, *arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(watched))
    sft(max_steps=1)
    assert set(asked) == {False}
