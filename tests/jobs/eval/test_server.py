import json

import pytest

from tests.helpers import lines_of, report_of, write_rows
from tests.servers import serving
from tests.tickets import TOPICS

KEY = "sk-0123456789abcdefghij"


def answering(message_for, models=("tiny",), requests=None):
    def answer(route, body):
        if route == "/v1/models":
            return {"data": [{"id": name} for name in models]}
        ([] if requests is None else requests).append(body)
        message = message_for(body["messages"][-1]["content"])
        return {"choices": [{"message": message, "finish_reason": "stop"}]} if isinstance(message, dict) else message

    return answer


def routing(prompt):
    return {"content": "Complaints" if "parcel" in prompt else TOPICS[prompt.split()[1]]}


def test_a_server_against_a_local_model(evaluate, router, monkeypatch, capsys):
    monkeypatch.setenv("STROP_API_KEY", KEY)
    with serving(answering(routing), KEY) as url:
        folder = evaluate(model=None, server=url, against=router, eval_rows=9)
    metrics = report_of(folder)["metrics"]
    assert (metrics["accuracy"], metrics["invented_labels"], metrics["rows_lost"]) == (6 / 9, 3, 3)
    assert "loss_against" in metrics and not metrics.keys() & {"loss", "kl"}
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert KEY.encode() not in written and KEY not in "".join(capsys.readouterr())


def test_the_key_of_one_server_does_not_reach_another(evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_API_KEY", KEY)
    (tmp_path / "key").write_text(KEY)
    with serving(answering(routing), KEY) as first, serving(answering(routing), KEY) as second:
        evaluate(expect=2, model=None, server=first, against=second)
        evaluate(model=None, server=first, against=second, against_key_file=tmp_path / "key", eval_rows=2)


def test_tools_go_out_and_calls_come_back_in_openais_form(evaluate, tmp_path):
    def calling(arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}

    earlier = [{"role": "user", "content": "Go"}, calling({"a": 0}) | {"weight": 0}, {"role": "tool", "content": "0"}]
    rows = [{"messages": [*earlier, calling({"a": 1, "b": b})], "tools": [{"name": "add"}]} for b in (2, 3)]
    with serving(answering(lambda _: calling('{"b": 2, "a": 1}'), requests=(sent := []))) as url:
        folder = evaluate(model=None, server=url, data=write_rows(tmp_path / "calls.jsonl", rows), system="Add.")
    assert [line["correct"] for line in lines_of(folder / "answers.jsonl")] == [True, False]
    system, _, call, result = sent[0]["messages"]
    assert system["content"] == "Add." and sent[0]["tools"][0]["function"] == {"name": "add"}
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"a": 0} and "weight" not in call
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]


@pytest.mark.parametrize(("reply", "code"), [(500, 1), (["no completion"], 1), (400, 2)])
def test_a_failed_request_is_never_a_wrong_answer(evaluate, monkeypatch, reply, code):
    monkeypatch.setattr("shared.evaluation.served._RETRIES", 0)
    with serving(answering(lambda _: reply)) as url:
        assert not (evaluate(expect=code, model=None, server=url, eval_rows=2) / "report.json").exists()


def test_one_of_several_models_must_be_named(evaluate, capsys):
    with serving(answering(routing, ("first", "second"), sent := [])) as url:
        evaluate(expect=2, model=None, server=url)
        evaluate(model=None, server=url, served_model="second", eval_rows=1)
    assert "--served-model" in capsys.readouterr().err and sent[0]["model"] == "second"
