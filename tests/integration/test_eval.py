"""eval, chat and qat's accuracy on GGUF files in the real llama.cpp."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from shared.data.template import TemplateOptions
from shared.evaluation.opening import decode_in_torch, open_any_model
from tests.conftest import runner
from tests.helpers import CPU, QUICK_QAT, ROOT, lines_of, report_of, rewrite
from tests.integration.test_ollama import server


@pytest.fixture(scope="module")
def quantised(router, tickets, tmp_path_factory):
    settings = QUICK_QAT | {"model": router / "model", "data": tickets, "split_from": router, "steps": 0}
    return runner("qat", settings, tmp_path_factory.mktemp("quantised"))(format="f32")


def test_an_unquantised_file_answers_as_its_folder(evaluate, quantised, router):
    assert report_of(quantised)["metrics"]["accuracy_after"] == 1
    folder = evaluate(model=quantised, against=router, eval_rows=20, batch_size=7)
    metrics = report_of(folder)["metrics"]
    assert all(line["answer"] == line["answer_against"] for line in lines_of(folder / "answers.jsonl"))
    assert metrics["accuracy"] == metrics["stop_share"] == 1 and metrics["kl"] < 1e-4 and metrics["kl_tokens"] > 40
    assert metrics["loss"] == pytest.approx(metrics["loss_against"], rel=0.02)


def test_the_files_own_template_counts(evaluate, quantised, tmp_path):
    unasked = "Say something:{% for turn in messages if turn.role == 'assistant' %}{{ turn.content }}{% endfor %}"
    file = rewrite(quantised / "model.gguf", tmp_path / "other.gguf", {"tokenizer.chat_template": unasked})
    assert report_of(evaluate(model=file, eval_rows=12))["metrics"]["accuracy"] < 0.5


def test_a_file_that_is_cut_off_is_refused(evaluate, quantised, tmp_path, capsys):
    (tmp_path / "cut.gguf").write_bytes((quantised / "model.gguf").read_bytes()[:-1000])
    assert not evaluate(expect=2, model=tmp_path / "cut.gguf").exists()
    assert "llama.cpp does not run" in capsys.readouterr().err


def test_a_file_is_decoded_in_torch_only_if_that_computes_the_same(quantised, rotated_gguf):
    with ExitStack() as stack:
        for file, is_decoded in ((quantised / "model.gguf", True), (rotated_gguf, False)):
            model = open_any_model(str(file), CPU, TemplateOptions(), False, stack)
            assert bool(decode_in_torch(file, model, CPU)) == is_decoded


def test_chat_in_a_pipe(quantised):
    command = [sys.executable, "-m", "jobs", "chat", quantised]
    process = subprocess.run(command, cwd=ROOT, input="5 crash\n6 refund\n", capture_output=True, text=True)
    assert process.stdout == "technical\nbilling\n", process.stderr


def test_llama_server_gives_the_same_answers(evaluate, quantised, llama_cpp_programs, tmp_path):
    command = [llama_cpp_programs / "llama-server", "-m", quantised / "model.gguf", "--host", "127.0.0.1"]
    with server([*command, "--port", "PORT", "-t", 1, "-c", 1024], tmp_path, "/health") as (_, port):
        folder = evaluate(model=None, server=f"http://127.0.0.1:{port}/v1", against=quantised, eval_rows=12)
    assert report_of(folder)["metrics"]["accuracy"] == report_of(folder)["metrics"]["accuracy_against"] == 1
