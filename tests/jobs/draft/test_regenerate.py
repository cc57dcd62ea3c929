import signal

import pytest

from jobs.draft.answers import Answers
from jobs.draft.target import sglang_states
from shared.engines.client import Client
from shared.errors import InputError
from shared.model.tiny import tiny_tokenizer
from tests.helpers import lines_of, report_of, signal_at, write_rows
from tests.servers import serving

MODELS = {"data": [{"id": "tiny"}]}


@pytest.fixture
def regenerate(draft, monkeypatch):
    monkeypatch.setattr("shared.engines.client._LONGEST_WAIT_SECONDS", 0)
    return lambda out="run", **settings: draft(out, stages="regenerate", **settings)


def completions(route, body):
    return MODELS if route == "/v1/models" else {"choices": [{"text": "It is so.", "finish_reason": "stop"}]}


def test_a_crash_neither_loses_nor_repeats_a_row(regenerate, monkeypatch):
    settings = {"temperature": 1, "concurrency": 4}
    unbroken = (regenerate("unbroken", **settings) / "regenerated.jsonl").read_bytes()
    signal_at(monkeypatch, Answers, "add", 7, signal.SIGTERM)
    partial = regenerate(expect=143, **settings) / "checkpoint/regenerated.jsonl"
    assert len(lines_of(partial)) == 6
    partial.write_bytes(partial.read_bytes()[:-9])
    folder = regenerate(**settings)
    assert (folder / "regenerated.jsonl").read_bytes() == unbroken
    assert (
        report_of(folder)["metrics"]["rows_cut_off"]
        == sum(row["finish_reason"] == "length" for row in lines_of(folder / "regenerated.jsonl"))
        > 0
    )


def test_each_turn_is_asked_with_the_system_turn_and_the_targets_own_history(regenerate, tmp_path):
    turns = [
        ("system", "Be brief"),
        ("human", "Question {}"),
        ("gpt", "Original"),
        ("human", "And then?"),
        ("gpt", "Original"),
    ]
    rows = [{"conversations": [{"from": who, "value": text.format(n)} for who, text in turns]} for n in range(3)]
    with serving(completions) as url:
        folder = regenerate(server=url, max_server_gap=4, data=write_rows(tmp_path / "blend.jsonl", rows))
    first, second = lines_of(folder / "regenerated.jsonl")[:2]
    asked = tiny_tokenizer().decode(second["prompt"])
    assert (
        asked.startswith("<|im_start|>system\nBe brief") and "It is so.<|im_end|>" in asked and "Original" not in asked
    )
    assert first["answer"][-1] == 2 and first["finish_reason"] == "stop" and first["retokenised"]


def test_a_server_that_is_not_there(regenerate, capsys):
    with serving(completions) as url:
        pass
    regenerate(server=url, expect=1)
    assert "check --server" in capsys.readouterr().err


def test_states_of_a_cached_prefix_are_missed():
    with serving(lambda *_: {"meta_info": {"hidden_states": [[[0.5] * 8]]}}) as url:
        assert sglang_states(Client(url), None, [0, 2], 4, 0, [7]).shape == (1, 8)
        with pytest.raises(InputError, match="disable-radix-cache"):
            sglang_states(Client(url), None, [0, 2], 4, 0, [7, 8, 9])


def test_an_aborted_request_for_states_is_retried(monkeypatch):
    monkeypatch.setattr("shared.engines.client._LONGEST_WAIT_SECONDS", 0)
    replies = [{"finish_reason": {"type": "abort"}}, {"hidden_states": [[[0.5] * 8]]}]
    with serving(lambda *_: {"meta_info": replies.pop(0)}) as url:
        assert sglang_states(Client(url), None, [0, 2], 4, 1, [7]).shape == (1, 8)


def test_a_damaged_line_costs_no_other_row(finished_draft, tmp_path):
    lines = (finished_draft / "regenerated.jsonl").read_bytes().splitlines(keepends=True)
    path = tmp_path / "answers"
    damaged = b"".join([lines[0], lines[1][5:], *lines[2:]])
    path.write_bytes(damaged)
    with pytest.raises(InputError, match=f"after byte {len(lines[0])}"):
        Answers(path, 12)
    assert path.read_bytes() == damaged
