import pytest
import torch

from shared.model.tiny import save_tiny_model
from tests.helpers import report_of


def losses(folder):
    return [report_of(folder)["metrics"][f"eval_loss_{when}"] for when in ("before", "after")]


@pytest.mark.parametrize("name", ["tied", "qwen3", "qwen35"])
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 2e-2)])
def test_the_gpu_trains_as_the_cpu_does(sft, tiny_model, name, rank, dtype, tolerance):
    settings = {"model": tiny_model(name), "lora_rank": rank, "samples": 2, "sample_tokens": 4}
    on_gpu = sft("gpu", device="cuda", dtype=dtype, **settings)
    assert losses(on_gpu) == pytest.approx(losses(sft("cpu", **settings)), rel=tolerance)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {}),
        ("mixtral", {"lora_rank": 4}),
        ("qwen35", {"loss": "dpo", "lr": 1e-4}),
        ("llama", {"lora_rank": 4, "load_in": "4bit"}),
        ("llama", {"lora_rank": 4, "load_in": "8bit", "merge": False}),
    ],
)
def test_further_families_and_modes(sft, narrow_model, name, settings):
    if "load_in" in settings:
        pytest.importorskip("bitsandbytes")
    settings = settings | {"model": narrow_model(name), "eval_rows": 3}
    on_gpu = sft("gpu", device="cuda", dtype="bf16", **settings)
    assert losses(on_gpu) == pytest.approx(losses(sft("cpu", **settings)), rel=5e-2)


def test_tokens_get_a_new_start_in_a_model_that_is_loaded_onto_the_gpu(sft, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("jobs.sft.model.untrained_tokens", lambda *_: [1])
    folder = sft(device="cuda", dtype="bf16", load_in="4bit", lora_rank=4, eval_rows=3)
    assert '"embed_tokens"' in (folder / "adapter/adapter_config.json").read_text()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_gpus_train_as_one_does(sft, sharding):
    settings = {"device": "cuda", "dtype": "bf16"}
    assert losses(sft("two", gpus=2, sharding=sharding, **settings)) == pytest.approx(losses(sft(**settings)), rel=2e-2)


def test_the_memory_estimate_holds(sft, tmp_path):
    model = save_tiny_model(tmp_path / "model", hidden_size=2048, intermediate_size=8192, num_hidden_layers=8)
    settings = {"model": model, "device": "cuda", "dtype": "bf16", "lr": 1e-5, "batch_size": 64}
    torch.cuda.reset_peak_memory_stats()
    sft(**settings)
    estimate = report_of(sft("dry", dry_run=True, **settings))["metrics"]["memory_bytes"]
    assert estimate / 3 < torch.cuda.max_memory_allocated() < estimate
