"""Each check meets the fault that it exists for. tests/integration plants llama.cpp's in the real one too."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from jobs.qat import runtime, verify, verify_runtime, verify_tokenizer
from jobs.qat.gguf import container
from jobs.qat.models import Student
from jobs.qat.stock import Stock, interpolate
from shared.engines import converter, llama_cpp
from shared.engines.install import cache_folder
from tests.helpers import NARROW, failed_checks, logits_of, open_student, planting, report_of, rewrite, statuses, strop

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
        planting("kl", changing("output.weight", lambda data: data.copy_(data.flip(0)))),
    ],
    ids=["code 3", "NaN scale", "rows in the wrong order", "head upside down"],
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


@pytest.mark.plants("max_kl")
def test_a_file_that_beats_plain_rounding_and_is_still_poor_fails_by_default(qat, tiny_model):
    sensitive = tiny_model(**NARROW, initializer_range=0.5)
    assert failed_checks(qat(expect=3, model=sensitive, steps=0)) == {"max_kl"}


def crash(logits):
    raise runtime.LlamaCppError("llama.cpp does not run the file: bad tensor")


def wrong_from(start, end):
    return lambda logits: torch.cat([logits[:start], 10 * logits[start:end].roll(1, 1), logits[end:]])


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        planting("llama_cpp", wrong_from(0, -128), id="other logits"),
        planting("llama_cpp", crash, id="does not load"),
        planting("llama_cpp_long", wrong_from(-128, 10**6), id="other logits at long positions"),
    ],
)
def test_a_runtime_that_reads_the_file_otherwise_fails(trained_qat, qat_settings, monkeypatch, check, fault):
    def faulty_runtime(_, file, request, __):
        student = open_student(file.path, qat_settings["model"])
        rows = zip(request["rows"], request["kept"], strict=True)
        return fault(torch.cat([logits_of(student, ids)[-kept:] for ids, kept in rows])), {}

    monkeypatch.setattr(runtime, "find_llama_cpp", lambda: Path(sys.executable))
    monkeypatch.setattr(runtime, "run_in_llama_cpp", faulty_runtime)
    monkeypatch.setattr(verify_tokenizer, "check_tokenizer", lambda *_: [])
    monkeypatch.setattr(Stock, "neighbours", lambda *_: {})
    assert failed_checks(trained_qat(expect=3)) == {check}


@pytest.mark.plants("beats_stock")
def test_a_file_that_is_no_better_than_stock_fails(trained_qat, qat_settings, monkeypatch):
    """The rival is the result itself with a little less error, and the plan says that the file is not ternary."""
    compare = verify.compare_with_stock

    def against_a_better_one(report, plan, stock):
        better = {name: (file, replace(scores, kl=0.99 * scores.kl)) for name, (file, scores) in stock.items()}
        compare(report, replace(plan, ternary=None), better)

    monkeypatch.setattr(runtime, "find_llama_cpp", lambda: Path(sys.executable))
    monkeypatch.setattr(verify_runtime, "check_runtime", lambda *_: None)
    monkeypatch.setattr(verify_tokenizer, "check_tokenizer", lambda *_: [])
    monkeypatch.setattr(
        Stock, "neighbours", lambda self, _: {"x": container.read(self.cache.parent / "candidate.gguf")}
    )
    monkeypatch.setattr(verify, "compare_with_stock", against_a_better_one)
    assert failed_checks(trained_qat(expect=3)) == {"beats_stock"}


@pytest.mark.plants("size")
def test_a_file_that_is_a_byte_too_large_fails(trained_qat, finished_qat, monkeypatch):
    check, budget = verify.check_result, (finished_qat / "model.gguf").stat().st_size - 1
    monkeypatch.setattr(
        verify, "check_result", lambda file, plan, *rest: check(file, replace(plan, budget=budget), *rest)
    )
    assert failed_checks(trained_qat(expect=3)) == {"size"}


def test_stocks_kl_is_interpolated_in_its_logarithm():
    assert interpolate([(100, 0.4), (200, 0.1)], 150) == pytest.approx(0.2)
    assert interpolate([(100, 0.4)], 90) == 0.4


@pytest.mark.plants("llama_cpp")
def test_a_converted_file_whose_logits_are_not_finite_fails(qat, finished_qat, monkeypatch):
    monkeypatch.setattr(runtime, "find_llama_cpp", lambda: Path(sys.executable))
    monkeypatch.setattr(runtime, "run_in_llama_cpp", lambda *_: (torch.tensor([[0, torch.nan]]), {}))
    assert not (qat(expect=3, convert=True, student=finished_qat / "model.gguf") / "model.gguf").exists()


def first_line_of_the_summary(capsys):
    lines = capsys.readouterr().out.splitlines()
    return lines[next(number for number, line in enumerate(lines) if "  held-out KL  " in line) - 1]


def test_a_run_without_llama_cpp_says_so_first(trained_qat, capsys, monkeypatch):
    monkeypatch.setattr(runtime, "compiling_llama_cpp", None)
    folder = trained_qat(llama_cpp=False)
    assert "Not checked: llama_cpp (--no-llama-cpp was given)" in first_line_of_the_summary(capsys)
    assert statuses(folder)["llama_cpp"] == "skipped" and "Not checked" in (folder / "report.html").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("can_build", [True, False])
def test_llama_cpp_is_installed_on_first_use_or_the_summary_says_why_not(
    trained_qat, tmp_path, monkeypatch, capsys, can_build
):
    wheels = cache_folder() / "wheels"
    monkeypatch.setattr(converter, "_IN_IMAGES", converter.install())
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "cache"))
    if can_build:  # the wheel is there, as `make llama-cpp` leaves it; test-release compiles one
        shutil.copytree(wheels, tmp_path / "cache/wheels")
    else:
        monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(llama_cpp.metadata, "version", lambda name: "0.2.0")
    monkeypatch.setattr(runtime, "compiling_llama_cpp", llama_cpp.compiling_llama_cpp)
    assert statuses(trained_qat())["llama_cpp"] == ("passed" if can_build else "skipped")
    assert ("cannot compile llama.cpp" in first_line_of_the_summary(capsys)) != can_build
    assert bool(llama_cpp.find_llama_cpp()) == can_build


@pytest.mark.integration
def test_a_smoke_run_compiles_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "find_llama_cpp", lambda: None)
    monkeypatch.setattr(runtime, "compiling_llama_cpp", None)
    assert strop("qat", smoke=True, out=tmp_path) == 0 and "Not checked: llama_cpp" in first_line_of_the_summary(capsys)
