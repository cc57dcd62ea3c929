import json

import pytest

from jobs.qat.gguf.rotation import HEAD
from tests.helpers import failed_checks, report_of


@pytest.fixture
def quantise(qat, router, tickets):
    settings = {"model": router / "model", "data": tickets, "split_from": router, "block_tokens": 256, "steps": 0}
    return lambda **more: qat(**settings | {"eval_rows": 12, "layers": 1} | more)


def test_it_is_scored_on_rows_that_the_teacher_was_not_trained_on_and_trains_on_none(quantise, router):
    folder = quantise()
    own, tuned = (json.loads((each / "run.json").read_text())["split"] for each in (folder, router))
    assert own["held_out"] == tuned["held_out"][:12] and not {*own["validation"]} & {*tuned["held_out"]}
    metrics = report_of(folder)["metrics"]
    assert (metrics["accuracy_before"], metrics["accuracy_after"], metrics["rows_dropped"]) == (1, 1, 12)


@pytest.mark.plants("max_drop")
@pytest.mark.plants("min_accuracy")
def test_a_file_whose_answers_break_fails_by_default(quantise, monkeypatch):
    def shift_the_head(training):
        training.student.update({HEAD: training.student.tensors[HEAD].data.roll(1, 0)})

    monkeypatch.setattr("jobs.qat.job.train_end_to_end", shift_the_head)
    assert "max_drop" in failed_checks(quantise(expect=3))
    assert failed_checks(quantise(expect=3, max_drop=1, min_accuracy=0.1)) & {"max_drop", "min_accuracy"} == {
        "min_accuracy"
    }
