"""Each fault in each job ends in a resumed run or one clear message. No input is harmed, and nothing looks finished."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import psutil
import pytest
import torch

from jobs import job_names
from shared.files import sha256
from shared.model.tiny import save_tiny_model
from tests.faults import attempt, start
from tests.helpers import (
    QUICK_BENCH,
    QUICK_DRAFT,
    QUICK_EVAL,
    QUICK_LIVE,
    QUICK_QAT,
    QUICK_SFT,
    closed_port,
    flip_a_byte,
    logged,
    report_of,
    strop,
    token_rows,
    wait_for,
    write_rows,
)
from tests.servers import FaultyEngine, serving
from tests.tickets import ticket_rows

SETTINGS = {
    "qat": QUICK_QAT | {"validate_every": 1, "block_tokens": 512, "eval_rows": 4},
    "sft": QUICK_SFT | {"save_every": 1},
    "draft": QUICK_DRAFT | {"taps": 0, "save_every": 2, "rows": 4, "cache_states": True},
    "eval": QUICK_EVAL | {"eval_rows": 16, "batch_size": 2},
    "live": QUICK_LIVE | {"save_minutes": 0},
    "bench": QUICK_BENCH | {"random_plans": 0, "repeats": 1, "heal_steps": 12, "heal_lr": 3e-3, "quality_rows": 1},
}
# These hold timings, or the run's random name.
UNREPEATABLE = ("results.jsonl", "results.csv", "optimizer")


@dataclass
class Case:
    job: str
    settings: dict
    outputs: dict  # of an unbroken run
    writes: list
    losses: list

    def points(self, *shares):
        return [self.writes[round(share * (len(self.writes) - 1))] for share in shares]

    def assert_unfinished(self):
        """An output may have its name already, but then it is whole."""
        out = self.settings["out"]
        assert not (out / "report.json").exists()
        for name, digest in self.outputs.items():
            assert name in UNREPEATABLE or not (out / name).exists() or sha256(out / name) == digest, name

    def assert_resumes(self, inexact=()):
        last = attempt(self.job, self.settings)
        assert last.code == 0, last.output
        outputs = report_of(self.settings["out"])["outputs"]
        assert outputs.keys() == self.outputs.keys()
        assert all(
            name in (*UNREPEATABLE, *inexact) or digest == self.outputs[name] for name, digest in outputs.items()
        )


@contextmanager
def placed(job, inputs, folder):
    """A job's settings, with an engine of its own for live."""
    data = inputs / ("tickets.jsonl" if job == "eval" else "rows.jsonl")
    settings = SETTINGS[job] | {"model": inputs / "model", "data": data, "out": folder / "run"}
    before = sha256(inputs), sha256(inputs / "model")
    with ExitStack() as stack:
        if job == "live":
            server = stack.enter_context(serving(FaultyEngine(inputs / "model", folder / "share")))
            settings |= {"server": server, "share_dir": folder / "share"}
        yield settings
    assert (sha256(inputs), sha256(inputs / "model")) == before


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_tiny_model(folder / "model", hidden_size=128, intermediate_size=128)
    write_rows(folder / "rows.jsonl", token_rows(60))
    write_rows(folder / "tickets.jsonl", ticket_rows())
    return folder


@pytest.fixture(scope="module", params=job_names())
def unbroken(request, inputs, tmp_path_factory):
    with placed(job := request.param, inputs, tmp_path_factory.mktemp(job)) as settings:
        run = attempt(job, settings)
    assert run.code == 0, run.output
    # Scratch files have random names.
    writes = [name for name in run.writes if not Path(name).name.startswith("tmp") and "/tmp" not in name]
    return job, report_of(settings["out"])["outputs"], writes[: writes.index("report.json")], logged(settings["out"])


@pytest.fixture
def case(unbroken, inputs, tmp_path):
    job, *known = unbroken
    with placed(job, inputs, tmp_path) as settings:
        yield Case(job, settings, *known)


@pytest.mark.parametrize(
    ("fault", "code", "shares"),
    [("SIGTERM", 143, (0.3, 0.6, 1)), ("kill -9", -9, (0.05, 0.4, 0.7, 0.9, 1)), ("full disk", 1, (0, 0.5, 0.8, 1))],
)
@pytest.mark.release
def test_a_run_that_is_broken_again_and_again_ends_as_an_unbroken_one(case, fault, code, shares):
    for point in case.points(*shares):
        run = attempt(case.job, case.settings, fault, point)
        assert run.code == code, f"{point}: {run.output}"
        assert fault != "full disk" or "Free some disk space" in run.message()
        case.assert_unfinished()
    case.assert_resumes()


@pytest.mark.parametrize("share", [0.7, 1])
@pytest.mark.parametrize(
    "damage", [lambda path: os.truncate(path, path.stat().st_size // 2), flip_a_byte], ids=["cut", "flipped"]
)
@pytest.mark.release
def test_damaged_checkpoints_are_made_again(case, share, damage):
    attempt(case.job, case.settings, "kill -9", *case.points(share))
    # live's weights from before the run are the one thing that cannot be made again.
    files = [path for path in case.settings["out"].glob("checkpoint/**/*") if path.is_file()]
    for path in (path for path in files if path.parent.name != "before"):
        if damage is not flip_a_byte or path.suffix == ".safetensors":
            damage(path)
    assert len(files) > 1
    case.assert_resumes(inexact=["drafter"])  # its states now come from one pass, and not token by token
    torch.testing.assert_close(torch.tensor(logged(case.settings["out"])), torch.tensor(case.losses), rtol=5e-3, atol=0)


@pytest.mark.release
def test_running_out_of_memory(case):
    run = attempt(case.job, case.settings, "no memory", "settings.yaml")
    assert run.code == 1 and "Out of memory" in run.message()
    case.assert_unfinished()
    case.assert_resumes()


@pytest.mark.release
def test_a_second_run_on_the_folder_is_refused_and_does_no_harm(case):
    process, wait = start(case.job, case.settings, "pause", *case.points(0.5))
    first = psutil.Process(process.pid)
    wait_for(lambda: first.status() == psutil.STATUS_STOPPED)
    second = attempt(case.job, case.settings | {"overwrite": True})
    first.resume()
    assert second.code == 1 and "Another" in second.message() and set(second.writes) <= {".lock"}
    assert wait().code == 0
    case.assert_resumes()


@pytest.mark.release
def test_an_unwritable_out(case, tmp_path):
    (tmp_path / "file").write_text("mine")
    for run in (
        attempt(case.job, case.settings, "no permission", ".lock"),
        attempt(case.job, case.settings | {"out": tmp_path / "file/run"}),
    ):
        assert run.code == 2 and "Give --out a folder you can write to" in run.message()
    assert (tmp_path / "file").read_text() == "mine" and not any(case.settings["out"].iterdir())


@pytest.mark.parametrize("job", job_names())
@pytest.mark.parametrize("setting", ["model", "data"])
def test_a_hub_that_cannot_be_reached(job, setting, inputs, tmp_path, monkeypatch, capsys):
    with closed_port() as port:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        settings = SETTINGS[job] | {"model": inputs / "model", setting: "owner/name", "out": tmp_path / "run"}
        assert strop(job, **settings) == 1
    assert "network" in capsys.readouterr().err and not any(tmp_path.iterdir())
