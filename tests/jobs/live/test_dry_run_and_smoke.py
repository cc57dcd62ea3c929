"""The checks of --dry-run, and of --smoke without an engine."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from jobs.live import served, smoke
from jobs.live.estimate import engine_share
from jobs.live.gradients import SharedModel
from jobs.live.patch import Patch
from jobs.live.plugin.strop_export import export
from jobs.live.settings import LiveSettings
from jobs.live.sharing import SharedWeights, read_manifest
from jobs.live.snapshots import digest
from shared.errors import InputError
from shared.model.devices import Compute
from shared.model.loading import load_model, open_model
from shared.run.report import Report
from tests.helpers import failed_checks, planting, strop


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        planting("untouched", lambda weight: weight.data[0].add_(0.02)),
        planting("finite", lambda weight: weight.register_hook(lambda gradient: gradient * torch.nan)),
    ],
)
def test_a_dry_run_that_writes_or_diverges_fails(live, monkeypatch, check, spoil):
    backward = SharedModel.backward

    def faulty(model, rows):
        spoil(model.module.model.norm.weight)
        return backward(model, rows)

    monkeypatch.setattr(SharedModel, "backward", faulty)
    assert failed_checks(live(expect=3, dry_run=True)) == {check}


@pytest.mark.parametrize("check", [planting("shared"), planting("rollback"), planting("learnt")])
def test_a_smoke_run_without_an_engine_sees_its_faults(tmp_path, monkeypatch, check):
    @contextmanager
    def in_this_process(model, _, folder):
        module, copy = (load_model(model, False, dtype=torch.bfloat16) for _ in range(2))
        export(module, "none", str(model), folder)
        served = copy if check == "shared" else module
        yield SharedWeights(folder, read_manifest(folder)), lambda: digest(dict(served.named_parameters()))

    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "no engines"))
    monkeypatch.setattr(smoke, "second_process", in_this_process)
    if check == "rollback":
        monkeypatch.setattr(Patch, "undo", lambda _: None)
    assert strop("live", smoke=True, device="cpu", lr=10 if check == "learnt" else None, out=tmp_path / "run") == 3
    assert failed_checks(tmp_path / "run") == {check} and not (tmp_path / "run/model").exists()


@pytest.mark.parametrize(
    ("weights", "trainer", "card", "share"),
    [(16, 30, 80, 0.4), (28, 44, 80, 0.415), (16, 56, 80, 0.3), (54, 81, 80, None)],
)
def test_the_engine_gets_room_for_its_weights_and_leaves_the_trainer_its_own(
    monkeypatch, weights, trainer, card, share
):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=card * 1e9))
    report = Report({"weight_bytes": weights * 1e9, "optimizer_bytes": 3e9, "memory_bytes": trainer * 1e9})
    with nullcontext() if share else pytest.raises(InputError, match="larger GPU"):
        assert engine_share(report, Compute(torch.device("cuda"), torch.bfloat16)) == pytest.approx(share)


def test_vllm_on_a_gpu_gets_no_more_sequences_than_its_share_can_cache(narrow_model, monkeypatch, tmp_path):
    def refuse(*given):
        raise InputError(" ".join(given[5]))

    monkeypatch.setattr(served, "start_engine", refuse)
    source, compute = open_model(str(narrow_model())), Compute(torch.device("cuda"), torch.bfloat16)
    with pytest.raises(InputError, match=r"--gpu-memory-utilization 0\.400 --max-num-seqs 64"):
        served.start(LiveSettings(engine="vllm"), source, compute, tmp_path / "log", 0.4).__enter__()
