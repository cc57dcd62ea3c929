"""The shared loop, through sft."""

import signal
import time

import psutil
import pytest
import torch

from shared.data.examples import batch_indices
from shared.training.loop import Trainer
from shared.training.settings import TrainingSettings
from tests.helpers import (
    assert_same_training,
    logged,
    ranks_of,
    report_of,
    saved_step,
    signal_at,
    start_strop,
    wait_for,
)


def test_each_epoch_sees_every_row_once_in_an_order_of_its_own():
    epochs = [[row for step in steps for row in batch_indices(step, 10, 4, 0)] for steps in ((0, 1, 2), (3, 4, 5))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10)) and epochs[0] != epochs[1]


def test_the_rate_warms_up_and_falls_along_a_cosine():
    rates = [TrainingSettings(lr=1, warmup=0.2).lr_at(step, 9) for step in range(1, 10)]
    assert rates[:2] == [0.5, 1] and rates[5] == pytest.approx(0.5) and 0 < rates[-1] < 0.05


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4, "lora_dropout": 0.2}], ids=["full", "LoRA with dropout"])
def test_a_run_resumed_inside_the_second_epoch_matches_an_unbroken_one(sft, monkeypatch, settings):
    settings = settings | {"max_steps": None, "epochs": 2, "batch_size": 16}
    unbroken = sft("unbroken", **settings)
    monkeypatch.setattr("shared.run.sharded._FILE_BYTES", 100_000)
    steps = signal_at(monkeypatch, Trainer, "step", 7, signal.SIGTERM)
    assert not (sft(expect=143, **settings) / "model").exists()
    folder = sft(**settings)
    assert 7 < len(steps) == report_of(folder)["metrics"]["steps"] < 14
    assert report_of(folder)["outputs"]["model"] == report_of(unbroken)["outputs"]["model"]
    assert logged(folder) == logged(unbroken)


def test_a_damaged_checkpoint_starts_the_training_again(sft, monkeypatch, capsys):
    unbroken = sft("unbroken")
    signal_at(monkeypatch, Trainer, "step", 2, signal.SIGINT)
    [state] = sft(expect=130).glob("checkpoint/state-*/*.safetensors")
    state.write_bytes(state.read_bytes()[:-1])
    assert report_of(sft())["outputs"] == report_of(unbroken)["outputs"]
    assert "starts again" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "sharding", "settings"),
    [
        pytest.param("tied", "ddp", {"batch_tokens": 200}, marks=pytest.mark.integration),
        pytest.param("qwen35", "ddp", {"batch_size": 3}, marks=pytest.mark.release),
        pytest.param("llama", "fsdp", {"lora_rank": 4, "recompute": True, "batch_size": 1}, marks=pytest.mark.release),
    ],
)
def test_two_ranks_take_the_same_steps_as_one(sft, tiny_model, name, sharding, settings):
    settings = settings | {"model": tiny_model(name), "eval_every": 2}
    assert_same_training(sft("two", gpus=2, sharding=sharding, **settings), sft("one", **settings))


@pytest.mark.parametrize(
    ("first", "then"),
    [
        pytest.param({"gpus": 2, "sharding": "fsdp"}, {"gpus": 1, "sharding": "ddp"}, marks=pytest.mark.integration),
        pytest.param({"gpus": 2}, {"gpus": 3, "sharding": "fsdp"}, marks=pytest.mark.release),
    ],
)
def test_a_run_resumes_on_another_number_of_gpus(sft, sft_settings, tmp_path, first, then):
    settings = {"max_steps": 24, "lora_rank": 1, "eval_every": 5, "save_every": 2}  # some ranks have no row of A
    process = start_strop("sft", **sft_settings | settings | first, out=tmp_path / "run")
    wait_for(lambda: saved_step(tmp_path / "run"))
    process.terminate()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 143 and saved_step(tmp_path / "run") < 24, output
    (tmp_path / "run/metrics.jsonl").write_text("")  # so that a step which is taken again shows
    stopped_at, resumed, unbroken = saved_step(tmp_path / "run"), sft(**settings | then), sft("one", **settings)
    wanted = torch.tensor(logged(unbroken)[stopped_at:])
    torch.testing.assert_close(torch.tensor(logged(resumed)), wanted, rtol=1e-3, atol=0)


@pytest.mark.release
def test_sharding_in_bf16(sft):
    ours, theirs = sft("two", dtype="bf16", gpus=2, sharding="fsdp"), sft("one", dtype="bf16")
    torch.testing.assert_close(torch.tensor(logged(ours)), torch.tensor(logged(theirs)), rtol=0.02, atol=0)


@pytest.mark.release
def test_sharded_ranks_end_together_however_they_are_stopped_and_resume(sft, sft_settings, tiny_model, tmp_path):
    settings = {"model": tiny_model("tied"), "max_steps": 24, "save_minutes": 0, "lr": 1e-4, "eval_every": 5}
    folder, sharded = tmp_path / "run", {"gpus": 2, "sharding": "fsdp"}

    for how, number, code in [
        ("twice, while a rank hangs", signal.SIGINT, 130),
        ("once", signal.SIGKILL, -9),
    ]:
        process, before = start_strop("sft", **sft_settings | settings | sharded, out=folder), saved_step(folder)
        wait_for(lambda: saved_step(folder) > before + 1)  # noqa: B023
        family, ranks = psutil.Process(process.pid).children(recursive=True), ranks_of(process)
        addresses = {connection.laddr.ip for each in family for connection in each.net_connections()}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        if "hangs" in how:
            ranks[1].suspend()
            process.send_signal(number)
            time.sleep(3)
            assert process.poll() is None
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]  # which waits for the ranks too: they hold the same pipe
        assert process.returncode == code and "Traceback" not in output, output
    assert_same_training(sft(**settings | sharded), sft("one", **settings))


@pytest.mark.integration
def test_every_rank_has_the_model_of_a_smoke_run(tmp_path):
    job = start_strop("sft", smoke=True, device="cpu", gpus=2, out=tmp_path / "run")
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 0 and report_of(tmp_path / "run")["settings"]["gpus"] == 2, output
