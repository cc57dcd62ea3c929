"""Every command in the README and the docs, as a shell reads it.

Those that take a CPU no more than a few minutes run as they stand, on the real model. The other commands of a job run
with --dry-run, and a tiny model stands in for a large one. The walk-through has a test of its own.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from jobs import job_names
from jobs.__main__ import main
from jobs.pipeline_steps import plan
from shared.data.sources import SAMPLES
from shared.model.tiny import save_tiny_model
from tests.helpers import QUICK_BENCH, QUICK_DRAFT, QUICK_SFT, ROOT, make, report_of, strop
from tests.servers import FaultyEngine, serving
from tools import launch
from tools.submission import flags as flags_of

PROGRAMS = ("make", "strop", "docker", "kubectl", "pip", "python", "vllm", ".venv/bin/python")
IN_FULL = (
    "strop sft --data data/chats.jsonl --lora-rank 16",
    "strop sft --smoke --device cpu --gpus 2",
    "make qat STUDENT=data/old.gguf CONVERT=1 FORMAT=q2_0",
)
# These start no job. test_install.py, test_images.py, test_estimates.py and the integration tests of Kubernetes,
# live and the simulated device run their like, and docs/untested.md names those that need a Docker engine.
ELSEWHERE = ("pip install", "kubectl", "python -m sglang", "vllm serve", "python -m benchmarks.memory")
ELSEWHERE += ("docker build", "docker run", "docker compose build", ".venv/bin/python tests/simulated_device.py")
PLACEMENT = ("RUNNER=", "OVERLAY=", "WAIT=")
SERVER, LARGE_MODEL = "http://127.0.0.1:30000", "Qwen/Qwen3-8B"


def documented_commands():
    """The words of each command. The shell finds no program, and those that the docs use only print their arguments."""
    stand_ins = "".join(f"{name}() {{ printf '%s\\0' {name} \"$@\"; echo; }}\n" for name in PROGRAMS)
    commands = []
    for page in [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs/walkthrough.md"})]:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
            script = f"set -e; cd /; PATH=/nonexistent; openssl() {{ :; }}; cp() {{ :; }}\n{stand_ins}{block}"
            printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
            commands += [tuple(line.split("\0")[:-1]) for line in printed.splitlines()]
    return [command for command in dict.fromkeys(commands) if not " ".join(command).startswith(ELSEWHERE)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the files and the earlier runs that the commands name. The first is the README's first command."""
    folder = tmp_path_factory.mktemp("project")
    samples = {"chats.jsonl": "conversations.jsonl", "gsm8k_train.jsonl": "prompts.jsonl", "facts.jsonl": "facts.jsonl"}
    samples["questions.jsonl"] = "sums.jsonl"
    pairs = ",".join(f'{{"instruction": "Add 1 to {n}.", "input": "", "output": "{n + 1}"}}' for n in range(40))
    for place in (folder, folder / "data"):
        (place / "inbox").mkdir(parents=True)
        for name, sample in samples.items():
            shutil.copy(SAMPLES / sample, place / name)
        for name in ("alpaca.json", "alpaca_en_demo.json"):
            (place / name).write_text(f"[{pairs}]")
        for name in ("book.txt", "wikitext2_valid.txt"):
            paragraphs = (SAMPLES / "prose.txt").read_text().split("\n\n") * 40
            (place / name).write_text("\n\n".join(f"{number}. {text}" for number, text in enumerate(paragraphs)))
    save_tiny_model(folder / LARGE_MODEL, "qwen3", num_hidden_layers=4, max_position_embeddings=40960)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run_make(patch, "qat", "LAYERS=7,8") == 0
        assert strop("bench", **QUICK_BENCH | {"quality_rows": 1, "random_plans": 0}) == 0
        assert strop("sft", **QUICK_SFT, model=LARGE_MODEL) == 0
        assert strop("draft", **QUICK_DRAFT, model=LARGE_MODEL, out="their") == 0
    shutil.copy(folder / "runs/qat/latest/model.gguf", folder / "data/old.gguf")
    return folder


def run_make(monkeypatch, job, *assignments):
    """Do what Make's target does, with the job in this process. For a container, that ends with its settings."""
    codes = []

    def run_here(_, command, __):
        codes.append(main(command[command.index("jobs") + 1 :]))
        raise SystemExit

    def run_submitted(submission):
        codes.append(main([job, *flags_of(submission.values)]))

    monkeypatch.setattr("os.execve", run_here)
    monkeypatch.setattr(launch.compose, "run", run_submitted)
    monkeypatch.setattr(launch.kubernetes, "submit", run_submitted)
    with suppress(SystemExit):
        launch.launch(job, dict(each.split("=", 1) for each in assignments))
    return codes[0]


@pytest.mark.parametrize("command", documented_commands(), ids=" ".join)
def test_a_documented_command(command, project, tmp_path, monkeypatch):
    line, (program, *words) = " ".join(command), command
    if program == "make" and words[0] not in job_names():
        assert make("--dry-run", *words).returncode == 0
        if words[0] == "pipeline":
            given = dict(each.split("=", 1) for each in words[1:] if not each.startswith(PLACEMENT))
            plan(flags_of(launch.values_of("pipeline", given)))
        return
    monkeypatch.chdir(project)
    if "TASKS=" in line:
        pytest.importorskip("lm_eval")
    if program == "docker":
        words = words[words.index("run") + 1 :]
    # A dry run leaves no server up. The integration tests of live keep one serving.
    words = [word.replace("/mnt/runs", str(tmp_path)) for word in words if word != "KEEP_SERVING=1"]
    with ExitStack() as stack:
        if SERVER in line:
            engine = FaultyEngine(project / LARGE_MODEL, tmp_path / "share")
            url = stack.enter_context(serving(engine))
            words = [word.replace(SERVER, url) for word in words]
            monkeypatch.setenv("STROP_SHARE_DIR", str(tmp_path / "share"))
        if "ROLLBACK" in line:
            assert strop("live", server=url, data="facts.jsonl", max_steps=2, lr=3e-4, dtype="fp32") == 0
            assert not engine.holds(engine.loaded)
        elif line not in IN_FULL:
            monkeypatch.setenv("STROP_DRY_RUN", "1")
        if line in IN_FULL and program == "strop":
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            assert subprocess.run([sys.executable, "-m", "jobs", *words], env=environment).returncode == 0
        else:
            assert (run_make(monkeypatch, *words) if program == "make" else main(words)) == 0
        assert "ROLLBACK" not in line or engine.holds(engine.loaded)


def test_the_first_command_of_the_readme_leaves_what_it_says(project):
    assert documented_commands()[0] == ("make", "qat", "LAYERS=7,8")
    assert set(IN_FULL) <= set(map(" ".join, documented_commands()))
    first = min((project / "runs/qat").glob("[0-9]*"))
    assert report_of(first)["status"] == "passed" and (first / "report.html").exists()
