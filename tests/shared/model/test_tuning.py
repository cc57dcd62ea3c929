"""Choosing between a tuned and a plain path, and the tuned code itself on a CPU."""

import functools
import sys
import types
from importlib.machinery import ModuleSpec

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_5 import modeling_qwen3_5

from jobs.sft.loss import make_task
from jobs.sft.settings import SftSettings
from shared.data.examples import Example
from shared.model import losses, tuning
from shared.model.attention import check_linear_attention
from shared.model.devices import Compute
from shared.model.loading import load_model
from shared.model.tuning import Tuned, enable_tuning, tuning_outcomes
from shared.training.loop import Trainer
from tests.helpers import in_release
from tests.simulated_device import register_flash_attention


@pytest.fixture(autouse=True)
def tuned_on_the_cpu():
    enable_tuning("cpu")
    yield
    enable_tuning(None)


def raising(x):
    raise AssertionError("no kernel image")


@pytest.mark.parametrize(
    "tuned",
    [raising, torch.tanh, lambda x: x.sin() * torch.nan, lambda x: x.sin()[1:], lambda x: x.sin().detach() + 0 * x],
    ids=["raises", "wrong", "NaN", "shape", "gradient"],
)
def test_a_faulty_path_is_dropped_before_it_is_used(tuned):
    x = torch.linspace(1, 3, 8, requires_grad=True)
    result = Tuned("sine", torch.sin, tuned)(x)
    result.sum().backward()
    assert torch.equal(result, x.sin()) and torch.equal(x.grad, x.cos()) and tuning_outcomes() == {"sine": False}


def test_a_wrong_gradient_of_a_parameter_is_found():
    layer = torch.nn.Linear(4, 4)
    Tuned("layer", layer, lambda x: x @ layer.weight.detach().T + layer.bias, layer.parameters)(torch.randn(3, 4))
    assert tuning_outcomes() == {"layer": False} and layer.weight.grad is None


def test_a_path_that_fails_on_a_later_shape_gives_way():
    sine = Tuned("sine", torch.sin, lambda x: x.sin() * 1.001 if len(x) == 2 else raising(x))
    assert torch.equal(sine(torch.ones(2)), torch.ones(2).sin() * 1.001) and tuning_outcomes() == {"sine": True}
    assert torch.equal(sine(torch.ones(3)), torch.ones(3).sin()) and tuning_outcomes() == {"sine": False}


def test_the_comparison_leaves_dropout_and_recomputing_as_they_were():
    block, gradients = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.GELU()), []
    for function in block, Tuned("block", block, block, block.parameters):
        torch.manual_seed(0)
        loss = checkpoint(function, torch.ones(4, 8), use_reentrant=False).sum()
        gradients.append(torch.autograd.grad(loss, block[0].weight))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert tuning_outcomes() == {"block": True}


def test_the_fusable_cross_entropy_is_torchs():
    logits, targets = torch.randn(5, 30, requires_grad=True), torch.arange(5)
    wanted = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    found = losses._fusable_losses_and_gradient(logits.detach().clone(), targets, True)
    torch.testing.assert_close(found, (wanted, *torch.autograd.grad(wanted.sum(), logits)))


def test_an_installed_kernel_of_linear_attention_is_checked_and_kept_from_fp32(monkeypatch):
    plain, calls = modeling_qwen3_5.causal_conv1d_fn, []
    package = types.ModuleType("causal_conv1d")
    package.__spec__ = ModuleSpec("causal_conv1d", None)
    monkeypatch.setitem(sys.modules, "causal_conv1d", package)
    wrong = functools.wraps(plain)(lambda x, *_, **__: calls.append(x.dtype) or x)
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", wrong)
    monkeypatch.setattr(
        modeling_qwen3_5, "causal_conv1d_update", modeling_qwen3_5.causal_conv1d_update
    )  # to restore it
    check_linear_attention(transformers.AutoConfig.for_model("qwen3_5_text"))
    for dtype in torch.float32, torch.bfloat16, torch.bfloat16:
        x, weight = torch.randn(1, 4, 6, dtype=dtype), torch.randn(4, 3, dtype=dtype)
        assert torch.equal(modeling_qwen3_5.causal_conv1d_fn(x, weight), plain(x, weight))
    assert calls == [torch.bfloat16] and tuning_outcomes() == {"causal_conv1d": False}


@pytest.mark.parametrize(
    ("backend", "lora"),
    [
        pytest.param("aot_eager", True, marks=pytest.mark.integration),
        *in_release(("aot_eager", False), ("inductor", True)),
    ],
)
def test_sfts_blocks_compile_whole_and_not_again_for_other_shapes(narrow_model, monkeypatch, backend, lora):
    import peft

    library = torch.library.Library("aten", "IMPL")
    register_flash_attention(library)
    if backend != "inductor":
        stock = torch.compile
        monkeypatch.setattr(torch, "compile", lambda code, dynamic, **_: stock(code, dynamic=dynamic, backend=backend))
        monkeypatch.setattr(losses, "_CHUNK_LOSSES", [losses._losses_and_gradient] * 2)  # it keeps its first backend
    compute, settings = Compute(torch.device("cpu"), torch.bfloat16), SftSettings(recompute=lora)
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()

    def gradients():
        torch.manual_seed(0)
        model, graphs = load_model(narrow_model("qwen3"), False), []
        if lora:
            peft.get_peft_model(
                model,
                peft.LoraConfig(
                    target_modules="all-linear", lora_dropout=0.1 * (backend == "inductor"), init_lora_weights=False
                ),
            )
        trainer = Trainer(make_task(model, settings, compute), settings, compute)
        for lengths in [9, 30, 17], [40, 41], [25], [5, 6, 7, 50, 12]:
            trainer.accumulate([Example.of([3, 4, 5], list(range(size, 2 * size))) for size in lengths])
            graphs.append(counters["stats"]["unique_graphs"])
        return graphs, torch.cat([each.grad.flatten() for each in trainer.parameters.values()])

    graphs, tuned = gradients()
    assert all(tuning_outcomes().values()) and "variable-length attention" in tuning_outcomes()
    assert 0 < graphs[0] == graphs[-1] <= 3 and not counters["graph_break"]
    enable_tuning(None)
    assert tuning._distance([gradients()[1]], [tuned]) < 0.03
