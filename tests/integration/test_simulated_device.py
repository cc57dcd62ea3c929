"""The jobs' GPU branches on tests/simulated_device.py, and what their hot loops cost there."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import QUICK_BENCH, QUICK_LIVE, ROOT, flags, in_release, report_of
from tests.jobs.sft.test_sources import going_on

ON_GPU = {"device": "cuda", "dtype": "bf16"}
STEP = "shared.training.loop:Trainer.step"


@pytest.fixture
def simulate(tmp_path):
    """Runs a module there. Returns the launches and the syncs of each call of the counted functions."""

    def run(*command, count=(), **variables):
        options = [f"--count={each}" for each in count] + [f"--report={tmp_path / 'counts.json'}"]
        command = [sys.executable, "tests/simulated_device.py", *options, "-m", *map(str, command)]
        process = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
        assert "The tuned path" not in process.stdout + process.stderr
        return [json.loads((tmp_path / "counts.json").read_text())[each] for each in count]

    return run


@pytest.fixture
def job(simulate, tmp_path):
    def run(name, settings, *count):
        counts = simulate("jobs", name, *flags(**settings | ON_GPU, out=tmp_path / "run"), count=count)
        assert all(report_of(tmp_path / "run")["metrics"]["tuned"].values())
        return counts

    return run


def test_a_step_of_sft_never_waits(job, sft_settings):
    [steps] = job("sft", sft_settings | {"batch_tokens": 300}, STEP)
    assert steps["syncs"][1:] == [0, 0, 0], steps["sync_lines"]  # the first compares the tuned paths


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"loss": "dpo", "load_in": "4bit", "lora_rank": 4}),
        *in_release(("granite4", {"loss": "dpo"}), ("llama", {"lora_rank": 4, "merge": False, "load_in": "4bit"})),
    ],
)
def test_nor_does_one_on_pairs_or_over_4_bits(job, sft_settings, narrow_model, name, settings):
    [steps] = job("sft", sft_settings | settings | {"model": narrow_model(name), "eval_rows": 3}, STEP)
    assert steps["syncs"][1:] == [0, 0, 0], steps["sync_lines"]


@pytest.mark.release
def test_nor_does_one_from_an_adapter_on_mixed_sources(job, sft, sft_settings, tmp_path):
    [steps] = job("sft", sft_settings | going_on(sft, tmp_path), STEP)
    assert set(steps["syncs"][1:]) == {0} and len(steps["syncs"]) < 60, steps["sync_lines"]


@pytest.mark.parametrize("settings", [{"method": "dflash2", "distil": 0.5}, *in_release({})], ids=str)
def test_a_step_of_draft_never_waits(job, draft_settings, settings):
    [steps] = job(
        "draft", draft_settings | settings | {"softmax_tokens": 64, "max_steps": 3, "cache_states": True}, STEP
    )
    assert steps["syncs"][1:] == [0, 0], steps["sync_lines"]


def test_a_gradient_of_live_waits_once(job, tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "no engines"))
    [gradients] = job("live", QUICK_LIVE | {"smoke": True}, "jobs.live.gradients:SharedModel.backward")
    assert set(gradients["syncs"][1:]) == {1}, gradients["sync_lines"]


def test_bench_decodes_in_three_launches_and_heals_without_waiting(job, narrow_model):
    settings = QUICK_BENCH | {"model": narrow_model(), "heal_steps": 3, "heal_lr": 1e-4, "random_plans": 0}
    decoding, healing = job("bench", settings, "jobs.bench.cache:SplitDecoder.step", STEP)
    assert set(decoding["launches"]) == {3} and set(decoding["syncs"]) == {0}
    assert healing["syncs"][1:] == [0, 0], healing["sync_lines"]


def test_qat_keeps_to_its_budgets(job, qat_settings):
    settings = qat_settings | {"data": None, "max_new_tokens": 6, "block_tokens": 512, "llama_cpp": False}
    counted = "shared.model.captured_decoding:CapturedDecoder.step", "jobs.qat.training.solver:_moments"
    counted += "jobs.qat.training.blocks:_BlockLoss.total", "jobs.qat.training.objective:Objective.total"
    decoding, moments, blocks, whole = job("qat", settings, *counted)
    assert max(decoding["launches"]) <= 8 and max(decoding["syncs"]) <= 1
    # transformers waits once when it makes a mask: for each new length of the rows, and for each chunk of logits.
    assert set(moments["syncs"][2:]) == {0} and sum(blocks["syncs"]) <= 8 < len(blocks["syncs"])
    assert max(whole["syncs"]) <= 3, whole["sync_lines"]


def test_a_layer_of_27b_is_rounded_in_thousands_of_launches(simulate):
    [stages] = simulate("tests.count_rounding", count=["jobs.qat.training.rounding:round_with_feedback"])
    print(stages["launches"], stages["syncs"])
    assert sum(stages["launches"][1:]) < 10_000 and sum(stages["syncs"][1:]) <= 14


@pytest.mark.parametrize(
    "chosen",
    [
        "test_tuned.py",
        *in_release("test_sft.py", "test_draft.py", "test_qat.py", "test_bench.py", "test_live.py", "test_eval.py"),
    ],
)
def test_the_gpu_tests_pass(simulate, tmp_path, chosen):
    # The estimate's test takes a model that is too large to simulate.
    options = "-x", "-k", "not memory_estimate", f"--basetemp={tmp_path / 'tests'}", "-p", "no:cacheprovider"
    simulate("pytest", f"tests/gpu/{chosen}", *options, SIMULATED_GPUS="2")


@pytest.mark.release
@pytest.mark.parametrize("name", ["sft", "draft", "qat", "live", "bench", "eval"])
@pytest.mark.parametrize("tuned", [True, False])
def test_every_smoke_run_passes(simulate, tmp_path, name, tuned):
    simulate("jobs", name, *flags(smoke=True, compile=tuned, out=tmp_path / "run"))
    assert ("tuned" in report_of(tmp_path / "run")["metrics"]) == (tuned and name != "eval")


@pytest.mark.release
def test_the_benchmark_writes_every_part(simulate, tmp_path):
    simulate("benchmarks.gpu", "--tiny", f"--out={tmp_path / 'gpu.json'}")
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert results["sft"]["speedup_vs_trainer"] > 0 and results["bench"]["decode_speedup_vs_dense"] > 0
    assert all(
        results[part]["estimated_memory_bytes"] > results[part]["peak_memory_bytes"] > 0 for part in ("sft", "qat")
    )
