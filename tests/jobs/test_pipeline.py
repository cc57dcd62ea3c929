import json

import pytest
import yaml

from jobs.pipeline_steps import plan
from tests.helpers import QUICK_BENCH, QUICK_DRAFT, QUICK_QAT, QUICK_SFT, lines_of, make, report_of, strop
from tests.tickets import LEARNING, ticket_rows, write_table

QUICK = {"sft": QUICK_SFT, "qat": QUICK_QAT, "draft": QUICK_DRAFT | {"taps": 0}, "bench": QUICK_BENCH}


@pytest.mark.integration
def test_the_jobs_run_on_the_tuned_model_and_are_not_repeated(tiny_model, token_data, tmp_path):
    out = tmp_path / "a b;$(c)"
    variables = [f"{job}_{name}".upper() + f"={value}" for job, each in QUICK.items() for name, value in each.items()]
    variables += [f"MODEL={tiny_model()}", f"DATA={token_data}", f"OUT={out}"]
    stopped = make("pipeline", *variables, "DRAFT_MIN_ACCEPTANCE=4")
    assert "Error 3" in stopped.stderr and not (out / "report.html").exists() and not (out / "bench").exists()
    process = make("pipeline", *variables)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("holds this run already") == 2
    assert {report_of(out / job)["settings"]["model"] for job in ("qat", "draft", "bench")} == {str(out / "sft/model")}
    artefacts, figures = (table["rows"] for table in report_of(out)["tables"])
    assert [row[0] for row in artefacts] == ["original", "sft/model", "qat/model.gguf", "draft/drafter"]
    assert {row[0] for row in figures} == set(QUICK)
    assert all(f'href="{job}/report.html"' in (out / "report.html").read_text() for job in QUICK)

    # Each step has begun anew once, though the command was given twice.
    first = make("pipeline", *variables, "OVERWRITE=1", "QAT_MAX_KL=0")
    assert "Error 3" in first.stderr and report_of(out / "qat")["status"] == "passed"
    second = make("pipeline", *variables, "OVERWRITE=1")
    assert second.returncode == 0 and second.stdout.count("holds this run already") == 1, second.stdout
    assert [each.stdout.count("stays until") for each in (first, second)] == [2, 3]
    assert not (out / "overwriting.json").exists()


def test_a_mistake_in_the_last_job_shows_before_the_first_runs(tmp_path):
    for variable, message in [("BENCH_WINDW=8", "Did you mean BENCH_WINDOW?"), ("BENCH_WINDOW=x", "--window is 'x'")]:
        assert message in make("pipeline", variable, f"OUT={tmp_path}").stderr and not any(tmp_path.iterdir())


def test_a_setting_before_make_and_a_report_of_the_users_stop_it_too(tmp_path):
    for name in ("DRY_RUN", "QAT_LAYERS", "MODEL"):
        assert f"{name} is set in the environment" in make("pipeline", f"OUT={tmp_path}", **{name: "1"}).stderr
    (tmp_path / "report.html").write_text("mine")
    assert "not a pipeline's" in make("pipeline", f"OUT={tmp_path}").stderr
    assert (tmp_path / "report.html").read_text() == "mine"


def config_file(folder, **settings):
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(settings, default=str))))
    return folder / "pipeline.yaml"


def test_each_step_gets_the_output_before_it_and_the_first_ones_split(tmp_path):
    steps = ["sft", {"qat": {"layers": [7, 8]}}, "eval", {"qat": {"bits": "3"}}, {"eval": {"data": "new.csv"}}, "bench"]
    config = config_file(tmp_path, model="owner/base", data="rows.csv", system="Be brief.", out="o", steps=steps)
    found = {step.name: step.settings() for step in plan([f"--config={config}", "--set=qat-2.seed=4"])[1]}
    tuned, files = "o/sft/model", ["o/qat/model.gguf", "o/qat-2/model.gguf"]
    assert [each.model for each in found.values()] == ["owner/base", tuned, files[0], tuned, files[1], tuned]
    assert [getattr(each, "split_from", None) for each in found.values()] == [None, *["o/sft"] * 3, None, None]
    assert (found["qat"].layers, found["qat-2"].seed, found["eval"].against) == ("7,8", 4, "owner/base")
    assert (found["eval-2"].system, found["bench"].system, found["bench"].data) == ("Be brief.", None, None)


def test_eval_takes_the_original_and_the_rows_from_a_step_that_has_its_own(tmp_path):
    config = config_file(tmp_path, out="o", steps=[{"sft": {"config": "lora-8b", "data": "a.csv"}}, "qat", "eval"])
    settings, steps = plan([f"--config={config}"])
    last = steps[-1].settings()
    assert (settings.model, last.against, last.data, last.split_from) == (*["Qwen/Qwen3-8B"] * 2, "a.csv", "o/sft")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["sft", "qta"], "Did you mean qat?"),
        (["sft", {"eval": {"metrik": "label"}}], "Did you mean metric?"),
        (["sft", {"qat": {"bits": "many"}}], "Step qat: --bits is 'many'"),
        ([{"sft": {"out": "there"}}], "the pipeline decides"),
        ([{"sft": "fast"}], "`setting: value`"),
        ([], "has no steps"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, capsys, steps, message):
    assert strop("pipeline", config=config_file(tmp_path, steps=steps), out=tmp_path / "out") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.integration
def test_a_table_of_tickets_becomes_a_file_that_is_scored_on_the_same_rows(narrow_model, tmp_path, capfd):
    rows = [
        dict(zip(("id", "topic", "team"), [*row["prompt"].split(), row["answer"]], strict=True))
        for row in ticket_rows()
    ]
    common = {
        "model": narrow_model(),
        "data": write_table(tmp_path / "tickets.csv", rows),
        "out": (out := tmp_path / "out"),
    }
    common |= {"prompt_format": "{id} {topic}", "columns": {"answer": "team"}}
    quantise = {name: x for name, x in QUICK_QAT.items() if name not in ("eval_rows", "steps")} | {"format": "q8_0"}
    steps = [{"sft": QUICK_SFT | LEARNING}, {"qat": quantise}, {"eval": {"max_new_tokens": 12}}]

    assert strop("pipeline", config=config_file(tmp_path, **common, steps=steps), set="qat.layers=5") == 2
    assert "dry run of qat" in capfd.readouterr().err and not out.exists()
    assert strop("pipeline", config=tmp_path / "pipeline.yaml") == 0
    held_out = [json.loads((out / job / "run.json").read_text())["split"]["held_out"] for job in ("sft", "qat")]
    assert held_out[0] == held_out[1] and len(lines_of(out / "eval/answers.jsonl")) == 24
    artefacts = report_of(out)["metrics"]["artefacts"]
    assert [(each["accuracy"], each["rows"]) for each in artefacts.values()] == [(0, 24), (1, 24), (1, 24)]
    assert artefacts["qat/model.gguf"]["bytes"] == (out / "qat/model.gguf").stat().st_size
    assert all(each["tokens_per_second"] > 0 for each in artefacts.values())
