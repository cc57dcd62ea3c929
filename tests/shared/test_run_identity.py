"""What makes two commands the same run, on runs that today's code begins."""

import json
import shutil
import signal

import pytest

from jobs.bench import quality
from jobs.draft.answers import Answers
from jobs.draft.settings import DraftSettings
from jobs.qat.training import blocks
from shared.data.rows import Record
from shared.training.loop import Trainer
from tests.helpers import report_of, signal_at, strop, token_rows, write_rows
from tests.later_release import become_a_later_release


def interrupted(run, monkeypatch, owner, function, **settings):
    with monkeypatch.context() as patch:
        signal_at(patch, owner, function, 2, signal.SIGTERM)
        return run(expect=143, **settings)


def test_a_run_moves_with_its_inputs_and_resumes(sft_settings, sft, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    shutil.copytree(sft_settings["model"], here / "model")
    write_rows(here / "rows.jsonl", token_rows(30))
    inputs = {"model": here / "model", "data": here / "rows.jsonl"}
    unbroken = sft("unbroken", **inputs)
    interrupted(sft, monkeypatch, Trainer, "step", out="here/run", **inputs)
    there = here.rename(tmp_path / "there")
    inputs = {"model": there / "model", "data": (there / "rows.jsonl").rename(there / "renamed.jsonl")}
    steps = signal_at(monkeypatch, Trainer, "step", 0, None)
    report = report_of(sft("there/run", **inputs))
    assert report["outputs"] == report_of(unbroken)["outputs"] and len(steps) == 2
    assert str(there / "renamed.jsonl") in report["inputs"]


def test_a_file_that_changes_or_goes_to_another_setting_makes_another_run(sft, tmp_path, capsys):
    for folder, names in {"train": "ab", "eval": "c"}.items():
        (tmp_path / folder).mkdir()
        for name in names:
            write_rows(tmp_path / folder / f"{name}.jsonl", token_rows(8, seed=ord(name)))
    inputs = {"data": tmp_path / "train", "eval_data": tmp_path / "eval"}
    sft(**inputs)
    moved = (tmp_path / "train/b.jsonl").rename(tmp_path / "eval/b.jsonl")
    sft(expect=2, **inputs)
    assert f"--data has changed; {moved} has changed" in capsys.readouterr().err
    write_rows(moved.rename(tmp_path / "train/b.jsonl"), token_rows(9))
    sft(expect=2, **inputs)
    assert f"holds another run: {tmp_path}/train/b.jsonl has changed." in capsys.readouterr().err


def test_the_same_bytes_in_another_format_make_another_run(draft, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.txt", token_rows(200))
    draft(stages="prepare", data=data)
    draft(stages="prepare", data=data.rename(tmp_path / "rows.jsonl"), expect=2)
    assert "--data was" in capsys.readouterr().err


@pytest.mark.parametrize("other", ["owner/rows:main:test", "owner/rows:other:train", "owner/rows"])
def test_another_part_of_a_hub_data_set_makes_another_run(draft, monkeypatch, capsys, other):
    monkeypatch.setattr("shared.data.sources.hub_commit", lambda _: "0" * 40)
    monkeypatch.setattr("shared.data.sources.hub_records", lambda *_: (Record("", row) for row in token_rows()))
    for _ in range(2):
        draft(stages="prepare", data="owner/rows:main:train")
    draft(stages="prepare", data=other, expect=2)
    assert f"--data was owner/rows:main:train and is now {other}." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("job", "owner", "function", "settings", "output"),
    [
        ("sft", Trainer, "step", {"template": "alpaca"}, "model"),
        ("qat", blocks, "solve_block", {"data": None, "max_new_tokens": 2, "other_rows": 1}, "model.gguf"),
        ("draft", Answers, "add", {"stages": "regenerate"}, "regenerated.jsonl"),
    ],
)
@pytest.mark.integration
def test_a_run_outlasts_a_change_of_defaults_samples_and_split(
    request, monkeypatch, tmp_path, job, owner, function, settings, output
):
    run = request.getfixturevalue(job)
    unbroken = report_of(run("unbroken", **settings))
    folder = interrupted(run, monkeypatch, owner, function, **settings)
    (folder / "checkpoint/prepared.json").unlink(missing_ok=True)
    become_a_later_release(monkeypatch, tmp_path / "samples")
    report = report_of(run(**settings))
    assert (report["outputs"][output], report["settings"]) == (unbroken["outputs"][output], unbroken["settings"])
    for name in unbroken["metrics"].keys() & {"eval_loss_before", "kl_before", "kl_other_before"}:
        assert report["metrics"][name] == unbroken["metrics"][name]

    anew = report_of(run(overwrite=True, max_kl=1 if job == "qat" else None, **settings))
    assert anew["settings"]["seed"] == 7 and anew["inputs"] != unbroken["inputs"]


def test_bench_keeps_its_text_under_another_python(bench, monkeypatch):
    unbroken = report_of(bench("unbroken"))["metrics"]["quality"]
    interrupted(bench, monkeypatch, quality, "pass_key_metrics")
    monkeypatch.setattr("pydoc_data.topics.topics", {"all": "\n\n".join(f"Paragraph {n}." for n in range(999))})
    assert report_of(bench())["metrics"]["quality"] == unbroken


def test_what_smoke_sets_is_a_default_and_what_the_user_set_is_not(tmp_path, monkeypatch, capsys):
    settings = {"smoke": True, "stages": "prepare", "out": tmp_path}
    assert strop("draft", seed=3, **settings) == 0
    monkeypatch.setitem(DraftSettings.SMOKE, "rows", 5)
    assert strop("draft", seed=3, **settings) == 0 and "holds this run already" in capsys.readouterr().out
    assert strop("draft", **settings) == 2
    assert "holds another run: --seed was 3 and is now 0." in capsys.readouterr().err


def test_run_json_has_the_fields_of_format_3(finished_qat):
    record = json.loads((finished_qat / "run.json").read_text())
    assert list(record) == [
        "format",
        "job",
        "dry_run",
        "settings",
        "defaults",
        "built_in",
        "inputs",
        "split",
        "outputs",
        "written",
        "commits",
    ]
    assert record["format"] == 3 and "seed" in record["defaults"] and "steps" not in record["defaults"]
    assert {part: len(questions) for part, questions in record["split"].items()} == {"held_out": 8, "validation": 4}
    assert record["split"]["held_out"][0] == "029811baab377415c490dcd1b35f2eb8"
    assert record["inputs"]["data"] == [report_of(finished_qat)["inputs"][record["settings"]["data"]] + ".jsonl"]


@pytest.mark.parametrize(
    "text", ['{"format": 4}', '{"format": 3}', '{"format": 2, "job": "qat"}', '{"format": 1}', "[1", "[]"]
)
def test_a_newer_or_damaged_record_is_refused_and_left_alone(sft, tmp_path, capsys, text):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text(text)
    assert (sft(expect=2, overwrite=True) / "run.json").read_text() == text
    assert "damaged, or from a newer Strop" in capsys.readouterr().err
