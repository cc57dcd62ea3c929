import importlib.util
import sqlite3

import pytest

from tests.helpers import logged, report_of


def test_a_tracker_that_is_not_installed_is_left_out(sft, monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == "wandb" else find(name, *more))
    assert not (sft(report_to="WandB") / "trackers").exists() and "pip install wandb" in capsys.readouterr().out


@pytest.mark.integration
def test_a_tracker_that_raises_or_hangs_does_not_end_the_run(sft, tmp_path, monkeypatch, capsys):
    (tmp_path / "wandb.py").write_text("raise ConnectionError('no route to https://me:word@tracker.invalid')")
    (tmp_path / "mlflow.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("shared.run.trackers._LAST_SECONDS", 20)
    assert report_of(sft(report_to="wandb,mlflow"))["status"] == "passed"
    shown = capsys.readouterr().out
    assert "wandb failed: ConnectionError" in shown and "did not end" in shown and "me:word" not in shown


@pytest.mark.release
def test_the_real_trackers_get_each_step(sft, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    folder = sft(report_to="tensorboard,wandb,mlflow")
    assert "--report-to" not in capsys.readouterr().out
    losses, events = (
        [loss for loss, _ in logged(folder)],
        EventAccumulator(str(folder / "trackers/tensorboard")).Reload(),
    )
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(losses)
    assert events.Scalars("report/eval_loss_after")[0].value == pytest.approx(
        report_of(folder)["metrics"]["eval_loss_after"]
    )
    query = "SELECT value FROM metrics WHERE key = 'train/loss' ORDER BY step"
    assert [x for (x,) in sqlite3.connect(folder / "trackers/mlflow.db").execute(query)] == pytest.approx(losses)
    [file] = folder.glob("trackers/wandb/offline-run-*/*.wandb")
    assert file.read_bytes().count(b"train/loss") >= len(losses)
    sft(overwrite=True, seed=1)  # their files are the run's own
    assert not (folder / "trackers").exists()
