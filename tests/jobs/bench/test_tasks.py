import re
from types import SimpleNamespace

import pytest
import torch

from jobs.bench import tasks
from jobs.bench.plan import Plan
from shared.model.tiny import tiny_tokenizer
from tests.helpers import report_of, statuses


@pytest.mark.parametrize("task", tasks.TASKS)
def test_each_answer_stands_once_at_its_depth(task):
    tokenizer = tiny_tokenizer()
    [filler] = tokenizer.encode("~")
    row = tasks.task_row(task, [filler] * 2048, tokenizer, "seed")
    text, room = tokenizer.decode(row.ids), row.ids.count(filler)
    assert len(row.ids) == 2048 and sorted(depth for depth, _ in row.answers) == [0, 0, 1, 1, 2, 2, 3, 3]
    for depth, positions in row.answers:
        values = re.findall(r"\d{5}", tokenizer.decode([row.ids[at] for at in positions]))
        assert len(values) == 1 + (task == "several_values")
        for value in values:
            assert text.count(value) == 2 and int(4 * (text[: text.index(value)].count("~") - 0.5) / room) == depth
    for name, value in re.findall(r"value of VAR (\w+) is (\d+)", text):
        assert re.search(rf"VAR (\w+) = {value}\n.*VAR {name} = VAR \1\n", text, re.DOTALL)
    assert tasks.task_row(task, [filler] * 128, tokenizer, "seed") is None


def test_a_question_is_answered_only_if_every_token_is_predicted(monkeypatch):
    predicted = torch.eye(9)[[2, 3, 4, 8, 6, 0]]
    monkeypatch.setattr(tasks, "hidden_states", lambda *_: predicted[None])
    model = SimpleNamespace(device="cpu", lm_head=lambda x: x, set_attn_implementation=str)
    row = tasks.TaskRow([1, 2, 3, 4, 5, 6], [(0, [1, 2]), (1, [3, 4]), (2, [5])])
    assert tasks.answered(model, Plan(torch.ones(1, 1).bool(), 0, 1), row) == [True, False, True]


@pytest.mark.plants("max_drop")
@pytest.mark.plots
def test_a_plan_that_loses_the_far_answers_fails_and_what_dense_fails_is_not_counted(bench, narrow_model, monkeypatch):
    def answered(_, plan, row):
        can = len(row.answers[0][1]) == 5 and len(row.ids) == 1024  # one value, in the shorter rows
        return [can and (plan.is_global.sum() > 1 or depth == 3) for depth, _ in row.answers]

    monkeypatch.setattr(tasks, "answered", answered)
    settings = {"model": narrow_model(), "global_heads": "0.25,0.5", "task_lengths": "1024,1100", "random_plans": 0}
    folder = bench(expect=3, **settings, max_drop=0.7)
    assert report_of(folder)["metrics"]["task_accuracy"] == {"dense": 1, "q25": 0.25, "q50": 1}
    assert [path.name for path in folder.glob("plan-*")] == ["plan-q50.json"]
    assert "Questions that q25 answers" in (folder / "report.html").read_text()


def test_without_a_task_that_counts_the_check_is_skipped(bench, narrow_model):
    assert statuses(bench(model=narrow_model(), max_drop=0, task_lengths=1024))["max_drop"] == "skipped"
