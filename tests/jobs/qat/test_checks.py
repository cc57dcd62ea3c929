"""Each check meets the fault that it exists for. tests/integration plants llama.cpp's in the real one too."""

import pytest
import torch

from jobs.qat import runtime
from jobs.qat.gguf import container
from jobs.qat.student import Student
from shared.tiny import tiny_tokenizer
from tests.helpers import failed_checks, logits_of, open_student, planting, report_of, rewrite, statuses

NAME = "blk.1.ffn_down.weight"


def spoil_writing(monkeypatch, fault):
    """The student in memory stays sound, and only what reaches the disk is wrong."""
    write = Student.write

    def faulty(self, path):
        write(self, path)
        fault(path)

    monkeypatch.setattr(Student, "write", faulty)


def changing(name, change):
    def fault(path):
        packed = container.read(path).tensors[name]
        change(packed.data)
        rewrite(path, path, tensors={name: packed})

    return fault


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        planting("values", changing(NAME, lambda data: data[0, 5].fill_(255))),
        planting("values", changing(NAME, lambda data: data[0, :2].fill_(255))),
        planting("written", changing(NAME, lambda data: data.copy_(data.flip(0)))),
        planting("kl", lambda path: rewrite(path, path, {"prism.hadamard.version": None})),
    ],
    ids=["code 3", "NaN scale", "rows in the wrong order", "rotation lost"],
)
def test_a_faulty_file_fails_and_gets_no_final_name(trained_qat, monkeypatch, check, fault):
    spoil_writing(monkeypatch, fault)
    folder = trained_qat(expect=3, samples=1)
    assert statuses(folder)[check] == "failed" and report_of(folder)["status"] == "failed"
    assert not (folder / "model.gguf").exists() and (folder / "checkpoint/candidate.gguf").exists()
    trained_qat(expect=3, samples=1)


@pytest.mark.parametrize(
    "fault",
    [
        changing("token_embd.weight", lambda data: data[-1, -1].add_(1)),
        lambda path: rewrite(path, path, {"general.name": "renamed"}),
    ],
    ids=["tensor", "metadata"],
)
@pytest.mark.plants("untouched")
def test_a_change_outside_the_trained_layers_fails(qat, finished_qat, monkeypatch, fault):
    spoil_writing(monkeypatch, fault)
    assert statuses(qat(expect=3, student=finished_qat / "model.gguf", layers=1))["untouched"] == "failed"


@pytest.mark.plants("max_kl")
def test_max_kl(trained_qat):
    assert statuses(trained_qat(expect=3, max_kl=1e-6))["max_kl"] == "failed"


def crash(logits, ids):
    raise runtime.LlamaCppError("llama.cpp does not run the file: bad tensor")


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        planting("llama_cpp", lambda logits, ids: (10 * logits.roll(1, 1), ids), id="other logits"),
        planting("llama_cpp", crash, id="does not load"),
        planting("llama_cpp_tokenizer", lambda logits, ids: (logits, ids[1:]), id="other ids"),
    ],
)
def test_a_runtime_that_reads_the_file_otherwise_fails(trained_qat, qat_settings, monkeypatch, check, fault):
    def faulty_runtime(file, request, _):
        student = open_student(file.path, qat_settings["model"])
        logits = torch.cat([logits_of(student, ids) for ids in request["rows"]])
        logits, ids = fault(logits, tiny_tokenizer().encode(request["text"]))
        return logits, {"ids": ids}

    monkeypatch.setattr(runtime, "why_unavailable", lambda: None)
    monkeypatch.setattr(runtime, "run_in_llama_cpp", faulty_runtime)
    assert failed_checks(trained_qat(expect=3)) == {check}


@pytest.mark.plants("llama_cpp")
def test_a_converted_file_whose_logits_are_not_finite_fails(qat, finished_qat, monkeypatch):
    monkeypatch.setattr(runtime, "why_unavailable", lambda: None)
    monkeypatch.setattr(runtime, "run_in_llama_cpp", lambda *_: (torch.tensor([[0, torch.nan]]), {}))
    assert not (qat(expect=3, convert=True, student=finished_qat / "model.gguf") / "model.gguf").exists()


def test_without_llama_cpp_its_check_is_skipped_with_the_way_to_get_it(trained_qat, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "environment", dict)
    assert statuses(trained_qat())["llama_cpp"] == "skipped"
    output = capsys.readouterr().out
    assert "make llama-cpp" in output and "Older builds ignore its rotation" in output
