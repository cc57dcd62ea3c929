"""Going on from a drafter, DFlash 2 and distillation."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

from jobs.draft.blocks import collate_blocks, draft_blocks, draw_anchors
from jobs.draft.loss import BlockLoss
from jobs.draft.settings import DraftSettings
from jobs.draft.verify import Evaluator
from shared.data.examples import Example
from shared.model.generation import FINAL_STATE, Decoder
from shared.model.loading import load_model, open_model
from shared.model.losses import LOGITS_AT_ONCE
from shared.training.loop import Trainer
from tests.helpers import CPU, report_of, signal_at

ROW = draw_anchors(Example.of([3, 4, 5], list(range(20, 29))), 4)


@pytest.fixture
def evaluator_of(draft_settings):
    return lambda run: Evaluator(run / "drafter", open_model(str(draft_settings["model"])), DraftSettings(), CPU)


def hidden_of(evaluator):
    blocks = collate_blocks([ROW], evaluator.target.states, CPU.device)
    return draft_blocks(evaluator.drafter, blocks, blocks.states, evaluator.target.model.get_input_embeddings().weight)


def test_dflash2_begins_as_the_dflash_that_it_starts_from(draft, finished_draft, evaluator_of):
    folder = draft(init_drafter=finished_draft, method="dflash2", taps=None, block_size=None, max_steps=1, lr=1e-9)
    torch.testing.assert_close(*map(hidden_of, map(evaluator_of, (folder, finished_draft))), atol=1e-4, rtol=0)
    report, before = report_of(folder), report_of(finished_draft)["metrics"]["acceptance_length"]
    assert report["metrics"]["acceptance_length_initial"] == report["metrics"]["acceptance_length"] == before
    assert (report["settings"]["taps"], report["settings"]["block_size"]) == ([0, 2], 4)
    assert json.loads((folder / "drafter/config.json").read_text())["architectures"] == ["DFlash2DraftModel"]


def test_a_config_alone_gives_the_shape_and_a_flag_may_not_differ(draft, finished_draft, tmp_path, capsys):
    config = json.loads((finished_draft / "drafter/config.json").read_text()) | {"intermediate_size": 40}
    (tmp_path / "shape.json").write_text(json.dumps(config))
    draft(stages="regenerate")  # it may be named after the answers are there
    folder = draft(init_drafter=tmp_path / "shape.json", stages="train", max_steps=1)
    assert load_file(folder / "checkpoint/drafter/model.safetensors")["layers.0.mlp.up_proj.weight"].shape == (40, 128)
    draft("other", expect=2, init_drafter=finished_draft, taps=1)
    assert "--taps is [1], and --init-drafter has [0, 2]" in capsys.readouterr().err


@pytest.mark.integration
def test_they_resume_to_the_same_drafter(draft, finished_draft, monkeypatch):
    settings = {"init_drafter": finished_draft, "method": "dflash2", "distil": 0.5, "softmax_tokens": 64}
    unbroken = report_of(draft("unbroken", **settings))
    signal_at(monkeypatch, Trainer, "step", 3, signal.SIGTERM)
    draft(expect=143, **settings)
    assert report_of(draft(**settings))["outputs"] == unbroken["outputs"]


@pytest.mark.parametrize("logits_at_once", [2**23, 2048])
def test_distilling_is_the_cross_entropy_on_the_targets_own_next_token(
    finished_draft, evaluator_of, monkeypatch, logits_at_once
):
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", logits_at_once)
    evaluator = evaluator_of(finished_draft)
    model = load_model(evaluator.source.folder, False)
    drafted = model.lm_head(hidden_of(evaluator)).log_softmax(-1)
    probs = (model(torch.tensor([ROW.ids])).logits[0] / 0.5).softmax(-1)
    places = [(block, slot, anchor + slot) for block, anchor in enumerate(ROW.anchors) for slot in range(3)]
    wanted = sum(-probs[at] @ drafted[block, slot] for block, slot, at in places if at + 1 < len(ROW.ids))
    settings = DraftSettings(block_size=4, gamma=1e9, distil=1, distil_temperature=0.5)
    tables = model.get_input_embeddings().weight, model.lm_head.weight
    loss = BlockLoss(evaluator.drafter, *tables, settings, CPU, model.config)
    found = loss.train()(collate_blocks([ROW], Decoder(model, [0, 2, FINAL_STATE]).states, CPU.device, 128))
    assert found.item() == pytest.approx(wanted.item(), rel=1e-5)
