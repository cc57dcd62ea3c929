import fcntl
import json
import os
import shutil
import signal
from contextlib import nullcontext

import pytest
import torch

from jobs.live.gradients import SharedModel
from jobs.live.model import save_served
from jobs.live.patch import Patch
from jobs.live.updates import UpdateLoop
from jobs.live.verify import SERVER_CHECKS
from shared.model.loading import load_model, open_model
from shared.model.tiny import save_tiny_model
from tests.helpers import QUICK_LIVE, planting, report_of, signal_at, statuses, strop, wait_for, write_rows
from tests.killed_trainer import killed_in_an_update
from tests.servers import FaultyEngine, serving


def test_a_run_trains_the_server_saves_its_weights_and_can_be_undone(live, engine, tiny_model):
    original = {path: path.read_bytes() for path in tiny_model().iterdir()}
    folder = live()
    metrics = report_of(folder)["metrics"]
    assert set(statuses(folder).values()) == {"passed"} and set(SERVER_CHECKS) < set(statuses(folder))
    assert metrics["server_loss_after"] < metrics["server_loss_before"] - 0.1 and metrics["logprob_gap"] < 1e-3
    assert engine.version == metrics["weight_version"] != "default" and not engine.paused
    assert all(0 < share <= 1 for share in metrics["changed_share_by_layer"].values())
    assert engine.holds(load_model(folder / "model", False, dtype=torch.bfloat16).state_dict())
    assert original == {path: path.read_bytes() for path in tiny_model().iterdir()}
    at = engine.routes.index("/pause_generation")
    assert engine.routes[at + 1 : at + 4] == ["/flush_cache", "/update_weight_version", "/continue_generation"]
    live(rollback=folder)
    assert engine.holds(engine.loaded) and engine.version == "default"


def test_the_kl_term_keeps_the_model_near_its_start_and_reworded_questions_are_asked(live, tiny_model, tmp_path):
    rows = [{"prompt": [6, 8, 9], "answer": [40]}]
    questions = [{"prompt": [7, 8, 9], "answer": [70]}, {"prompt": [7, 8, 9], "answer": [80]}]
    files = {"data": questions[:1], "kl_data": rows, "recall_data": questions}
    given = {name: write_rows(tmp_path / f"{name}.jsonl", each) for name, each in files.items()}
    ids, divergences = torch.tensor([[6, 8, 9]]), []
    start = load_model(tiny_model(), False)(ids).logits.log_softmax(-1)
    for weight in (0, 5):
        folder = live(str(weight), **given, kl_weight=weight, max_steps=6, lr=1e-3, max_regression=9, sample_tokens=1)
        now = load_model(folder / "model", False).float()(ids).logits.log_softmax(-1)
        divergences.append((start.exp() * (start - now)).sum().item())
        live(rollback=folder)
    metrics = report_of(tmp_path / "0")["metrics"]
    assert divergences[1] < 0.5 * divergences[0] and (metrics["recall_before"], metrics["recall_after"]) == (0, 0.5)


def test_bf16_compute_learns_as_much_as_fp32(live):
    wide = live("wide")
    live(rollback=wide)
    losses = [report_of(folder)["metrics"]["server_loss_after"] for folder in (wide, live("narrow", dtype="bf16"))]
    assert losses[1] == pytest.approx(losses[0], abs=0.05)


def test_a_second_run_goes_on_with_the_optimiser_and_is_undone_first(live, engine, capsys):
    both, unbroken = live("both", max_steps=4), engine.weights()
    live("both", max_steps=4, overwrite=True, expect=2)
    live(rollback=both)
    live("both", max_steps=4, expect=2)
    first, after_first = live("first"), engine.weights()
    second = live("second", seed=0)
    assert "goes on from its step 2" in capsys.readouterr().out
    assert sum((x.float() - unbroken[name]).abs().mean() for name, x in engine.weights().items()) < 1e-3
    live(rollback=first, expect=2)
    live(rollback=second)
    assert engine.holds(after_first)


@pytest.mark.parametrize(
    ("check", "fault", "settings"),
    [
        planting("scoring", "stale scoring", {"lr": 1e-3, "max_regression": 9}),
        planting("decoding", "stale decoding", {"lr": 1e-3, "max_regression": 9, "max_gap": 0.01}),
        planting("prefix_cache", "no flush", {}),
        planting("guard", None, {"lr": 1}),
        planting("learnt", None, {"lr": 1e-30}),
        planting("scoring", "another model", {}),
    ],
)
def test_a_failed_check_leaves_the_weights_as_they_were(live, engine, fault, settings, check):
    engine.fault = fault
    folder = live(expect=3, **settings)
    assert statuses(folder)[check] == "failed" and not (folder / "model").exists()
    assert engine.holds(engine.loaded) and not engine.paused and engine.version == "default"


@pytest.mark.plants("finite")
def test_a_gradient_that_is_not_finite_is_never_written(live, engine, monkeypatch):
    backward, good = SharedModel.backward, []

    def poisoned(model, *arguments):
        good.append(engine.weights())
        if len(good) == 2:
            model.module.model.norm.weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor(0), torch.inf))
        return backward(model, *arguments)

    monkeypatch.setattr(SharedModel, "backward", poisoned)
    assert statuses(live(expect=3))["finite"] == "failed"
    assert engine.holds(good[1]) and not engine.holds(good[0]) and engine.routes.count("/pause_generation") == 1


@pytest.mark.plants("saved_model")
def test_a_saved_model_that_differs_fails(live, monkeypatch):
    monkeypatch.setattr("jobs.live.job.save_served", lambda _, source, to, __: shutil.copytree(source.folder, to))
    assert statuses(live(expect=3))["saved_model"] == "failed"


def test_an_engine_that_cannot_flush_is_not_written_to_or_left_paused(live, engine, monkeypatch):
    monkeypatch.setattr("jobs.live.served._WATCHDOG", "")
    monkeypatch.setattr("shared.engines.client._LONGEST_WAIT_SECONDS", 0)
    engine.fault = "busy"
    for settings in ({}, {"recover": True}):
        live(expect=1, **settings)
        assert engine.holds(engine.loaded) and not engine.paused
    engine.fault = None
    live()


def test_an_interrupted_run_resumes_on_a_new_engine_to_the_same_weights(
    live, engine, tiny_model, tmp_path, monkeypatch
):
    unbroken = live("unbroken", max_steps=3)
    live(rollback=unbroken)
    signal_at(monkeypatch, UpdateLoop, "_transact", 2, signal.SIGTERM)
    live(max_steps=3, expect=143)
    assert not engine.paused and engine.version.endswith("-2")
    with serving(FaultyEngine(tiny_model(), tmp_path / "new")) as url:
        folder = live(max_steps=3, server=url, share_dir=tmp_path / "new")
    assert report_of(folder)["outputs"]["model"] == report_of(unbroken)["outputs"]["model"]


@pytest.mark.parametrize(
    "recovery", [pytest.param("by itself", marks=pytest.mark.integration), "--recover", "the next run"]
)
def test_a_kill_in_the_middle_of_a_write_is_recovered(live, engine, tmp_path, recovery):
    assert killed_in_an_update(recovery == "by itself", **QUICK_LIVE | engine.place, out=tmp_path / "killed") == -9
    assert engine.paused and not engine.holds(engine.loaded)
    if recovery == "by itself":
        wait_for(lambda: not engine.paused)
    else:
        live(dry_run=True, expect=2)
        live(**({"recover": True} if recovery == "--recover" else {"data": tmp_path / "none.jsonl", "expect": 2}))
    assert engine.holds(engine.loaded) and not engine.paused
    assert report_of(live("killed"))["metrics"]["updates"] == 2


def test_an_engine_that_loaded_a_runs_model_is_not_called_rolled_back(live, tmp_path):
    folder = live()
    with serving(FaultyEngine(folder / "model", tmp_path / "new")) as url:
        live(rollback=folder, server=url, share_dir=tmp_path / "new", expect=2)


def test_a_dry_run_takes_a_gradient_and_writes_nothing(live, engine):
    folder = live(dry_run=True)
    assert report_of(folder)["metrics"]["gradient_norm"] > 0 and statuses(folder)["untouched"] == "passed"
    assert engine.holds(engine.loaded) and "/pause_generation" not in engine.routes


def test_each_watched_file_is_learnt_once(live, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jobs.live.data._POLL_SECONDS", 0.02)
    inbox = tmp_path / "inbox"
    inbox.mkdir()
    write_rows(inbox / "first.jsonl", [{"context": "Who keeps the light?", "continuation": "The keeper."}])
    shutil.copy(inbox / "first.jsonl", inbox / "its copy.jsonl")
    (inbox / "broken.json").write_text("[{")
    (inbox / "still-coming.jsonl.tmp").write_text("{")
    settings = {"data": None, "watch": inbox, "idle_minutes": 0}
    train_on = UpdateLoop.train_on

    def drop_another(loop, file):
        if not (inbox / "second.csv").exists():
            (inbox / "second.csv").write_text("prompt,answer\nAnd the key?,The clerk.\n")
        return train_on(loop, file)

    monkeypatch.setattr(UpdateLoop, "train_on", drop_another)
    updates = signal_at(monkeypatch, UpdateLoop, "_transact", 3, signal.SIGTERM)
    live(expect=143, **settings)
    report = report_of(live(**settings))
    assert report["metrics"]["updates"] == len(updates) == 4
    assert not [table for table in report["tables"] if "broken.json" in table["title"]]
    assert "broken.json" in capsys.readouterr().out
    assert report_of(live("later", optimizer_state="none", **settings))["metrics"]["updates"] == 0


@pytest.mark.parametrize(
    ("name", "message"), [("broken.json", "could not be read"), ("facts.xlsx", "nothing to learn")]
)
def test_a_watch_that_could_read_nothing_does_not_pass(live, tmp_path, monkeypatch, capsys, name, message):
    monkeypatch.setattr("jobs.live.data._POLL_SECONDS", 0.02)
    inbox = tmp_path / "inbox"
    inbox.mkdir()
    (inbox / name).write_text("[{")
    assert not (live(expect=2, data=None, watch=inbox, idle_minutes=0) / "model").exists()
    assert message in capsys.readouterr().err


def test_a_running_server_is_not_taught_the_built_in_facts(live, engine, capsys):
    assert not live(expect=2, data=None).exists() and "Give --data" in capsys.readouterr().err and not engine.routes


def test_an_update_that_fails_the_guard_is_never_served(live, engine):
    assert statuses(live(expect=3, lr=1))["guard"] == "failed"
    assert "/pause_generation" not in engine.routes and engine.holds(engine.loaded)


@pytest.mark.plants("guard")
def test_the_servers_own_guard_is_the_second_line(live, engine, monkeypatch):
    monkeypatch.setattr(Patch, "previewed", lambda _: nullcontext())
    assert statuses(live(expect=3, lr=1))["guard"] == "failed"
    assert "/pause_generation" in engine.routes and engine.holds(engine.loaded)


def test_overwrite_keeps_the_way_back_while_the_engine_serves_later_runs(live, sft, engine, capsys):
    first, second = live("first"), live("second")
    live("first", overwrite=True, expect=2)
    live("first", overwrite=True, expect=2, server=None, share_dir=None, smoke=True)
    sft("first", overwrite=True, expect=2)
    assert capsys.readouterr().err.count("--overwrite would delete") == 3
    live(rollback=second)
    live(rollback=first)
    assert engine.holds(engine.loaded)
    assert f"--rollback={first} " in report_of(live("first", overwrite=True))["commands"]["Undo this run"]
    live(rollback=first)
    assert engine.holds(engine.loaded)


def test_only_the_models_own_files_are_copied(narrow_model, tmp_path):
    model = shutil.copytree(narrow_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Mine"}}
    own = {"config.json": json.dumps(config), "modeling.py": "from .layers import x", "layers.py": ""}
    for name, text in (own | dict.fromkeys(["credentials.json", "deploy.py", "prompt.jinja"], "{}")).items():
        (model / name).write_text(text)
    saved = save_served(dict(load_model(model, False).named_parameters()), open_model(str(model)), tmp_path / "saved")
    assert {path.name for path in saved.iterdir()} == {*own, *(path.name for path in narrow_model().iterdir())}


def test_one_trainer_at_a_time(live, tmp_path, capsys):
    with (tmp_path / "share/trainer.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        live(expect=1)
    assert "Another trainer" in capsys.readouterr().err


def test_a_manifest_that_cannot_be_trusted_is_refused(live, engine, tmp_path, capsys, monkeypatch):
    def refusal(**settings):
        live(expect=2, **settings)
        return capsys.readouterr().err

    assert "stale" in refusal(share_dir=shutil.copytree(tmp_path / "share", tmp_path / "copy"))
    assert "STROP_SHARE_DIR" in refusal(share_dir=tmp_path / "nowhere")
    assert "The engine serves" in refusal(model=save_tiny_model(tmp_path / "other", seed=1))
    engine.fault = "another port"
    assert "another engine" in refusal()
    (tmp_path / "share").chmod(0o755)
    assert "open to other users" in refusal()
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert "another user" in refusal()
    assert "/pause_generation" not in engine.routes


@pytest.mark.integration
def test_without_an_engine_only_smoke_runs(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "cache"))
    assert strop("live", model=tiny_model(), device="cpu", out=tmp_path / "run") == 2
    assert "shared.engines.install sglang" in capsys.readouterr().err
    assert strop("live", smoke=True, device="cpu", out=tmp_path / "run") == 0
    passed = dict.fromkeys(["shared", "learnt", "saved_model", "rollback"], "passed")
    assert statuses(tmp_path / "run") == passed | dict.fromkeys(SERVER_CHECKS, "skipped")
