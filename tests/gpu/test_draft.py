import pytest
import torch

from tests.helpers import lines_of, statuses


def losses(folder):
    return [entry["loss"] for entry in lines_of(folder / "metrics.jsonl") if entry["stage"] == "train"]


@pytest.mark.parametrize("weights", ["gamma", "dpace"])
def test_flex_attention_trains_as_sdpa_does_on_the_cpu(draft, weights):
    on_gpu = draft("gpu", device="cuda", weights=weights)
    assert losses(on_gpu) == pytest.approx(losses(draft("cpu", weights=weights)), rel=0.01)


def test_bf16_passes_every_check(draft):
    assert set(statuses(draft(device="cuda", dtype="bf16", softmax_tokens=64, eval_rows=8)).values()) == {"passed"}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_gpus_train_as_one(draft, sharding):
    two = draft("two", device="cuda", gpus=2, sharding=sharding)
    assert losses(two) == pytest.approx(losses(draft("one", device="cuda")), rel=0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_target_is_spread_over_two_gpus(draft):
    assert set(statuses(draft(device="cuda", tp=2, max_steps=2)).values()) == {"passed"}
