"""Our files in the real llama.cpp."""

import sys
from contextlib import closing

import pytest
import torch
import transformers
from llama_cpp import Llama

from jobs.qat import runtime
from jobs.qat.gguf import codecs, container
from jobs.qat.gguf.rotation import PREFIX
from jobs.qat.gguf.types import F32
from jobs.qat.plan import make_plan
from jobs.qat.settings import QatSettings
from jobs.qat.start import write_start
from jobs.qat.stock import Stock
from shared.data.sources import SAMPLES
from shared.model.loading import open_model
from shared.model.tiny import save_tiny_model
from tests.helpers import (
    GGUF_MODELS,
    LLAMA3,
    logits_of,
    open_student,
    open_teacher,
    report_of,
    rewrite,
    statuses,
    strop,
)

IDS = [(37 * n * n + 11) % 500 + 3 for n in range(48)]
VARIANTS = GGUF_MODELS | {
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "yarn": (
        "qwen3",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}},
    ),
    "wide_heads": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "other_base": ("gpt_neox", {"num_key_value_heads": 4, "rotary_emb_base": 500, "use_parallel_residual": False}),
}
GELU = ("phi", "gemma3_text", "gpt_neox")  # which ggml takes from a table of 16-bit values


@pytest.fixture(autouse=True)
def no_rivals(monkeypatch):
    """ggml takes long to set up the types that rival a tiny ternary file. test_qat_sizes.py has the comparison."""
    monkeypatch.setattr(Stock, "neighbours", lambda *_: {})


def runtime_logits(path, ids):
    with closing(Llama(str(path), logits_all=True, verbose=False, n_ctx=256, type_k=0, type_v=0)) as llama:
        llama.eval(ids)
        return torch.tensor(llama.scores[: len(ids)])


def assert_same(actual, expected, limit=1e-4):
    assert (actual - expected).norm() / expected.norm() < limit


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_an_f32_twin_matches_transformers(tmp_path, name):
    """The twin has the file's layout, rotation and metadata. It holds the teacher's weights, unrounded."""
    folder = save_tiny_model(tmp_path / "model", VARIANTS[name][0], **VARIANTS[name][1])
    rotate = VARIANTS[name][0] in ("llama", "qwen3", "qwen3_5_text")
    plan = make_plan(QatSettings(layers="all", ternary_embeddings=True, rotate=rotate), open_model(str(folder)))
    plan.specs.update({tensor: spec._replace(type=F32) for tensor, spec in plan.specs.items()})
    write_start(plan, open_teacher(folder), tmp_path / "twin.gguf")
    assert (PREFIX + "version" in plan.metadata) == rotate
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits[0]
    assert_same(runtime_logits(tmp_path / "twin.gguf", IDS), stock, 2e-3 if VARIANTS[name][0] in GELU else 1e-4)
    assert_same(logits_of(open_student(tmp_path / "twin.gguf", folder), IDS), stock)


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "tq2_0"), ("tied", "q2_0"), ("qwen2", "q2_0"), ("qwen3", "pq2_0"), ("qwen35", "pq2_0")]
)
def test_a_trained_file_runs_and_its_f32_twin_gives_our_logits(qat, tiny_model, tmp_path, name, kind):
    folder = qat(model=tiny_model(name), format=kind, ternary_embeddings=True, rotate=name not in ("qwen2", "llama"))
    assert statuses(folder)["llama_cpp"] == statuses(folder)["llama_cpp_tokenizer"] == "passed"
    student = open_student(folder / "model.gguf", tiny_model(name))
    floats = {tensor: codecs.encode(codecs.decode(packed), F32) for tensor, packed in student.file.tensors.items()}
    twin = rewrite(folder / "model.gguf", tmp_path / "twin.gguf", {"general.file_type": 0}, floats)
    assert_same(runtime_logits(twin, IDS), logits_of(student, IDS))


def test_the_recorded_bonsai_style_file_converts_and_loads(folded_qwen35, tmp_path):
    vector, files = folded_qwen35
    assert strop("qat", convert=True, student=files["pq2_0"], format="q2_0", out=tmp_path) == 0
    assert statuses(tmp_path) == {"untouched": "passed", "llama_cpp": "passed"}
    logits, _ = runtime.run_in_llama_cpp(
        sys.executable, container.read(tmp_path / "model.gguf"), {"rows": [vector["token_ids"]]}, tmp_path
    )
    torch.testing.assert_close(logits, torch.tensor(vector["logits_runtime_q2_0"]), atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("check", "metadata"),
    [
        ("llama_cpp", {PREFIX + "version": None}),
        ("llama_cpp", {"llama.rope.freq_base": 10.0}),
        ("llama_cpp", {"llama.embedding_length": None}),
    ],
    ids=["an old build ignores the rotation", "wrong RoPE", "does not load"],
)
def test_the_checks_see_a_file_that_only_llama_cpp_reads_wrongly(
    qat, tiny_model, monkeypatch, tmp_path, check, metadata
):
    run = runtime.run_in_llama_cpp

    def on_a_faulty_copy(python, file, request, scratch):
        return run(python, container.read(rewrite(file.path, tmp_path / "faulty.gguf", metadata)), request, scratch)

    monkeypatch.setattr(runtime, "run_in_llama_cpp", on_a_faulty_copy)
    assert statuses(qat(expect=3, model=tiny_model(), rotate=True))[check] == "failed"


def test_a_refined_student_keeps_its_own_yarn_in_llama_cpp(qat, bonsai_like):
    teacher, student, _ = bonsai_like
    assert set(statuses(qat(model=teacher, student=student, layers=1)).values()) == {"passed"}


def assert_passes_and_chats(folder):
    # So small a model gets too few sums right for max_drop to be judged.
    assert {status for name, status in statuses(folder).items() if name != "max_drop"} == {"passed"}
    chat = next(table for table in report_of(folder)["tables"] if table["title"] == "A chat in llama.cpp")
    assert "Paris" in chat["rows"][0][1]


def test_the_real_model_runs_and_chats_after_a_short_training(tmp_path):
    sizes = {"block_tokens": 2048, "sensitivity_tokens": 256, "steps": 0, "eval_rows": 4, "validation_rows": 2}
    sizes["built_in_share"] = 0
    assert (
        strop("qat", layers=7, data=SAMPLES / "conversations.jsonl", other_rows=0, samples=0, out=tmp_path, **sizes)
        == 0
    )
    assert_passes_and_chats(tmp_path)


@pytest.mark.release
def test_the_real_model_meets_its_figure_and_chats(test_data, tmp_path):
    data = test_data / "data/eval/gsm8k_train.jsonl"
    assert strop("qat", layers="7,8", rotate=True, data=data, out=tmp_path) == 0
    assert report_of(tmp_path)["metrics"]["kl_after"] <= 0.022
    assert_passes_and_chats(tmp_path)
