"""The names that the user docs of a release show. Users' scripts depend on them, so the lists only grow.

They are written out, and not read from today's docs, so that renaming a thing in both code and docs fails.
"""

import contextlib
import csv
import fnmatch
import importlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml

from jobs import settings_class
from jobs.__main__ import main
from jobs.bench.api import load
from jobs.live.plugin.strop_export import SWITCH
from shared.config.parsing import parse_settings
from shared.engines.settings import API_KEY_VARIABLE
from shared.errors import InputError
from tests.checks import checks_of
from tests.conftest import runner
from tests.helpers import QUICK_LIVE, ROOT, lines_of, make, report_of
from tests.servers import FaultyEngine, serving
from tools import launch
from tools.submission import pairs

NAMES = yaml.safe_load(Path(__file__).with_name("documented_names.yaml").read_text())
JOBS = ("qat", "sft", "draft", "live", "bench", "eval")


def documented(section, kind):
    common = NAMES["every job"].get(kind, "") if section in JOBS else ""
    return set(f"{common} {NAMES[section].get(kind, '')}".split())


def runs_of(job, request, folder):
    """Runs that between them have every documented file and metric."""
    if job == "live":
        with serving(FaultyEngine(request.getfixturevalue("narrow_model")(), folder / "share")) as url:
            live = runner("live", QUICK_LIVE | {"server": url, "share_dir": folder / "share"}, folder)
            return [live("dry", dry_run=True), live()]
    run = request.getfixturevalue("evaluate" if job == "eval" else job)
    if job == "eval":
        return [run("dry", dry_run=True), run(against=request.getfixturevalue("router"), eval_rows=4)]
    if job == "qat":
        student = run("first", layers=0, steps=0) / "model.gguf"
        return [run("dry", dry_run=True), run(student=student, layers=1, steps=0, other_rows=1)]
    if job == "sft":
        failing = {"samples": 1, "sample_tokens": 1, "min_stop_share": 1}
        return [run("dry", dry_run=True), run(lora_rank=2), run("failed", expect=3, **failing)]
    if job == "draft":
        return [run("dry", dry_run=True), run(), run("failed", expect=3, min_acceptance=4)]
    return [run("dry", dry_run=True), run(heal_steps=12, heal_lr=3e-3)]


def no_job(*_):
    raise InputError("There is no job")


@pytest.mark.plots
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.integration
def test_a_job_keeps_its_flags_variables_recipes_files_metrics_and_checks(job, request, tmp_path, monkeypatch):
    with pytest.raises(SystemExit), contextlib.redirect_stdout(io.StringIO()) as shown:
        monkeypatch.setattr(sys, "argv", [job, "--help"])
        monkeypatch.delitem(sys.modules, f"jobs.{job}.__main__", raising=False)
        runpy.run_module(f"jobs.{job}", run_name="__main__")
    assert {f"--{flag}" for flag in documented(job, "flags")} <= set(shown.getvalue().split())

    parse_settings(job, settings_class(job), [f"--no-{flag}" for flag in documented(job, "negated")])

    # Each flag is a Make variable, and each value that the docs show is one that it takes.
    started = []
    for name in documented(job, "flags"):
        with pytest.raises(InputError, match="There is no job"), monkeypatch.context() as patch:
            patch.setattr("tools.submission.parse_settings", no_job)
            launch.launch(job, {name.upper().replace("-", "_"): "1", "RUNNER": "docker"})
    with monkeypatch.context() as patch:
        patch.setattr("os.execve", lambda *command: sys.exit(started.append(command)))
        patch.setattr(launch, "install", lambda *_: None)
        for example in documented(job, "values"):
            with pytest.raises(SystemExit):
                launch.launch(job, dict(each.split("=") for each in example.split("+")))
    assert len(started) == len(documented(job, "values")) > 0

    folders = runs_of(job, request, tmp_path)
    reports = [report_of(folder) for folder in folders]
    assert [name for name in documented(job, "files") if not any((each / name).exists() for each in folders)] == []
    assert documented(job, "report") <= reports[-1].keys()
    assert documented(job, "metrics") <= {name for report in reports for name in report["metrics"]}
    for name in documented(job, "checks"):
        assert any(fnmatch.fnmatch(name, pattern) for pattern in checks_of(job)), name
    assert all({"stage", "step"} <= line.keys() for line in lines_of(folders[1] / "metrics.jsonl"))
    for file, keys in NAMES[job].get("lines", {}).items():
        path = folders[1] / file
        rows = list(csv.DictReader(path.read_text().splitlines())) if file.endswith(".csv") else lines_of(path)
        assert set(keys.split()) <= rows[-1].keys(), file

    if job == "bench":
        assert {"gate_dense", "gate_q25", "gate_q25-healed", "healed_q25"} <= {x["name"] for x in reports[1]["checks"]}
        for model in (
            load(folders[1] / "model-q25"),
            load(reports[1]["settings"]["model"], plan=folders[1] / "plan-q25.json"),
        ):
            assert model.tokenizer.decode(model.generate("The history of the bicycle", new_tokens=2))


def test_the_commands_and_modules_keep_their_names(monkeypatch, capsys, tmp_path):
    targets = make("--print-data-base", "--question", "help").stdout
    assert [name for name in documented("make", "targets") if f"\n{name}:" not in targets] == []
    assert [name for name in documented("make", "variables") if not re.search(rf"\n{name} :?= ", targets)] == []
    compose = "".join(path.read_text() for path in ROOT.glob("docker-compose*"))
    assert documented("make", "compose") <= set(re.findall(r"\w+", re.sub("#.*", "", compose)))
    submitted, placement = [], dict.fromkeys(documented("make", "placement"), "x")
    monkeypatch.setattr("tools.kubernetes.submit", submitted.append)
    launch.launch("qat", placement | {"RUNNER": "k8s"})
    assert submitted[0].placement == placement
    with pytest.raises(SystemExit, match=r"^0$"):
        launch.launch("qat", {"HELP": "1"})
    assert (API_KEY_VARIABLE, SWITCH) == ("STROP_API_KEY", "STROP_SHARE_DIR")
    of_pipeline = documented("make", "pipeline")
    assert len(pairs(launch.values_of("pipeline", dict.fromkeys(of_pipeline, "1")))) == len(of_pipeline)
    assert [name for name in documented("make", "paths") if not (ROOT / name).exists()] == []
    assert main(["--help"]) == 0 and set(JOBS) <= set(capsys.readouterr().out.split())

    monkeypatch.setenv("STROP_CACHE", str(tmp_path))
    for engine, version in importlib.import_module("shared.engines.install").VERSIONS.items():
        (folder := tmp_path / f"engines/{engine}-{version}-cpu").mkdir(parents=True)
        (folder / "installed.txt").touch()
    monkeypatch.delitem(sys.modules, "shared.engines.install")
    for engine in ("sglang", "vllm"):
        monkeypatch.setattr(sys, "argv", ["install", engine, "--cpu"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_module("shared.engines.install", run_name="__main__")

    assert isinstance(runpy.run_path(str(ROOT / "jobs/live/plugin/strop_export.py"))["VllmWorker"], type)
