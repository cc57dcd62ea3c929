"""Prompts that many rows share, and the order of the rows."""

import hashlib
import json
import signal
from types import SimpleNamespace

import pytest

from shared import logs
from shared.config.settings import JobSettings
from shared.data import store as store_module
from shared.data.sources import find_source
from shared.data.split import HELD_OUT, Split, index_rows
from shared.data.store import RowStore
from shared.errors import InputError, Interrupted, raise_on_signals
from shared.run.built_in import BuiltIn
from shared.run.identity import RunSpec
from shared.run.migrations import open_stored_run
from tests.helpers import report_of, write_rows


def chat(*texts, **columns):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": turns, **columns}


def greeted(number):
    return chat("Hello", "Hi", f"Q{number}", f"A{number}")


@pytest.fixture
def store(tmp_path):
    return lambda records, name="a": RowStore(find_source(str(write_rows(tmp_path / f"{name}.jsonl", records))), {})


def parts(data, eval_data=None):
    split = Split(data, eval_data, RunSpec("sft", JobSettings(), [], {}))
    count = 100 if eval_data else max(1, data.questions() // 10)
    return list(split.take(HELD_OUT, count, lambda row, _: [row])), list(data.shuffled(""))


def scored_prompts(rows):
    pairs = (pair for row in rows for pair in zip(row.messages, row.messages[1:], strict=False))
    return {asked["content"] for asked, turn in pairs if turn["role"] == "assistant" and turn.get("weight", 1)}


@pytest.mark.parametrize(
    "record",
    [
        greeted,
        lambda n: chat(["Hello", "Hi", "Hey"][n % 3], "Hi", "How are you?", "Well", f"Q{n}", "A"),
        lambda n: greeted(n // 2) if n % 2 else chat(f"Q{n // 2}", "A"),
    ],
)
def test_chats_that_open_alike_are_split_by_their_own_prompts(store, record):
    held_out, train = parts(store(map(record, range(200))))
    assert (len(held_out), len(train)) == (20, 180)
    assert scored_prompts(held_out).isdisjoint(scored_prompts(train))
    assert all(turn.get("weight", 1) for row in train for turn in row.messages)


@pytest.mark.parametrize("column", [lambda n: {"system": f"Text {n}"}, lambda n: {"tools": [{"name": f"f{n}"}]}])
def test_one_instruction_is_split_by_its_system_prompt_or_tools(store, column):
    held_out, train = parts(store(chat("Go on", "A", **column(n)) for n in range(200)))
    assert (len(held_out), len(train)) == (20, 180)


@pytest.mark.parametrize("answers", [15, 150])
def test_many_answers_to_one_prompt_stay_together_and_come_last(store, answers):
    poems = [chat("A poem", f"Poem {n}", system="Be kind") for n in range(answers)]
    data = store(poems + [chat(f"Q{n}", "A", system="Be kind") for n in range(150)])
    assert [len(data.take_question(each)) for each in data.question_digests()] == [1] * 150 + [answers]


def test_a_greeting_in_the_eval_data_drops_only_the_rows_with_its_prompt(store):
    held_out, train = parts(store(map(greeted, range(50))), store([greeted(0), greeted(99)], "eval"))
    assert scored_prompts(held_out) == {"Q0", "Q99"} and len(train) == 49


def test_sft_holds_out_its_share_of_greeted_chats(sft, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", list(map(greeted, range(100))))
    metrics = report_of(sft(data=data, eval_share=0.1, eval_rows=50, dry_run=True))["metrics"]
    assert (metrics["held_out_examples"], metrics["validation_examples"]) == (10, 5)


def test_a_run_of_an_earlier_release_keeps_its_groups_or_is_refused(tmp_path):
    record = {"job": "sft", "dry_run": False, "settings": {}, "defaults": [], "built_in": {}, "inputs": {}}
    write_rows(tmp_path / "run.json", [record | {"format": 2, "split": {}, "outputs": []}])
    spec = SimpleNamespace(built_in=BuiltIn(values=open_stored_run(tmp_path).record.built_in), resumes=tmp_path)
    path = write_rows(tmp_path / "a.jsonl", list(map(greeted, range(20))))
    assert index_rows(find_source(str(path)), {}, spec).questions() == 1
    write_rows(path, [greeted(0), greeted(1) | {"label": False}])
    with pytest.raises(InputError, match=r"overlooked.*its label"):
        index_rows(find_source(str(path)), {}, spec)


def test_the_order_is_that_of_the_seeded_digests(store):
    def digest(value):
        return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()

    records = [chat(f"Frage {n} ä", "A") for n in range(20)]
    data = store(records * 2)
    assert list(data.question_digests()) == sorted(digest(["Frage", str(n), "ä"]) for n in range(20))
    wanted = sorted(records, key=lambda record: digest(['7"', digest(record)]))
    assert [row.content for row in data.shuffled('7"')] == wanted
    assert data.counts.lines()[0].startswith("20 dropped") and data.counts.lines()[0].endswith("line 21)")


def test_a_signal_interrupts_indexing_and_shuffling(store, monkeypatch):
    data = store([greeted(0)])
    monkeypatch.setattr(store_module, "_hash", lambda _: signal.raise_signal(signal.SIGTERM))
    for work in (lambda: store([greeted(0)]), lambda: next(data.shuffled(""))):
        with raise_on_signals(), pytest.raises(Interrupted):
            work()


def test_indexing_shows_its_progress(store, monkeypatch, capsys):
    monkeypatch.setattr(logs, "_PROGRESS_SECONDS", 0)
    logs.configure_logging()
    store(map(greeted, range(3)))
    assert "Reading rows: 2" in capsys.readouterr().out
