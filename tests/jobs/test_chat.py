import io
import json

import pytest

from jobs.__main__ import main
from shared.evaluation.in_torch import TransformersTokenizer
from tests.servers import Raw, serving


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(*words, piped=None, typed=None, expect=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(piped or b""))))
        if typed:
            monkeypatch.setattr("sys.stdin.isatty", lambda: True)
            monkeypatch.setattr("jobs.chat._typed_lines", lambda: typed)
        capsys.readouterr()
        assert main(["chat", *map(str, words)]) == expect
        return capsys.readouterr()

    return run


@pytest.fixture
def asked(monkeypatch):
    chats, prompt = [], TransformersTokenizer.prompt
    monkeypatch.setattr(TransformersTokenizer, "prompt", lambda self, row: chats.append(row) or prompt(self, row))
    return lambda: [[turn["content"] for turn in row.messages] for row in chats]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_it_answers_one_prompt_a_line(chat, router, encoding):
    assert chat(router, piped="5 crash\r\n\r\n6 refund".encode(encoding)).out == "technical\n\nbilling\n"


def test_typed_it_keeps_the_chat(chat, router, asked):
    chat(router / "model", typed=["5 crash", "And?", "/new", "6 refund"])
    assert asked() == [["5 crash"], ["5 crash", "technical", "And?"], ["6 refund"]]


def test_it_has_the_system_prompt_of_the_run_that_trained_the_model(chat, sft, tickets, asked):
    folder = sft(data=tickets, system="Route it.", accuracy_rows=0)
    chat(folder, "--max-new-tokens=2", piped=b"Hi")
    chat(folder / "model", "--max-new-tokens=2", "--system=Mine.", piped=b"Hi")
    assert asked() == [["Route it.", "Hi"], ["Mine.", "Hi"]]


def test_a_servers_answer_is_streamed_and_cannot_steer_the_terminal(chat):
    events = [{"choices": [{"delta": {"content": text}}]} for text in ("Two\n", "lines\x1b[2J")]
    pieces = [*(f"data: {json.dumps(event)}\n\n".encode() for event in events), b"data: [DONE]\n\n"]
    replies = {"/v1/models": {"data": [{"id": "a"}]}}
    with serving(lambda route, _: replies.get(route) or Raw(200, pieces, {"Content-Type": "text/event-stream"})) as url:
        assert chat(url, piped=b"Hi").out == "Two\\nlines\\x1b[2J\n"


def test_a_run_without_a_model_is_refused(chat, finished_draft):
    assert "is of draft" in chat(finished_draft, expect=2).err
