"""Files of ordinary types, which start from ggml's scales and are compared with llama-quantize's."""

import shutil
import signal

import gguf
import pytest
import transformers

from jobs.qat import job
from jobs.qat.gguf import container
from jobs.qat.gguf.types import ERRORS
from jobs.qat.training import blocks
from shared.files import sha256
from shared.model.tiny import save_tiny_model
from tests.helpers import GGUF_MODELS, in_release, report_of, signal_at, statuses

ORDINARY = {"layers": None, "steps": None, "batch_tokens": 512, "block_tokens": 2048, "sensitivity_tokens": 2048}
IN_EVERY_RUN = ("granite4", "gemma3", "qwen3_moe")


@pytest.fixture
def quantise(qat, tiny_model):
    return lambda out="run", name="llama", **settings: qat(out, **ORDINARY | {"model": tiny_model(name)} | settings)


def types(path):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", [*IN_EVERY_RUN, *in_release(*sorted(GGUF_MODELS.keys() - IN_EVERY_RUN))])
def test_each_family_fills_its_size_and_beats_stock(quantise, tiny_model, name):
    folder = quantise(name=name, bits=5)
    metrics, path = report_of(folder)["metrics"], folder / "model.gguf"
    assert set(statuses(folder).values()) == {"passed"} and {"beats_stock", "llama_cpp_long"} <= statuses(folder).keys()
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(name))
    assert 4.9 < 8 * path.stat().st_size / model.num_parameters() <= 5 and metrics["file_bytes"] == path.stat().st_size
    assert metrics["kl_after"] < 0.8 * metrics["kl_stock"]
    below, above = metrics["stock"].values()
    assert below["file_bytes"] <= metrics["file_bytes"] <= above["file_bytes"]
    assert set(types(path).values()) <= {"F32", *(kind.name for kind in ERRORS)}
    assert not any(key.startswith(("prism.", "strop.")) for key in container.read(path).metadata)
    assert (folder / "Modelfile").read_text().startswith("FROM ./model.gguf\n")


def test_a_format_has_stocks_types_with_better_values(quantise, tmp_path):
    import llama_cpp

    base = quantise("base", format="F32") / "model.gguf"
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(base), bytes(tmp_path / "stock.gguf"), params) == 0
    folder = quantise(format="Q4_K")
    assert types(folder / "model.gguf") == types(tmp_path / "stock.gguf")
    metrics = report_of(folder)["metrics"]
    assert metrics["kl_after"] < 0.6 * metrics["kl_stock"] and statuses(folder)["beats_stock"] == "passed"
    assert report_of(base.parent)["metrics"]["kl_after"] < 1e-6 and "beats_stock" not in statuses(base.parent)


@pytest.mark.release
@pytest.mark.parametrize("settings", [{"format": "iq2_m"}, {"bits": 2.6}, {"format": "q8_0"}, {"size": "1GB"}], ids=str)
def test_the_ends_of_the_range(quantise, settings):
    assert set(statuses(quantise(**settings)).values()) == {"passed"}


@pytest.mark.release
def test_scales_norms_and_codes_of_any_grid_can_be_trained(quantise):
    settings = {"bits": 4, "block_epochs": 1, "steps": 4, "end_to_end_code_lr": 0.01}
    assert set(statuses(quantise(**settings)).values()) == {"passed"}


def test_a_run_resumes_with_its_types_and_may_measure_its_blocks_again(quantise, monkeypatch):
    unbroken = quantise("unbroken", size="600kB")
    signal_at(monkeypatch, blocks, "solve_block", 2, signal.SIGTERM)
    shutil.rmtree(quantise(size="600kB", expect=143) / "checkpoint/cache")
    assert sha256(quantise(size="600kB") / "model.gguf") == sha256(unbroken / "model.gguf")


def test_what_llama_cpp_computes_otherwise_is_refused_before_any_training(quantise, tmp_path, capsys, monkeypatch):
    config = GGUF_MODELS["gemma3"][1] | {"query_pre_attn_scalar": 1}  # llama.cpp takes it from the heads' width
    monkeypatch.setattr(job, "add_answers", None)
    quantise(model=save_tiny_model(tmp_path / "model", "gemma3_text", **config), bits=5, expect=2)
    assert "llama.cpp computes something else" in capsys.readouterr().err


@pytest.mark.release
def test_two_ranks_do_as_well_as_one(quantise):
    one, two = (report_of(quantise(str(gpus), "qwen3_moe", bits=5, gpus=gpus))["metrics"] for gpus in (1, 2))
    assert two["kl_after"] == pytest.approx(one["kl_after"], rel=0.25)
