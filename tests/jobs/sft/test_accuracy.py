import pytest

from tests.helpers import failed_checks, report_of, statuses, write_rows
from tests.tickets import LEARNING, ticket_rows


def test_accuracy_is_reported_before_and_after_on_rows_of_each_class(router):
    report = report_of(router)
    metrics = report["metrics"]
    assert (metrics["metric"], metrics["accuracy_before"], metrics["accuracy_after"]) == ("label", 0, 1)
    assert metrics["confusion_after"] == {name: {name: 8} for name in ("billing", "shipping", "technical")}
    assert "tickets.jsonl passed" in report["verdict"] and "100.0% (before: 0.0%)" in report["verdict"]


@pytest.mark.plants("max_drop")
@pytest.mark.plants("min_accuracy")
def test_a_drop_beyond_doubt_fails_by_default(sft, router, tmp_path):
    rows = ticket_rows()
    wrong = write_rows(tmp_path / "wrong.jsonl", [row | {"answer": "billing"} for row in rows[24:]])
    settings = LEARNING | {"model": router / "model", "data": wrong, "max_steps": 20, "samples": 1, "sample_tokens": 8}
    settings["eval_data"] = write_rows(tmp_path / "right.jsonl", rows[:24])
    folder = sft(expect=3, **settings)
    assert "max_drop" in failed_checks(folder) and not (folder / "model").exists()
    samples = next(table for table in report_of(folder)["tables"] if table["title"].startswith("Greedy"))
    assert samples["rows"][0][1] == samples["rows"][0][2] and samples["columns"][1] == "expected"
    assert failed_checks(sft(expect=3, max_drop=1, min_accuracy=0.5, **settings)) == {"eval_loss", "min_accuracy"}


def test_rows_too_few_to_show_any_drop_skip_the_check(sft, router, tickets, tmp_path):
    (tmp_path / "mine.py").write_text("def same(answer, expected): return answer == expected")
    folder = sft(model=router / "model", data=tickets, accuracy_rows=3, metric=f"{tmp_path}/mine.py:same", lr=1e-4)
    assert statuses(folder)["max_drop"] == "skipped" and str(tmp_path) not in (folder / "model/README.md").read_text()
    assert "mine.py:same" in report_of(folder)["commands"]["Quantise it"]


def test_a_limit_on_rows_that_cannot_be_scored_is_refused_before_training(sft, capsys):
    assert not sft(expect=2, min_accuracy=0.5).exists() and "no metric suits" in capsys.readouterr().err


def test_a_cpu_scores_fewer_long_answers_unless_told_otherwise(sft, tickets, monkeypatch):
    monkeypatch.setattr("shared.evaluation.held_out._CPU_TOKENS", 100)
    for rows, scored in ((None, 16), (20, 20)):
        folder = sft(str(rows), data=tickets, eval_share=0.25, accuracy_rows=rows)
        assert report_of(folder)["metrics"]["rows_scored"] == scored
