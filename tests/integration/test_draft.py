"""draft against dflash, SpecForge, a real SGLang and the real model."""

import json

import psutil
import pytest
import torch

from jobs.draft.blocks import collate_blocks, draft_blocks, draw_anchors
from jobs.draft.loss import BlockLoss
from jobs.draft.settings import DraftSettings
from jobs.draft.target import StateCache
from jobs.draft.training import make_task
from jobs.draft.verify import Evaluator
from shared.data.examples import Example
from shared.engines.install import install
from shared.model.loading import load_model, open_model
from tests.helpers import CPU, gone, lines_of, not_passed, start_strop, statuses, strop, wait_for

ROWS = [Example.of(list(range(9, 16)), list(range(40, 53))), Example.of(list(range(60, 64)), list(range(80, 96)))]
ROWS[0].is_answer[12:15] = [False] * 3  # a user's turn between two answers


@pytest.fixture(scope="module")
def evaluator(finished_draft, draft_settings):
    source = open_model(str(draft_settings["model"]))
    return Evaluator(finished_draft / "drafter", source, DraftSettings(eval_tokens=30), CPU)


def stock_states(evaluator, ids):
    states = load_model(evaluator.source.folder, False)(torch.tensor(ids), output_hidden_states=True).hidden_states
    return torch.cat([states[tap + 1] for tap in evaluator.drafter.taps], -1)


def load_as(kind, folder):
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"] and not found["mismatched_keys"]
    return model


@torch.no_grad()
def test_dflash_loads_the_export_and_gives_the_same_logits_and_rounds(oracles, evaluator, finished_draft, monkeypatch):
    from dflash.model import DFlashDraftModel, dflash_generate

    dflash, target = load_as(DFlashDraftModel, finished_draft / "drafter"), load_model(evaluator.source.folder, False)
    row, embedding = draw_anchors(ROWS[0], 4), target.get_input_embeddings()
    blocks = collate_blocks([row], evaluator.target.states, CPU.device)
    block_logits = target.lm_head(draft_blocks(evaluator.drafter, blocks, blocks.states, embedding.weight))
    for anchor, logits in zip(row.anchors, block_logits, strict=True):
        block = embedding(torch.tensor([[row.ids[anchor], *[dflash.mask_token_id] * 3]]))
        hidden = dflash(torch.arange(anchor + 4)[None], None, block, stock_states(evaluator, [row.ids[:anchor]]))
        torch.testing.assert_close(logits, target.lm_head(hidden[0, 1:]), atol=1e-4, rtol=1e-4)
    monkeypatch.setattr("dflash.model._cuda_time", lambda: 0.0)
    for prompt in lines_of(finished_draft / "prompts.jsonl")[:4]:
        done, ids = evaluator.generate("drafter", prompt["ids"]), torch.tensor([prompt["ids"]])
        reference = dflash_generate(dflash, target, ids, 30, evaluator.source.stop_ids, return_stats=True)
        assert (
            reference.output_ids[0].tolist() == prompt["ids"] + done.answer
            and reference.acceptance_lengths == done.rounds
        )


@torch.no_grad()
def test_and_so_it_does_for_dflash2(oracles, draft, evaluator, monkeypatch):
    from dflash.model import DFlash2DraftModel, dflash_generate

    with torch.enable_grad():
        folder = draft(method="dflash2", rows=32, max_steps=60, max_new_tokens=24, lr=3e-3) / "drafter"
    own, dflash = (
        Evaluator(folder, evaluator.source, DraftSettings(eval_tokens=30), CPU),
        load_as(DFlash2DraftModel, folder),
    )
    target, row = load_model(evaluator.source.folder, False), draw_anchors(ROWS[0], 4)
    blocks, embedding = collate_blocks([row], own.target.states, CPU.device), target.get_input_embeddings()
    for anchor, found in zip(
        row.anchors, draft_blocks(own.drafter, blocks, blocks.states, embedding.weight), strict=True
    ):
        block = embedding(torch.tensor([[row.ids[anchor], *[dflash.mask_token_id] * 3]]))
        hidden = dflash(torch.arange(anchor + 4)[None], None, block, stock_states(own, [row.ids[:anchor]]))[:, 1:]
        torch.testing.assert_close(target.lm_head(found), target.lm_head(hidden[0]), atol=1e-4, rtol=1e-4)
        path, candidates, probs = dflash.propose(hidden, torch.tensor([row.ids[anchor]]), target.lm_head, 1.0)
        scores, tokens = own.drafter.scores(
            found, target.lm_head(found), torch.tensor([row.ids[anchor], *path[0, :-1]])
        )
        torch.testing.assert_close(
            scores.softmax(-1).gather(1, tokens.argsort()),
            probs[0].gather(1, candidates[0].argsort()),
            atol=1e-4,
            rtol=0,
        )
        assert not torch.allclose(scores, target.lm_head(found).gather(1, tokens), atol=0.05)  # the selector has learnt
    monkeypatch.setattr("dflash.model._cuda_time", lambda: 0.0)
    for prompt in lines_of(folder.parent / "prompts.jsonl")[:4]:
        reference = dflash_generate(
            dflash, target, torch.tensor([prompt["ids"]]), 30, own.source.stop_ids, return_stats=True
        )
        assert reference.acceptance_lengths == own.generate("drafter", prompt["ids"]).rounds


@pytest.mark.parametrize("weights", ["gamma", "dpace"])
@pytest.mark.release
def test_the_loss_is_specforges(oracles, evaluator, finished_draft, weights):
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel

    head, embedding = evaluator.target.model.lm_head, evaluator.target.model.get_input_embeddings()
    options = {"loss_decay_gamma": 3.0, "loss_type": "dflash" if weights == "gamma" else "dpace"}
    drafter = load_as(DFlashDraftModel, finished_draft / "drafter")
    specforge = OnlineDFlashModel(drafter, head, embedding, evaluator.drafter.mask_id, 4, "sdpa", **options)
    ids, trained = [row.ids for row in ROWS], torch.tensor([row.is_answer for row in ROWS]).float()
    total, weight = specforge(torch.tensor(ids), stock_states(evaluator, ids), trained)[2]["loss_terms"]

    settings = DraftSettings(block_size=4, gamma=3, weights=weights)
    task = make_task(
        BlockLoss(evaluator.drafter, embedding.weight, head.weight, settings, CPU, evaluator.source.config),
        evaluator.target.states,
    )
    rows = [task.draw(row, 1) for row in ROWS]
    assert task.module(task.collate(rows)).item() == pytest.approx(total.item(), rel=1e-5)
    # With D-PACE, SpecForge divides by the rows and draft by the blocks.
    assert sum(map(task.weight, rows)) == pytest.approx(weight.item() if weights == "gamma" else 23)


@pytest.mark.release
def test_regeneration_on_sglang_survives_the_servers_death(draft, draft_settings, tmp_path):
    install("sglang", on_gpu=False)
    settings = {"stages": "regenerate", "rows": 60, "max_new_tokens": 40, "concurrency": 2, "retries": 1}
    process = start_strop("draft", **draft_settings | settings, engine="sglang", out=tmp_path / "run")
    partial = tmp_path / "run/checkpoint/regenerated.jsonl"
    wait_for(lambda: process.poll() is not None or (partial.exists() and partial.read_bytes().count(b"\n") > 10), 600)
    family = psutil.Process(process.pid).children(recursive=True)
    listeners = {each.laddr.ip for child in family for each in child.net_connections() if each.status == "LISTEN"}
    next(child for child in family if "sglang.launch_server" in child.cmdline()).kill()
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and "sglang died" in output and "sglang.log" in output, output
    assert listeners == {"127.0.0.1"} and wait_for(lambda: all(gone(child.pid) for child in family), 10)
    kept = partial.read_bytes()
    assert kept.count(b"\n") < 62

    served = draft(engine="sglang", **settings) / "regenerated.jsonl"
    assert served.read_bytes().startswith(kept)
    on_sglang, in_process = (
        sorted(lines_of(path), key=lambda row: row["id"]) for path in (served, draft("here", **settings) / served.name)
    )
    assert [row["id"] for row in on_sglang] == list(range(2, 64)) and not any(row["retokenised"] for row in on_sglang)
    # SGLang serves in 16 bits, so a near tie may fall the other way.
    assert (
        sum(first["answer"][:4] == second["answer"][:4] for first, second in zip(on_sglang, in_process, strict=True))
        > 50
    )


@pytest.mark.release
def test_sglangs_hidden_states_are_those_of_transformers(draft, evaluator, monkeypatch):
    install("sglang", on_gpu=False)
    put, errors = StateCache.put, []

    def compared(cache, ids, states):
        errors.append((states - stock_states(evaluator, [ids])[0]).norm() / states.norm())
        assert states.dtype == torch.bfloat16  # JSON gives fp32
        put(cache, ids, states)

    monkeypatch.setattr(StateCache, "put", compared)
    assert not_passed(draft(states_from="sglang", cache_states=True)) == {"served"}
    assert len(errors) == 10 and max(errors) < 0.02


@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
def test_drafting_for_the_real_model_changes_no_answer(tmp_path):
    sizes = {"rows": 12, "eval_rows": 2, "max_new_tokens": 24, "eval_tokens": 16, "timed_prompts": 1}
    assert strop("draft", min_acceptance=1, out=tmp_path, **sizes) == 0
    assert set(statuses(tmp_path).values()) == {"passed"}
    assert json.loads((tmp_path / "drafter/config.json").read_text())["dflash_config"]["mask_token_id"] == 16
