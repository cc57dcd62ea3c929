"""Data that is mostly lost, or means something else to this model, is refused by every job."""

import shutil
from functools import partial

import pytest

from jobs import job_names
from shared.model.tiny import tiny_tokenizer
from tests.conftest import runner
from tests.helpers import QUICK_LIVE, report_of, token_rows, write_rows
from tests.servers import FaultyEngine, serving
from tests.tickets import ticket_rows

EMPTY = {"prompt": "", "answer": "Nothing was asked."}


@pytest.fixture(params=[name for name in job_names() if name != "eval"])  # it takes no token ids
def job(request, narrow_model, tmp_path):
    if request.param != "live":
        yield partial(request.getfixturevalue(request.param), taps=0 if request.param == "draft" else None)
        return
    with serving(FaultyEngine(narrow_model(), tmp_path / "share")) as url:
        yield runner("live", QUICK_LIVE | {"server": url, "share_dir": tmp_path / "share"}, tmp_path)


def test_more_than_a_fifth_is_refused_with_the_flag_that_allows_it(job, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", token_rows(40) + [EMPTY] * 11)
    assert not job(data=data, expect=2).exists()
    message = capsys.readouterr().err
    assert "22% of the rows of --data" in message and "11 dropped: its prompt or text is empty" in message
    assert "add --max-unusable 0.22" in message
    assert report_of(job(data=data, max_unusable=0.22, dry_run=True))["metrics"]["rows_dropped"] == 11


def test_eval_refuses_it_too(evaluate, tmp_path, capsys):
    evaluate(data=write_rows(tmp_path / "rows.jsonl", ticket_rows(40) + token_rows(11)), expect=2)
    assert "22% of the rows of --data" in capsys.readouterr().err


def test_repeats_count_on_neither_side(sft, tmp_path):
    for empty, code in [(10, 0), (11, 2)]:
        sft(data=write_rows(tmp_path / "rows.jsonl", token_rows(40) * 5 + [EMPTY] * empty), dry_run=True, expect=code)


def test_the_rows_that_a_job_has_tokenised_stand_for_the_others(qat, tmp_path, capsys):
    too_long = [row | {"prompt": row["prompt"] * 20} for row in token_rows(1000, seed=1)]
    qat(data=write_rows(tmp_path / "rows.jsonl", token_rows(1000) + too_long), max_length=64, expect=2)
    assert "its prompt fills --max-length 64" in capsys.readouterr().err


def test_regenerated_answers_are_refused_under_another_tokenizer(job, finished_draft, narrow_model, tmp_path, capsys):
    other = shutil.copytree(narrow_model(), tmp_path / "other")
    tiny_tokenizer(300).save_pretrained(other)
    job(model=other, data=finished_draft / "regenerated.jsonl", expect=2)
    assert "was written with another tokenizer" in capsys.readouterr().err
