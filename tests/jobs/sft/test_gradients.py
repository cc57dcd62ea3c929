"""The fast paths against stock transformers, run row by row."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from jobs.sft.loss import FLAT, PADDED, SINGLE, layout_of, make_task
from jobs.sft.settings import SftSettings
from shared.data.examples import Example
from shared.model import losses, packing
from shared.model.devices import Compute
from shared.model.tiny import save_tiny_model
from shared.training.loop import Trainer
from tests.helpers import CPU, GGUF_MODELS, HYBRID, in_release, narrow

_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
FAMILIES = GGUF_MODELS | {
    "window": ("mistral", {"sliding_window": 4}),
    "qwen2-window": ("qwen2", _WINDOWS),
    "capped": ("gemma2", {"final_logit_softcapping": 1.0}),
    "gemma3-capped": ("gemma3_text", {"final_logit_softcapping": 1.0}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    "smollm3": ("smollm3", {"pad_token_id": None}),
    "granite-mamba": ("granitemoehybrid", GGUF_MODELS["granite4"][1] | _MAMBA),
    "granite4-experts": ("granitemoehybrid", GGUF_MODELS["granite4"][1] | _EXPERTS | {"num_local_experts": 4}),
    "granitemoe": ("granitemoe", GGUF_MODELS["granite"][1] | _EXPERTS | {"num_local_experts": 4}),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4}),
    "olmoe": ("olmoe", _EXPERTS | {"num_experts": 4, "pad_token_id": None}),
    "qwen2_moe": ("qwen2_moe", _SHARED | _WINDOWS),
    "qwen35_moe": ("qwen3_5_moe_text", HYBRID | _SHARED | narrow("qwen35")),
}
LAYOUTS = dict.fromkeys(("qwen35", "qwen35_moe", "granite-mamba"), PADDED)
LAYOUTS |= dict.fromkeys(("capped", "gemma3-capped", "dynamic", "phi"), SINGLE)


def save_family(folder, name):
    model_type, config = FAMILIES[name]
    return save_tiny_model(folder, model_type, **narrow(name) | config)


def examples():
    draw = random.Random(0)
    ids = lambda length: [draw.randrange(3, 512) for _ in range(length)]  # noqa: E731
    system, question = ids(6), ids(3)
    rows = [Example.of(system + ids(length), ids(length * 3)) for length in (1, 4, 9, 10)]
    rows += [Example.of(system + question, answer) for answer in ([7, 8, 9], [7, 8, 5, 4], [7, 8])]
    return [*rows, rows[0], Example(ids(6), [False, False, True, False, True, True]), Example.of([5], [6])]


def stock_step(folder, rows):
    model, tokens = AutoModelForCausalLM.from_pretrained(folder), sum(row.trained_tokens for row in rows)
    total = plain = 0
    options = {"output_router_logits": True} if getattr(model.config, "num_experts_per_tok", 0) else {}
    for row in rows:
        ids = torch.tensor([row.ids])
        labels = ids.masked_fill(~torch.tensor([row.is_answer]), -100)[:, 1:]
        outputs = model(ids[:, :-1], labels=labels, shift_labels=labels, use_cache=False, **options)
        total = total + outputs.loss * row.trained_tokens / tokens
        plain += torch.nn.functional.cross_entropy(outputs.logits[0], labels[0], reduction="sum").item() / tokens
    total.backward()
    return total.detach(), plain, {f"model.{name}": each.grad for name, each in model.named_parameters()}


def assert_same_step(folder, **settings):
    settings, rows = SftSettings(**settings), examples()
    task = make_task(AutoModelForCausalLM.from_pretrained(folder), settings, CPU)
    trainer = Trainer(task, settings, CPU)
    loss, without_balancing, gradients = stock_step(folder, rows)
    torch.testing.assert_close(trainer.accumulate(rows), loss)
    ours = {name: each.grad for name, each in trainer.parameters.items()}
    torch.testing.assert_close(ours, gradients, atol=1e-5, rtol=1e-4)
    assert trainer.evaluate(rows) == pytest.approx(without_balancing, rel=1e-5)
    return task


_RECOMPUTED = ("tied", "qwen35", "mixtral", "capped")


@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        *((name, False) for name in FAMILIES),
        *((name, True) for name in _RECOMPUTED),
        *in_release(*((name, True) for name in FAMILIES if name not in _RECOMPUTED)),
    ],
)
def test_loss_and_gradients_are_those_of_stock_transformers(tmp_path, name, recompute):
    task = assert_same_step(save_family(tmp_path, name), recompute=recompute)
    assert layout_of(task.module.config) == LAYOUTS.get(name, FLAT)
    assert (len(task.split(examples(), 1)) < len(examples())) == (LAYOUTS.get(name) != SINGLE)


@pytest.mark.parametrize(("ranks", "budget"), [(1, 50), (2, 100), (4, 1000), (16, 10)])
def test_padded_passes_keep_the_budget_and_every_row_and_are_mostly_full(ranks, budget):
    passes = packing.split_by_length(examples(), ranks, budget)
    assert len(passes) % ranks == 0 and sorted(row for part in passes for row in part) == sorted(examples())
    for batch in (packing.pad(part, CPU.device) for part in passes if len(part) > 1):
        assert 0.85 * batch.ids.numel() <= len(batch.row_index) <= batch.ids.numel() <= budget


@pytest.mark.parametrize("batch_tokens", [1, 30, 64])
def test_any_split_into_passes_and_chunks_gives_the_same_step(tiny_model, monkeypatch, batch_tokens):
    monkeypatch.setitem(losses.CROSS_ENTROPY_LOGITS, "cpu", (7 * 512, 3 * 512))
    monkeypatch.setitem(packing._ALIKE, "cpu", packing._ALIKE["cuda"])
    assert_same_step(tiny_model("tied"), batch_tokens=batch_tokens)


def test_a_flat_batch_has_no_padding_and_holds_a_common_beginning_once():
    rows = [Example.of([1, 2, 3], [4, 5]), Example.of([1, 2, 6], [7]), Example.of([9], [8, 7])]
    batch = packing.pack(rows, CPU.device)
    assert batch.ids.tolist() == [[1, 2, 3, 4, 6, 9, 8]] and batch.positions.tolist() == [[0, 1, 2, 3, 2, 0, 1]]
    assert (batch.scored.tolist(), batch.targets.tolist()) == ([2, 3, 4, 5, 6], [4, 5, 7, 8, 7])


@pytest.mark.parametrize(("ranks", "budget"), [(1, 50), (2, 50), (4, 1000), (16, 10)])
def test_passes_keep_the_budget_and_every_row(ranks, budget):
    passes = packing.split_rows(examples(), ranks, budget)
    assert len(passes) % ranks == 0 and sorted(row for part in passes for row in part) == sorted(examples())
    assert all(len(part) < 2 or packing.pack(part, CPU.device).ids.numel() <= budget for part in passes)


@pytest.mark.parametrize(("share", "passes"), [(True, 4), (False, 32)])
def test_a_long_common_beginning_still_counts_against_the_budget(share, passes):
    rows = [Example.of([1] * 800, [number, 2]) for number in range(32)]
    assert len(packing.split_rows(rows, 1, 1600, share)) == passes


def test_bf16_gradients_are_those_of_fp32_up_to_rounding(tiny_model):
    settings, compute = SftSettings(), Compute(CPU.device, torch.bfloat16)
    task = make_task(AutoModelForCausalLM.from_pretrained(tiny_model()), settings, compute)
    trainer, (loss, _, gradients) = Trainer(task, settings, compute), stock_step(tiny_model(), examples())
    assert trainer.accumulate(examples()).item() == pytest.approx(loss.item(), rel=1e-3)
    assert all(
        (each.grad - gradients[name]).norm() < 0.03 * each.grad.norm() for name, each in trainer.parameters.items()
    )
