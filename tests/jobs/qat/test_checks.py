"""Each check meets the fault that it exists for. Those of llama.cpp are in tests/integration."""

import pytest

from jobs.qat import runtime
from jobs.qat.gguf import container
from jobs.qat.student import Student
from tests.helpers import report_of, rewrite, statuses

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
        ("values", changing(NAME, lambda data: data[0, 5].fill_(255))),
        ("values", changing(NAME, lambda data: data[0, :2].fill_(255))),
        ("written", changing(NAME, lambda data: data.copy_(data.flip(0)))),
        ("kl", lambda path: rewrite(path, path, {"prism.hadamard.version": None})),
    ],
    ids=["code 3", "NaN scale", "rows in the wrong order", "rotation lost"],
)
def test_a_faulty_file_fails_and_gets_no_final_name(qat, monkeypatch, check, fault):
    spoil_writing(monkeypatch, fault)
    folder = qat(expect=3, samples=1)
    assert statuses(folder)[check] == "failed" and report_of(folder)["status"] == "failed"
    assert not (folder / "model.gguf").exists() and (folder / "checkpoint/candidate.gguf").exists()
    qat(expect=3, samples=1)


@pytest.mark.parametrize(
    "fault",
    [
        changing("token_embd.weight", lambda data: data[-1, -1].add_(1)),
        lambda path: rewrite(path, path, {"general.name": "renamed"}),
    ],
    ids=["tensor", "metadata"],
)
def test_a_change_outside_the_trained_layers_fails(qat, finished_qat, monkeypatch, fault):
    spoil_writing(monkeypatch, fault)
    assert statuses(qat(expect=3, student=finished_qat / "model.gguf", layers=1))["untouched"] == "failed"


def test_max_kl(qat):
    assert statuses(qat(expect=3, max_kl=1e-6))["max_kl"] == "failed"


def test_without_llama_cpp_its_check_is_skipped_with_the_way_to_get_it(qat, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "environment", dict)
    assert statuses(qat())["llama_cpp"] == "skipped"
    output = capsys.readouterr().out
    assert "make llama-cpp" in output and "Older builds ignore its rotation" in output
