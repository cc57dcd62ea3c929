import pytest
import torch

from shared.engines.install import find_python
from tests.helpers import lines_of, not_passed


def losses(folder):
    return [entry["loss"] for entry in lines_of(folder / "metrics.jsonl") if entry["stage"] == "train"]


@pytest.mark.parametrize("weights", ["gamma", "dpace"])
def test_flex_attention_trains_as_sdpa_does_on_the_cpu(draft, weights):
    on_gpu = draft("gpu", device="cuda", weights=weights)
    assert losses(on_gpu) == pytest.approx(losses(draft("cpu", weights=weights)), rel=0.01)


def test_bf16_passes_every_check(draft):
    assert not_passed(draft(device="cuda", dtype="bf16", softmax_tokens=64, eval_rows=8)) == {"served"}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_gpus_train_as_one(draft, sharding):
    two = draft("two", device="cuda", gpus=2, sharding=sharding)
    assert losses(two) == pytest.approx(losses(draft("one", device="cuda")), rel=0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_target_is_spread_over_two_gpus(draft):
    assert not_passed(draft(device="cuda", tp=2, max_steps=2)) == {"served"}


def test_dflash2_distils_as_on_the_cpu(draft):
    settings = {"method": "dflash2", "distil": 0.5}
    assert losses(draft("gpu", device="cuda", **settings)) == pytest.approx(losses(draft("cpu", **settings)), rel=0.01)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("method", ["dflash", "dflash2"])
def test_an_installed_engine_decodes_it_in_our_rounds(draft, engine, method):
    if not find_python(engine, on_gpu=True):
        pytest.skip(f"{engine} is not installed for a GPU")
    folder = draft(device="cuda", dtype="bf16", method=method, serve_with=engine, rows=64, max_steps=150, eval_rows=8)
    assert not not_passed(folder)
