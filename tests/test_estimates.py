"""--dry-run's estimates: for the large recipes from a config alone, against limits, and against measured runs."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml

from benchmarks.gpu_parts import QWEN3_8B, QWEN35_27B
from benchmarks.peak import measure
from jobs.live.estimate import least_engine_bytes
from shared.config.settings import JobSettings
from shared.data.sources import SAMPLES
from shared.model.devices import Compute
from shared.model.needs import check_needs
from shared.model.tiny import save_tiny_model
from shared.run.report import Report
from tests.helpers import (
    QUICK_BENCH,
    QUICK_DRAFT,
    QUICK_LIVE,
    QUICK_QAT,
    QUICK_SFT,
    ROOT,
    failed_checks,
    flags,
    report_of,
    strop,
    token_rows,
    write_rows,
)
from tests.servers import FaultyEngine, serving

JOBS = ("sft", "qat", "draft", "live", "bench", "eval")
KIMI_K2 = {
    "model_type": "deepseek_v3",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "compressed-tensors"},
}
# Of each recipe for GPUs: its model, and in GB the least that it can need, what it has on each GPU, and its download.
RECIPES = {
    "sft/lora-8b": (QWEN3_8B, 2 * 8.2, 40, 17),  # the frozen weights in bf16
    "sft/qlora-27b": (QWEN35_27B, 24.3 / 2 + 2 * 2.5, 24, 55),  # the linear layers in 4 bits, and both tables
    "sft/fsdp-8b": (QWEN3_8B, 16 * 8.2 / 8, 40, 17),  # weights, gradients and moments in fp32, over eight GPUs
    "draft/qwen3-8b": (QWEN3_8B, 2 * 8.2 + 16 * 1.0, 80, 17),  # the target, and the drafter in training
    "draft/kimi-k2-8xmi300x": (KIMI_K2, 4.7, 0.2 * 192, 600),  # the embedding and the head, beside SGLang
    "bench/8k": (QWEN3_8B, 2 * 8.2 + 19, 80, 17),  # the weights and the largest dense cache
    "qat/bonsai-27b": (QWEN35_27B, 32 * 0.37, 80, 62),  # one block in training
    "qat/qwen-27b": (QWEN35_27B, 4 * 4 * 0.3, 80, 55),  # four second moments of the widest input
    "live/qwen3.5-27b": (QWEN35_27B, 54 + 11, 0.6 * 180, 55),  # gradients and the optimiser, beside vLLM
}


def test_every_recipe_is_for_a_small_model_or_is_sized_here():
    recipes = {f"{path.parts[-3]}/{path.stem}": path.read_text() for path in ROOT.glob("jobs/*/recipes/*.yaml")}
    assert {name for name, text in recipes.items() if "GPU" in text or "MI300X" in text} == RECIPES.keys()


def dry_run(folder, job, settings, config):
    transformers.AutoConfig.for_model(**config).save_pretrained(folder / "model")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    place = {"config": folder / "recipe.yaml", "model": folder / "model", "out": folder / "run"}
    assert strop(job, **place, device="cpu", dry_run=True) == 0
    return report_of(folder / "run")["metrics"]


QWEN3_14B = QWEN3_8B | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
}
QWEN3_32B = QWEN3_14B | {"intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}


@pytest.mark.parametrize(
    ("card", "fits", "too_large"), [(80e9, QWEN3_14B, QWEN35_27B), (141e9, QWEN35_27B, QWEN3_32B)], ids=["80", "141"]
)
@pytest.mark.integration
def test_the_largest_model_that_live_trains_beside_its_engine(tmp_path, card, fits, too_large):
    def needs(name, config):
        metrics = dry_run(tmp_path / name, "live", {}, config)
        print(name, metrics["gpu_memory_bytes"], least_engine_bytes(metrics["weight_bytes"]))
        return metrics["gpu_memory_bytes"] + least_engine_bytes(metrics["weight_bytes"])

    assert needs("fits", fits) < card < needs("too large", too_large)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.integration
def test_a_large_recipe_fits_its_gpu_its_pod_and_its_claim(tmp_path, monkeypatch, name):
    monkeypatch.setattr("jobs.draft.job.require_python", lambda *_: None)
    (job, recipe), (config, least, card, download) = name.split("/"), RECIPES[name]
    text = (ROOT / f"jobs/{job}/recipes/{recipe}.yaml").read_text()
    metrics = dry_run(
        tmp_path, job, {key: value for key, value in yaml.safe_load(text).items() if key != "data"}, config
    )
    assert least < metrics["gpu_memory_bytes"] / 1e9 < card
    [pod] = re.findall(r"limits: .*memory: (\d+)Gi", (ROOT / "k8s/base/every-job.yaml").read_text())
    assert metrics["host_bytes"] < int(pod) * 2**30
    claim = re.search(r"(?:claim of|storage:) (\d+)Gi", text + (ROOT / "k8s/base/storage.yaml").read_text())
    assert 0.85 * download * 1e9 < metrics["download_bytes"] <= metrics["gpu_disk_bytes"]
    assert metrics["gpu_disk_bytes"] - metrics["download_bytes"] + download * 1e9 < int(claim[1]) * 2**30


@pytest.mark.parametrize("job", ["sft", *(pytest.param(job, marks=pytest.mark.integration) for job in JOBS[1:])])
def test_a_config_alone_is_sized_on_the_users_own_text(tmp_path, job):
    sample = {"bench": "calibration.jsonl", "eval": "sums.jsonl"}.get(job, "conversations.jsonl")
    settings = {"data": str(SAMPLES / sample)} | ({"length": 1024, "prefix_lengths": [512]} if job == "bench" else {})
    metrics = dry_run(tmp_path, job, settings, QWEN3_8B)
    assert metrics["download_bytes"] == pytest.approx(2 * 8.19e9, rel=0.01) and metrics["gpu_memory_bytes"] > 2e9
    assert metrics["gpu_disk_bytes"] >= metrics["download_bytes"]
    assert 0 < metrics["gpu_hours"][0] < metrics["gpu_hours"][1] < metrics["hours"][1]


def test_disk_and_time_grow_with_the_tokens(sft, tmp_path):
    data = [write_rows(tmp_path / f"{rows}.jsonl", token_rows(rows)) for rows in (100, 2000)]
    few, many = (report_of(sft(x.stem, data=x, dry_run=True, max_steps=None, epochs=1000))["metrics"] for x in data)
    assert many["disk_bytes"] - few["disk_bytes"] > 1900 * 20 * 5 and many["hours"][1] > 3 * few["hours"][1]
    assert few["download_bytes"] == 0


@pytest.mark.plants("fits_memory")
def test_a_pod_whose_limit_is_too_low_fails_the_dry_run(sft, monkeypatch):
    monkeypatch.setenv("STROP_MEMORY_LIMIT", str(4 * 2**30))
    assert not failed_checks(sft("cpu", dry_run=True))
    assert failed_checks(sft("gpu", expect=3, dry_run=True, for_gpu=True)) == {"fits_memory"}


@pytest.mark.plants("fits_disk")
def test_and_so_does_a_full_claim_where_a_laptop_gets_a_note(sft, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "This machine is too small" in str(report_of(sft("laptop", dry_run=True))["notes"])
    monkeypatch.setenv("STROP_MEMORY_LIMIT", str(96 * 2**30))
    assert failed_checks(sft("pod", expect=3, dry_run=True)) == {"fits_disk"}


@pytest.mark.plants("fits_gpu")
def test_and_a_gpu_that_is_too_small(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=24e9))
    report = Report({"memory_bytes": 25e9, "host_bytes": 0, "gpu_disk_bytes": 0, "download_bytes": 0})
    check_needs(report, JobSettings(), Compute(torch.device("cuda"), torch.bfloat16))
    assert [check.name for check in report.checks if check.status == "failed"] == ["fits_gpu"]


def test_benchs_gate_fits_27b_on_one_gpu(tmp_path):
    config = QWEN3_8B | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 56}
    assert 2 * 27e9 < dry_run(tmp_path, "bench", {}, config)["gpu_memory_bytes"] < 70e9


# Of 60 million weights or more, so that they count for more than the libraries.
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 16}
# No estimate was fitted to this one, and none may be: if one fails on it, mend that and test on a new shape.
UNSEEN = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 10, "num_attention_heads": 12}
UNSEEN |= {"model_type": "qwen3", "num_key_value_heads": 4, "vocab_size": 20480, "tie_word_embeddings": True}


def save_in_bf16(folder, sizes):
    """Like a real checkpoint. Weights that need no conversion stay mapped, and `measure` leaves those out."""
    save_tiny_model(folder, initializer_range=0.02, **sizes)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_in_bf16(tmp_path_factory.mktemp("model"), WIDE)


@pytest.fixture(scope="module")
def unseen_model(tmp_path_factory):
    return save_in_bf16(tmp_path_factory.mktemp("unseen"), UNSEEN)


def assert_estimate_holds(job, folder, **settings):
    assert strop(job, **settings, dry_run=True, out=folder / "dry") == 0
    estimate = report_of(folder / "dry")["metrics"]["memory_bytes"]
    _, peak = measure([job, *flags(**settings, out=folder / "run")])
    print(f"{job}: estimated {estimate:,} bytes, measured {peak:,}")
    assert 0.9 * peak < estimate < 1.6 * peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("sft", QUICK_SFT | {"max_steps": 2, "batch_size": 2, "lr": 1e-5, "eval_rows": 1}),
        ("draft", QUICK_DRAFT | {"max_steps": 2, "rows": 2, "eval_rows": 1, "eval_tokens": 4}),
        ("bench", QUICK_BENCH | {"random_plans": 0, "repeats": 1, "quality_rows": 1}),
    ],
)
@pytest.mark.release
def test_the_estimate_is_near_the_measured_peak(model, tmp_path, job, settings):
    assert_estimate_holds(job, tmp_path, model=model, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.release
def test_qats_estimate_holds_on_a_shape_that_it_was_not_fitted_to(unseen_model, token_data, tmp_path):
    settings = QUICK_QAT | {"layers": 3, "batch_tokens": 384, "block_tokens": 768, "max_length": 384, "steps": 1}
    assert_estimate_holds("qat", tmp_path, model=unseen_model, data=token_data, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.release
@pytest.mark.parametrize(("shape", "rank"), [("model", 8), ("unseen_model", 32)])
def test_lives_estimate_is_near_the_measured_peak(request, tmp_path, shape, rank):
    with serving(FaultyEngine(request.getfixturevalue(shape), tmp_path / "share")) as url:
        settings = QUICK_LIVE | {"max_steps": 1, "lr": 1e-5, "samples": 0, "rank": rank}
        assert_estimate_holds("live", tmp_path, server=url, share_dir=tmp_path / "share", **settings)
