"""Strop as its users install it: into a new venv outside the checkout, from a wheel and from a git URL."""

import shutil
import sys

import pytest
from packaging.version import Version

from tests.helpers import ROOT, report_of, statuses
from tests.integration.programs import run

PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
AS_A_USER = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
# The real model, on few tokens. The recipe and the sample data must have come along.
QAT = (
    "qat --config smollm2-cpu --layers 7,8 --block-tokens 1024 --sensitivity-tokens 128 --steps 1 --max-new-tokens 8 "
    "--answer-batch 8 --eval-rows 4 --validation-rows 2 --other-rows 0 --samples 0"
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git would hand out, were the working tree committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Everything"]):
        run("git", *command, cwd=folder)
    return folder


def test_a_wheel_with_the_pinned_transformers_and_a_git_url_with_the_newest(repository, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, strop = [tmp_path / "venv/bin/pip", "--no-input"], tmp_path / "venv/bin/strop"

    def transformers_of_a_run():
        run(strop, *QAT.split(), cwd=tmp_path, **AS_A_USER, STROP_CACHE=str(tmp_path / "new cache"))
        assert statuses(tmp_path / "runs/qat/latest")["llama_cpp"] == "passed"  # the first run compiles it
        report = report_of(tmp_path / "runs/qat/latest")
        assert report["metrics"]["kl_after"] < report["metrics"]["kl_before"]
        assert "sample:calibration.jsonl" in report["inputs"] and (tmp_path / "runs/qat/latest/model.gguf").exists()
        return Version(report["environment"]["transformers"])

    run(*pip, "wheel", "--no-deps", f"--wheel-dir={tmp_path}", repository)
    run(*pip, "install", "--no-compile", f"--constraint={ROOT}/constraints.txt", *tmp_path.glob("strop-*.whl"))
    assert transformers_of_a_run() == Version(PINS["transformers"])
    installed = next(tmp_path.glob("venv/lib/python*/site-packages"))
    shipped = run("git", "ls-files", "jobs", "shared", cwd=repository).splitlines()
    assert [name for name in shipped if not (installed / name).exists()] == []

    # The dependencies stay, which saves installing torch twice.
    run(*pip, "uninstall", "--yes", "strop", "transformers")
    run(*pip, "install", "--no-compile", f"git+{repository.as_uri()}")
    assert transformers_of_a_run() >= Version(PINS["transformers"])
    for job in ("sft", "draft", "live", "bench", "eval"):
        run(strop, job, "--smoke", cwd=tmp_path, **AS_A_USER, STROP_CACHE=str(tmp_path / "no engines"))
