import json
import shutil
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shared.evaluation.in_torch import TorchRuntime
from shared.evaluation.local import LocalModel
from tests.helpers import failed_checks, lines_of, report_of, signal_at, write_rows
from tests.tickets import ticket_rows


def stock_figures(folder, rows):
    """Each row's greedy answer, the losses of its expected tokens, and their log-probabilities."""
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    for row in rows:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        prompt, answer = prompt["input_ids"], tokenizer.encode(row["answer"] + "<|im_end|>")
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
        yield tokenizer.decode(ids).removesuffix("<|im_end|>").strip(), -logprobs[range(len(answer)), answer], logprobs


def test_every_row_is_scored_in_order_and_agrees_with_stock_transformers(evaluate, router, narrow_model, tmp_path):
    rows = ticket_rows(110)[100:]
    rows += [rows[0], {"prompt": "7 refund", "answer": "shipping"}]
    folder = evaluate(data=write_rows(tmp_path / "rows.jsonl", rows), against=narrow_model(), batch_size=5)
    metrics, lines = report_of(folder)["metrics"], lines_of(folder / "answers.jsonl")
    own, other = (list(zip(*stock_figures(each, rows), strict=True)) for each in (router / "model", narrow_model()))

    assert [(line["prompt"], line["expected"]) for line in lines] == [tuple(row.values()) for row in rows]
    assert [line["answer"] for line in lines] == list(own[0])
    assert [line["answer_against"] for line in lines] == list(other[0])
    assert [line["correct"] for line in lines] == [True] * 11 + [False]
    assert (metrics["metric"], metrics["accuracy"], metrics["accuracy_against"]) == ("label", 11 / 12, 0)
    assert metrics["accuracy_interval"] == pytest.approx([0.646, 0.985], abs=1e-3)
    assert (metrics["rows_gained"], metrics["rows_lost"], metrics["stop_share"]) == (11, 0, 1)
    assert metrics["confusion"]["shipping"] == {"shipping": 3, "billing": 1} and metrics["recall"]["shipping"] == 0.75
    assert (metrics["invented_labels"], metrics["invented_labels_against"]) == (0, 12)
    assert metrics["loss"] == pytest.approx(torch.cat(own[1]).mean().item(), rel=1e-4)
    wanted, found = torch.cat(other[2]), torch.cat(own[2])
    assert metrics["kl"] == pytest.approx((wanted.exp() * (wanted - found)).sum(-1).mean().item(), rel=1e-3)
    assert all(str(word) in report_of(folder)["verdict"] for word in (router, "rows.jsonl", "91.7%"))


def test_few_rows_and_training_rows_are_said_to_be_so(evaluate, router):
    notes = " ".join(report_of(evaluate(against=router, eval_rows=6))["notes"])
    assert all(text in notes for text in ("too few to tell which", "trained on these rows", "the other 90", "`label`"))


def test_a_label_that_the_model_was_trained_on_is_not_invented(evaluate, tmp_path):
    data = write_rows(tmp_path / "one.jsonl", [{"prompt": "7 refund", "answer": "Shipping"}])
    assert report_of(evaluate(data=data))["metrics"]["confusion"] == {"Shipping": {"billing": 1}}


def test_it_scores_the_rows_that_a_run_has_held_out(evaluate, router, tmp_path, capsys):
    metrics = report_of(evaluate(split_from=router))["metrics"]
    assert (metrics["rows_scored"], metrics["accuracy"]) == (24, report_of(router)["metrics"]["accuracy_after"])
    evaluate("other", expect=2, split_from=router, data=write_rows(tmp_path / "few.jsonl", ticket_rows(9)))
    assert "lacks rows" in capsys.readouterr().err


def test_an_adapter_answers_as_its_merged_model(evaluate, sft, tickets):
    tuned = sft("tuned", data=tickets, lora_rank=4, lr=2e-2, accuracy_rows=0)
    metrics = report_of(evaluate(model=tuned / "adapter", against=tuned / "model", eval_rows=4))["metrics"]
    assert metrics["kl"] < 1e-5 and metrics["loss"] == pytest.approx(
        report_of(tuned)["metrics"]["eval_loss_after"], rel=0.1
    )


def test_it_resumes_without_answering_a_row_twice(evaluate, narrow_model, monkeypatch):
    settings = {"against": narrow_model(), "eval_rows": 8, "batch_size": 2}
    unbroken, calls = (
        evaluate("unbroken", **settings),
        signal_at(monkeypatch, TorchRuntime, "generate", 6, signal.SIGTERM),
    )
    evaluate(expect=143, **settings)
    resumed = evaluate(**settings)
    assert len(calls) == 9 and lines_of(resumed / "answers.jsonl") == lines_of(unbroken / "answers.jsonl")
    assert report_of(resumed)["metrics"]["kl"] == report_of(unbroken)["metrics"]["kl"]


@pytest.mark.plants("min_accuracy")
@pytest.mark.plants("max_drop")
def test_limits_fail_and_the_answers_are_kept(evaluate, router, narrow_model, monkeypatch):
    settings = {"model": narrow_model(), "against": router, "eval_rows": 6}
    folder = evaluate(expect=3, min_accuracy=0.5, max_drop=0.9, **settings)
    assert failed_checks(folder) == {"min_accuracy", "max_drop"} and len(lines_of(folder / "answers.jsonl")) == 6
    monkeypatch.setattr(TorchRuntime, "generate", lambda *_: pytest.fail("it answered again"))
    evaluate(max_drop=1, **settings)


@pytest.mark.plants("finite")
def test_damaged_weights_fail(evaluate, narrow_model, tmp_path):
    model = shutil.copytree(narrow_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, model / "model.safetensors")
    assert failed_checks(evaluate(expect=3, model=model, eval_rows=2)) == {"finite"}


def test_a_changed_metric_file_scores_the_saved_answers_again(evaluate, tmp_path):
    for verdict in (True, False):
        (tmp_path / "mine.py").write_text(f"def right(answer, expected): return {verdict}")
        assert report_of(evaluate(metric=f"{tmp_path}/mine.py:right", eval_rows=2))["metrics"]["accuracy"] == verdict


def test_a_template_without_tools_is_named(evaluate, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    rows = [{"messages": [{"role": "user", "content": "Go"}, call], "tools": [{"name": "f"}]}]
    report = report_of(evaluate(data=write_rows(tmp_path / "calls.jsonl", rows)))
    assert "leaves out its tools" in " ".join(report["notes"]) and "loss" not in report["metrics"]


def test_bad_input_is_refused_before_a_folder_is_made(evaluate, tmp_path, capsys):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished/run.json").write_text(json.dumps({}))
    (tmp_path / "model.gguf").write_text("a web page")
    for settings, message in [
        ({"data": write_rows(tmp_path / "bare.jsonl", [{"prompt": "Hi"}])}, "it has no answer"),
        ({"metric": "number"}, "has no number"),
        ({"metric": "exactly"}, "FILE.py:function"),
        ({"metric": "missing.py:f"}, "there is no missing.py"),
        ({"min_accuracy": 90}, "from 0 to 1"),
        ({"max_drop": 0.1}, "--against"),
        ({"model": tmp_path / "unfinished"}, "has not finished"),
        ({"model": tmp_path / "model.gguf"}, "not a GGUF"),
        ({"against": "http://me:word@127.0.0.1"}, "takes no password"),
    ]:
        assert not evaluate(expect=2, **settings).exists() and message in capsys.readouterr().err


def test_each_run_is_asked_with_its_own_system_prompt_or_else_the_others(evaluate, router, tmp_path, monkeypatch):
    def with_system(name):
        record = shutil.copytree(router, tmp_path / name) / "run.json"
        stored = json.loads(record.read_text())
        record.write_text(json.dumps(stored | {"built_in": stored["built_in"] | {"system": name}}))
        return record.parent

    asked, answer = [], LocalModel.answer

    def watched(model, questions, room):
        asked.append(questions[0].messages[0]["content"])
        return answer(model, questions, room)

    monkeypatch.setattr(LocalModel, "answer", watched)
    first = with_system("first")
    evaluate("plain", against=first, eval_rows=1)
    evaluate("own", against=first, model=with_system("second"), eval_rows=1)
    assert asked == ["first", "first", "first", "second"]
