import pytest
import torch

from jobs.qat import generation
from shared.model.devices import choose_compute
from shared.model.generation import stock_generate
from tests.helpers import GGUF_MODELS, MODELS, open_teacher, report_of, statuses, strop, write_rows


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_gpu_does_as_well_as_the_cpu(qat, tiny_model, name, dtype):
    settings = {"model": tiny_model(name), "ternary_embeddings": True, "samples": 1}
    cpu = report_of(qat("cpu", **settings))["metrics"]
    gpu = report_of(qat("gpu", device="cuda", dtype=dtype, **settings))["metrics"]
    assert gpu["kl_before"] == pytest.approx(cpu["kl_before"], rel=0.01)
    assert gpu["kl_after"] == pytest.approx(cpu["kl_after"], rel=0.25)


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_a_file_of_a_given_size_beats_stock(qat, tiny_model, name):
    pytest.importorskip("llama_cpp")
    folder = qat(model=tiny_model(name), bits=4.5, device="cuda", dtype="auto", batch_tokens=512, block_tokens=2048)
    assert statuses(folder)["beats_stock"] == "passed"


def test_refining(qat, finished_qat):
    folder = qat(student=finished_qat / "model.gguf", layers=1, validation_rows=12, device="cuda", dtype="auto")
    assert statuses(folder)["untouched"] == "passed"


def test_blocks_that_do_not_fit_are_streamed_while_generating(tiny_model, tmp_path, monkeypatch):
    teacher, answers = open_teacher(tiny_model(), choose_compute("cuda", "fp32")), []
    for share in (0.7, 0.0):
        monkeypatch.setattr(generation, "_GPU_SHARE", share)
        with generation.assembled(teacher, tmp_path) as model:
            answers.append(stock_generate(model, [[5, 9, 100]], [], 8))
    assert answers[0] == answers[1]


def test_smoke(tmp_path):
    assert strop("qat", smoke=True, out=tmp_path) == 0
    assert "CPU" not in report_of(tmp_path)["environment"]["hardware"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_do_as_well_as_one(qat, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n} " * (1 + n % 3)} for n in range(60)])
    settings = {"device": "cuda", "data": data, "max_new_tokens": 8, "ternary_embeddings": True}
    one, two = (report_of(qat(str(gpus), gpus=gpus, **settings))["metrics"]["kl_after"] for gpus in (1, 2))
    assert two == pytest.approx(one, rel=0.25)
