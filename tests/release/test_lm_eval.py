"""--tasks in the real lm-evaluation-harness, on tasks that read local files."""

import json

import pytest
import yaml

from tests.conftest import runner
from tests.helpers import QUICK_QAT, lines_of, report_of, write_rows
from tests.tickets import TOPICS

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def task_file(folder, data, **keys):
    task = {"task": folder.name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    folder.mkdir()
    (folder / "task.yaml").write_text(yaml.safe_dump(task | {"test_split": "test"} | keys))
    return folder / "task.yaml"


def test_its_score_on_gsm8k_is_evals_own(evaluate, test_data, tmp_path):
    import lm_eval.tasks

    with open(f"{lm_eval.tasks.__path__[0]}/gsm8k/gsm8k.yaml") as file:  # noqa: PTH123
        stock = yaml.safe_load(file)
    rows = sorted(lines_of(test_data / "data/eval/gsm8k_train.jsonl"), key=lambda row: len(row["answer"]))[:48]
    data = write_rows(tmp_path / "gsm8k.jsonl", rows)
    kept = {key: stock[key] for key in ("output_type", "doc_to_text", "doc_to_target", "metric_list", "filter_list")}
    task = task_file(tmp_path / "gsm8k_local", data, **kept, generation_kwargs={"until": [], "do_sample": False})
    settings = {"model": INSTRUCT, "max_new_tokens": 96}
    harness = evaluate("harness", data=None, tasks=task, **settings)
    own = evaluate("own", data=data, prompt_format="Question: {question}\nAnswer:", **settings)
    samples = json.loads((harness / "lm-eval.json").read_text())["model"]["samples"]["gsm8k_local"]
    verdicts = [bool(each["exact_match"]) for each in samples if each["filter"] == "flexible-extract"]
    print(f"{sum(verdicts)} of {len(verdicts)} are right")
    assert verdicts == [line["correct"] for line in lines_of(own / "answers.jsonl")] and any(verdicts)
    assert report_of(harness)["metrics"]["accuracy"] == pytest.approx(report_of(own)["metrics"]["accuracy"])


def test_a_gguf_file_writes_and_ranks_as_its_folder(evaluate, router, tickets, tmp_path):
    file = runner("qat", QUICK_QAT | {"steps": 0}, tmp_path)("qat", model=router / "model", data=tickets, format="f32")
    common = {"doc_to_text": "prompt", "doc_to_target": "answer"}
    writes = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    ranks = {
        "output_type": "multiple_choice",
        "doc_to_choice": list(TOPICS.values()),
        "metric_list": [{"metric": "acc"}],
    }
    tasks = [
        task_file(tmp_path / name, tickets, **common, **keys) for name, keys in (("writes", writes), ("ranks", ranks))
    ]
    folder = evaluate(model=file, against=router, data=None, tasks=",".join(map(str, tasks)), eval_rows=9, max_drop=0)
    metrics = report_of(folder)["metrics"]
    assert metrics["tasks"] == metrics["tasks_against"] and metrics["accuracy"] == 1
    evaluate("unknown", expect=2, data=None, tasks="gsm8")
