"""--dry-run's memory: for the large recipes from a config alone, and against measured runs."""

import sys

import pytest
import transformers

from benchmarks.peak import measure
from shared.model.tiny import save_tiny_model
from tests.helpers import QUICK_BENCH, QUICK_DRAFT, QUICK_LIVE, QUICK_QAT, QUICK_SFT, ROOT, flags, report_of, strop
from tests.servers import FaultyEngine, serving

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}
QWEN35_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}


@pytest.mark.parametrize(
    ("job", "recipe", "config", "least", "card"),
    [
        ("sft", "lora-8b", QWEN3_8B, 2 * 8.2, 40),  # the frozen weights in bf16
        ("sft", "fsdp-8b", QWEN3_8B, 16 * 8.2 / 8, 40),  # weights, gradients and moments in fp32, over eight GPUs
        ("draft", "qwen3-8b", QWEN3_8B, 2 * 8.2 + 16 * 1.0, 80),  # the target, and the drafter in training
        ("bench", "8k", QWEN3_8B, 4 * 8.2, 80),  # the gate in fp32
        ("qat", "bonsai-27b", QWEN35_27B, 32 * 0.37, 80),  # one block in training
        ("qat", "qwen-27b", QWEN35_27B, 4 * 4 * 0.3, 80),  # four second moments of the widest input
        ("live", "qwen3.5-27b", QWEN35_27B, 54 + 11, 0.6 * 180),  # gradients and the optimiser
    ],
)
def test_a_large_recipe_fits_the_gpu_that_it_names(tmp_path, job, recipe, config, least, card):
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(
        "".join(line for line in (ROOT / f"jobs/{job}/recipes/{recipe}.yaml").open() if not line.startswith("data:"))
    )
    place = {"config": tmp_path / "recipe.yaml", "model": tmp_path / "model", "out": tmp_path / "run"}
    assert strop(job, **place, device="cpu", dry_run=True) == 0
    assert least < report_of(tmp_path / "run")["metrics"]["gpu_memory_bytes"] / 1e9 < card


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
