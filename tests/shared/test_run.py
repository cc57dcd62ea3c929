import errno
import resource
import subprocess
import sys
import types

import pytest
import torch
from safetensors import SafetensorError

from shared.cluster.settings import ClusterSettings
from shared.entry import run_job
from shared.errors import InputError, OutsideError, ending_of
from shared.files import atomic
from shared.report import Check, Report
from shared.run import open_run
from shared.run_folder import AlreadyFinishedError
from shared.run_identity import find_run
from shared.settings import JobSettings
from shared.storage import save_checkpoint
from tests.helpers import ROOT, report_of


def opened(out=None, inputs=None, kind=JobSettings, **settings):
    settings = kind(out=out and str(out), **settings)
    return open_run(find_run("demo", settings, {"model": lambda _: inputs or {"a": "1"}}), "CPU", ["result"])


def finish(run, value=0.0):
    (run.checkpoint / "candidate").write_text("made")
    return run.finish(Report(checks=[Check.at_most("small", value, 1, "")]), {"result": run.checkpoint / "candidate"})


@pytest.mark.parametrize(("value", "code"), [(0.0, 0), (2.0, 3), (float("nan"), 3)])
def test_a_finished_run_repeats_its_verdict(tmp_path, value, code):
    with opened(tmp_path) as run:
        assert finish(run, value) == code
    assert (tmp_path / "result").exists() == (code == 0)
    with pytest.raises(AlreadyFinishedError) as verdict, opened(tmp_path):
        pass
    assert verdict.value.exit_code == code


def test_an_unfinished_run_is_found_without_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = []
    for seed in (0, 1, 0):
        with opened(seed=seed) as run:
            folders.append(run.folder)
    assert folders[0] == folders[2] != folders[1]
    assert (tmp_path / "runs/demo/latest").resolve() == folders[0].resolve()


@pytest.mark.parametrize(
    ("change", "named"), [({"seed": 5}, "--seed was 0 and is now 5"), ({"inputs": {"a": "2"}}, "a has changed")]
)
def test_another_run_is_refused_by_name_unless_overwritten(tmp_path, change, named):
    with opened(tmp_path) as run:
        finish(run)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=named), opened(tmp_path, **change):
        pass
    assert report_of(tmp_path)["status"] == "passed"
    with opened(tmp_path, overwrite=True, **change):
        assert not (tmp_path / "result").exists() and (tmp_path / "notes.txt").exists()


def test_overwrite_spares_other_folders_and_the_runs_own_input(tmp_path):
    with opened(tmp_path / "run") as run:
        finish(run)
    with pytest.raises(InputError, match="not a Strop run"), opened(tmp_path, overwrite=True):
        pass
    with (
        pytest.raises(InputError, match="would delete"),
        opened(run.folder, {f"{run.folder}/result": ""}, overwrite=True),
    ):
        pass
    assert (run.folder / "result").read_text() == "made"


def test_a_changed_output_is_not_called_finished(tmp_path):
    with opened(tmp_path) as run:
        finish(run)
    (tmp_path / "result").write_text("edited")
    with pytest.raises(InputError, match="gone or changed"), opened(tmp_path):
        pass


def test_the_lock_keeps_a_second_run_out(tmp_path):
    with opened(tmp_path), pytest.raises(OutsideError, match="Another process"), opened(tmp_path, overwrite=True):
        pass


def test_a_log_line_cut_by_a_kill_does_not_spoil_the_next(tmp_path):
    with opened(tmp_path) as run:
        run.log("train", 1, loss=3.0)
        run.log("train", 2, loss=9.0)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "tr')
    with opened(tmp_path) as run:
        run.log("train", 2, loss=2.0)
        assert [entry["loss"] for entry in run.history("train")] == [3.0, 2.0]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError), atomic(tmp_path / "file") as partial:
        partial.write_text("half")
        raise OSError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (InputError("bad \x1b[31mrow"), 2, "bad \\x1b[31mrow"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "Free some disk space"),
        (RuntimeError("CUDA out of memory"), 1, "smaller batches"),
    ],
)
def test_failures_become_one_message_and_an_exit_code(monkeypatch, capsys, error, code, message):
    def run(_):
        raise error

    monkeypatch.setitem(sys.modules, "failing", types.SimpleNamespace(run=run))
    assert run_job("demo", JobSettings, "failing", []) == code
    assert message in capsys.readouterr().err


def test_overwrite_resumes_its_own_unfinished_run(tmp_path):
    with opened(tmp_path, overwrite=True) as run:
        (run.checkpoint / "state").touch()
    with opened(tmp_path, overwrite=True) as run:
        assert (run.checkpoint / "state").exists()


def test_a_terminal_without_unicode_gets_escapes():
    command = [sys.executable, "-c", "from shared import console; console.highlight([('\\u27e6a', True)])"]
    output = subprocess.run(command, cwd=ROOT, env={"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert output.stdout.strip() == b"\\u27e6a"


def test_a_run_from_before_a_setting_existed_had_its_default(tmp_path):
    with opened(tmp_path) as run:
        finish(run)
    for settings, error in [({"leader": "elsewhere"}, AlreadyFinishedError), ({"nodes": 2}, InputError)]:
        with pytest.raises(error), opened(tmp_path, kind=ClusterSettings, **settings):
            pass


def test_a_full_disk_under_a_rust_library_is_one_message_too(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SafetensorError) as failure:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save_checkpoint(tmp_path / "state", {"weight": torch.zeros(1000)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    code, message = ending_of(failure.value)
    assert code == 1 and "Free some disk space" in message and not any(tmp_path.iterdir())
