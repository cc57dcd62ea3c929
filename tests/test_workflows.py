"""The hosted workflows' own shell code, with a stand-in for the docker client. actionlint checks the rest."""

import shutil
import subprocess

import pytest
import yaml

from tests.helpers import ROOT

# `compose run --rm JOB --smoke --out FOLDER` has the folder as its seventh argument.
WRITES_A_REPORT = 'mkdir -p "$7" && touch "$7/report.json"'


def steps_of(workflow):
    jobs = yaml.safe_load((ROOT / ".github/workflows" / workflow).read_text())["jobs"]
    return [step for job in jobs.values() for step in job["steps"]]


@pytest.mark.parametrize("workflow", ["ci.yml", "images.yml"])
@pytest.mark.parametrize(
    ("config", "run", "passes"),
    [
        ("echo qat; echo sft", WRITES_A_REPORT, True),
        ("exit 1", WRITES_A_REPORT, False),
        ("echo qat; exit 1", WRITES_A_REPORT, False),
        ("true", WRITES_A_REPORT, False),
        ("echo qat; echo sft", f'{WRITES_A_REPORT}; test "$4" = sft', False),
        ("echo qat", "true", False),
    ],
    ids=["sound", "config fails", "config is cut short", "no service", "a job fails", "no report"],
)
def test_the_smoke_step_passes_only_when_every_job_did(tmp_path, workflow, config, run, passes):
    shutil.copytree(ROOT / ".github", tmp_path / ".github")
    (tmp_path / "docker").write_text(f'#!/bin/sh\nif [ "$2" = run ]; then {run}; else {config}; fi\n')
    (tmp_path / "docker").chmod(0o755)
    [step] = [step for step in steps_of(workflow) if "smoke" in step.get("name", "")]
    process = subprocess.run(["bash", "-ec", step["run"]], cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert (process.returncode == 0) == passes and not step.get("continue-on-error")
    assert not passes or len(list(tmp_path.glob("runs/*/*/report.json"))) == 2


@pytest.mark.parametrize(
    ("image", "registry"),
    [
        ("owner/strop:1", ""),
        ("strop:1", ""),
        ("a.example/b/strop:1", "a.example "),
        ("host:5000/strop:1", "host:5000 "),
    ],
)
def test_the_login_is_to_the_images_registry(tmp_path, image, registry):
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$*"\n')
    (tmp_path / "docker").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "IMAGE": image, "USERNAME": "me"}
    called = subprocess.check_output(["bash", "-ec", steps_of("images.yml")[-1]["run"]], env=environment, text=True)
    assert called.splitlines()[:2] == [f"login {registry}--username me --password-stdin", f"push {image}"]
