import json
import signal

import pytest

from jobs.qat.training import blocks, trainable
from shared.files import sha256
from shared.model.generation import Decoder
from tests.helpers import report_of, signal_at, start_strop, wait_for, write_rows

LONG = {"steps": 40, "validate_every": 5, "end_to_end_code_lr": 0.05}


@pytest.mark.release
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_file(qat, qat_settings, tmp_path):
    folder = tmp_path / "broken"
    for mark, number, code in [
        ("layer-0", signal.SIGKILL, -9),
        ("end-to-end", signal.SIGKILL, -9),
    ]:
        process = start_strop("qat", **qat_settings | LONG, out=folder)
        wait_for((folder / f"checkpoint/{mark}.safetensors").exists)
        process.send_signal(number)
        process.communicate()
        assert process.returncode == code and not (folder / "model.gguf").exists()
    qat("broken", **LONG)
    unbroken = qat("unbroken", **LONG)
    assert sha256(folder / "model.gguf") == sha256(unbroken / "model.gguf")
    assert (folder / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_the_step_in_hand(qat, monkeypatch, number, code):
    settings = {"layers": 1, "block_epochs": 0, "steps": 12}
    unbroken = qat("unbroken", **settings)
    steps = signal_at(monkeypatch, trainable.Trainable, "step", 7, number)
    folder = qat(expect=code, **settings)
    assert json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 7
    qat(**settings)
    assert len(steps) == 12
    assert sha256(folder / "model.gguf") == sha256(unbroken / "model.gguf")


def test_answers_and_finished_layers_are_not_made_twice(qat, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}"} for n in range(30)])
    settings = {"data": data, "max_new_tokens": 4, "answer_batch": 11}
    unbroken = qat("unbroken", **settings)
    answered = signal_at(monkeypatch, Decoder, "generate", 2, signal.SIGTERM)
    initialised = signal_at(monkeypatch, blocks, "solve_block", 2, signal.SIGTERM)
    for code in (143, 143, 0):
        folder = qat(expect=code, **settings)
    assert (len(answered), len(initialised)) == (3 + 1, 2 + 1)
    assert sha256(folder / "model.gguf") == sha256(unbroken / "model.gguf")


def test_a_cut_off_checkpoint_is_made_again(qat, finished_qat, monkeypatch, capsys):
    signal_at(monkeypatch, blocks, "solve_block", 2, signal.SIGTERM)
    saved = qat(expect=143) / "checkpoint/layer-0.safetensors"
    saved.write_bytes(saved.read_bytes()[:-100])
    assert report_of(qat())["outputs"] == report_of(finished_qat)["outputs"]
    assert "is damaged" in capsys.readouterr().out
