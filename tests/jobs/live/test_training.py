import inspect
import itertools
import json

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from jobs.live import apollo, gradients, kernels, patch
from jobs.live.apollo import WEIGHTS_AT_ONCE, Apollo
from jobs.live.gradients import SharedModel
from jobs.live.model import model_on
from jobs.live.patch import make_patch
from jobs.live.plugin.strop_export import describe_handle, export
from jobs.live.settings import LiveSettings
from jobs.live.sharing import SharedWeights, read_manifest, rebuild_arguments
from jobs.live.verify import holds_answer
from shared.data.examples import Example
from shared.errors import InputError
from shared.model.loading import load_model
from shared.model.tuning import enable_tuning, tuning_outcomes
from shared.training.rounding import RoundingNoise, round_stochastically
from tests.helpers import CPU, strop

ROW = Example.of([5, 9, 7, 5, 9, 11], [20, 21, 22, 2])
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}


def as_an_engine_holds(model):
    tensors = {name: each.detach() for name, each in model.named_parameters()}
    for fused, parts in FUSED.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            tensors[name.replace(parts[0], fused)] = torch.cat([tensors.pop(name.replace(parts[0], x)) for x in parts])
    tensors["model.embed_tokens.weight"] = torch.nn.functional.pad(tensors["model.embed_tokens.weight"], (0, 0, 0, 64))
    return {f"language_model.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["llama", "tied", "qwen2", "qwen3", "qwen35"])
def test_the_views_are_the_model_and_the_engines_own_memory(tiny_model, name):
    stock = load_model(tiny_model(name), False)
    tensors = as_an_engine_holds(stock)
    model, ids = (
        model_on(tensors | {"visual.patch.weight": torch.ones(1)}, stock.config, False),
        torch.tensor([ROW.ids]),
    )
    torch.testing.assert_close(model(ids).logits, stock(ids).logits)
    assert {x.untyped_storage().data_ptr() for x in model.parameters()} == {x.data_ptr() for x in tensors.values()}


def test_every_tensor_must_be_accounted_for(tiny_model):
    stock = load_model(tiny_model(), False)
    tensors, name = as_an_engine_holds(stock), "language_model.model.layers.1.self_attn.qkv_proj.weight"
    for broken, message in [
        (tensors | {"model.extra.weight": torch.ones(1)}, "has the tensor extra.weight"),
        ({key: x for key, x in tensors.items() if key != name}, "no tensor for layers.1.k_proj"),
        (tensors | {name: tensors[name][::2]}, "on one GPU"),
    ]:
        with pytest.raises(InputError, match=message):
            model_on(broken, stock.config, False)


@pytest.mark.parametrize("row", [ROW, Example.of([5, 9, 7, 5], [2])], ids=["long", "one token"])
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_every_answer_token_is_trained_with_or_without_the_context(tiny_model, name, row):
    stock, ids = load_model(tiny_model(name), False), torch.tensor([row.ids])
    wanted = stock(ids, labels=ids.where(torch.tensor(row.is_answer), -100)).loss
    wanted.backward()
    for train_context in (True, False):
        model = SharedModel(load_model(tiny_model(name), False), CPU, train_context)
        assert model.backward([row])[0] == pytest.approx(wanted.item(), rel=1e-4)
        same = [torch.allclose(model.parameters[key].grad, x.grad, atol=1e-4) for key, x in stock.named_parameters()]
        assert all(same) == train_context and same[-1]


@pytest.mark.parametrize("kept", [3, 10**6], ids=["a few tokens", "all"])
def test_the_kl_terms_gradient_is_autograds(tiny_model, monkeypatch, kept):
    monkeypatch.setattr("jobs.live.gradients._REFERENCE_TOKENS", kept)
    monkeypatch.setitem(gradients.LOGITS_AT_ONCE, "cpu", 1)
    first, stock, own = (load_model(tiny_model("tied"), False, dtype=torch.float32) for _ in range(3))
    other = Example.of([3, 4, 5], [6, 7, 8])
    with torch.no_grad():
        first.model.norm.weight.mul_(3)
        probs = first(torch.tensor([other.ids])).logits[0, 2:-1].softmax(-1)
    reference = SharedModel(first, CPU, True).reference(other)
    ids, own_probs = torch.tensor([ROW.ids]), stock(torch.tensor([other.ids])).logits[0, 2:-1].softmax(-1)
    if kept == 3:
        top = probs.topk(3).indices
        probs, own_probs = (x.gather(1, top) for x in (probs, own_probs))
        probs, own_probs = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (probs, own_probs))
    loss = stock(ids, labels=ids.where(torch.tensor(ROW.is_answer), -100)).loss
    (loss + 5 * torch.nn.functional.kl_div(own_probs.log(), probs, reduction="batchmean")).backward()
    assert SharedModel(own, CPU, True).backward([ROW], reference, 5)[0] == pytest.approx(loss.item(), rel=1e-4)
    for actual, expected in zip(own.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=1e-4, rtol=1e-3)


def test_a_long_rows_spans_cover_its_answers_once_with_their_own_predictions(tiny_model, monkeypatch):
    monkeypatch.setattr(gradients, "KL_SPAN", 2)
    model = SharedModel(load_model(tiny_model(), False, dtype=torch.float32), CPU, False)
    whole = model.reference(Example(list(range(10, 19)), [bool(flag) for flag in (0, 0, 1, 1, 1, 0, 0, 1, 1)]))
    spans = [gradients.span_for_update([whole], update) for update in range(3)]
    assert [list(itertools.compress(*span.example)) for span in spans] == [[12, 13], [14, 17], [18]]
    for span in spans:
        torch.testing.assert_close(span[1:], model.reference(span.example)[1:])


@pytest.mark.parametrize(
    ("reply", "answer", "holds"),
    [
        ("It is the copper  heron.", "Copper Heron", True),
        ("It is Latin.", "tin", False),
        ("At 19:30.", "9", False),
        ("它叫夜鹭号。", "夜鹭", True),
        ("Anything.", "", False),
    ],
)
def test_an_answer_is_recalled_by_its_whole_words(reply, answer, holds):
    assert holds_answer(reply, answer) == holds


def test_bf16_weights_get_the_gradients_of_fp32(tiny_model, monkeypatch):
    monkeypatch.setitem(gradients._WEIGHTS_AT_ONCE, "cpu", 1000)
    narrow, wide = (load_model(tiny_model("qwen2"), False, dtype=torch.bfloat16) for _ in range(2))
    for model in (narrow, wide.float()):
        SharedModel(model, CPU, True).backward([ROW])
    for actual, expected in zip(narrow.parameters(), wide.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() < 0.01 * expected.grad.norm() + 1e-6


@pytest.mark.parametrize("preset", ["apollo", "apollo-mini"])
@pytest.mark.parametrize("shape", [(12, 7), (7, 12), (8, 8)])
@pytest.mark.parametrize("projection", ["sketch", "gaussian"])
def test_apollo_follows_its_formulas(monkeypatch, preset, shape, projection):
    monkeypatch.setattr("jobs.live.apollo._REDRAW_EVERY", 3)
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(shape))
    optimizer = Apollo({"w": weight}, LiveSettings(optimizer=preset, projection=projection, rank=4, lr=0.01))
    wide, expected, mean, square, limit, drawn = shape[0] < shape[1], weight.detach().double(), 0, 0, None, []
    for step in range(1, 8):
        gradient = torch.randn(shape) * step
        weight.grad = gradient.clone()
        make_patch({"w": weight}, optimizer).apply()
        drawn.append(optimizer.projection("w", min(shape), CPU.device))
        if projection == "sketch":
            rank = 4 if preset == "apollo" else 1
            assert drawn[-1].abs().eq(1).all()
            drawn[-1] = drawn[-1][:, None] * torch.eye(rank)[torch.arange(min(shape)) % rank]
        raw = (gradient.T if wide else gradient).double()
        low = raw @ drawn[-1].double()
        mean, square = 0.9 * mean + 0.1 * low, 0.999 * square + 0.001 * low**2
        adam = mean / (square.sqrt() + 1e-6)
        update = raw * (
            adam.norm() / low.norm() if preset == "apollo-mini" else (adam.norm(dim=1) / low.norm(dim=1))[:, None]
        )
        if limit and update.norm() > 1.01 * limit:
            update *= 1.01 * limit / update.norm()
        limit, rate = update.norm(), 0.01 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        expected -= rate * (128**0.5 if preset == "apollo-mini" else 1) * (update.T if wide else update)
        torch.testing.assert_close(weight.detach().double(), expected, atol=1e-5, rtol=0)
    assert torch.equal(drawn[0], drawn[2]) and not torch.equal(drawn[2], drawn[3])


@pytest.mark.parametrize("preset", ["apollo", "apollo-mini"])
@pytest.mark.parametrize("shape", [(150, 70), (70, 150), (150, 150)])
def test_the_c_kernels_take_the_plain_codes_steps(monkeypatch, preset, shape):
    monkeypatch.setitem(WEIGHTS_AT_ONCE, "cpu", 100 * 70)
    enable_tuning(None)
    calls, call = [], kernels._call
    monkeypatch.setattr(kernels, "_call", lambda name, *arguments: calls.append(name) or call(name, *arguments))

    def trained(compile):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(shape).bfloat16())
        optimizer = Apollo({"w": weight}, LiveSettings(optimizer=preset, rank=32, lr=0.01, compile=compile))
        for step in range(1, 5):
            weight.grad = (step * torch.randn(shape) * torch.rand(shape[1])).bfloat16()
            make_patch({"w": weight}, optimizer).apply()
        return weight, optimizer.state

    plain_weight, plain_state = trained(False)
    assert not calls
    weight, state = trained(True)
    assert len(set(calls)) == 2 and tuning_outcomes() == {"fused optimiser": True}
    torch.testing.assert_close(state, plain_state, rtol=1e-4, atol=1e-5)
    assert (weight != plain_weight).float().mean() < 1e-3


def test_without_a_c_compiler_the_step_is_still_taken(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernels, "_library", kernels._library.__wrapped__)
    monkeypatch.setattr(patch._FLIPS_IN_C, "_kept", {})
    monkeypatch.setattr(apollo._NORMS_IN_C[1], "_kept", {})
    weight = torch.nn.Parameter(torch.ones(8, 8, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    make_patch({"w": weight}, Apollo({"w": weight}, LiveSettings(rank=5, lr=0.1))).apply()
    assert weight.lt(1).all() and tuning_outcomes() == {"fused optimiser": False}
    enable_tuning(None)


def test_small_tensors_get_adamw():
    actual, expected = (torch.nn.Parameter(torch.ones(3, 40)) for _ in range(2))
    optimizer = Apollo({"w": actual}, LiveSettings(rank=4, lr=0.01))
    adam = torch.optim.AdamW([expected], 0.01, weight_decay=0)
    for step in range(4):
        actual.grad, expected.grad = (torch.arange(1.0, 121).view(3, 40) * (-2) ** step for _ in range(2))
        make_patch({"w": actual}, optimizer).apply()
        adam.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("start", [1.0, -1.0])
def test_stochastic_rounding_keeps_a_step_that_nearest_would_lose(start):
    values = torch.full((200_000,), start * (1 + 2**-12))
    assert values.bfloat16().unique().tolist() == [start]
    out = round_stochastically(values, RoundingNoise(len(values), 0, CPU.device).like(values))
    assert len(out.unique()) == 2 and out.double().mean() - start == pytest.approx(start * 2**-12, rel=0.05)


def test_cuda_handles_survive_the_manifest():
    given = [torch.Tensor, torch.Size([6, 4]), (4, 1), 16, torch.storage.TypedStorage, torch.bfloat16, 0]
    given += [bytes(range(66)), 4096, 512, False, b"/torch_1_2_0", 3, b"\xff\0" * 32, True]
    entry = json.loads(json.dumps({"shape": [6, 4], "dtype": "bfloat16", "handle": describe_handle(tuple(given))}))
    assert list(inspect.signature(rebuild_cuda_tensor).bind(**rebuild_arguments(entry, 0)).args) == given


def test_a_derived_buffer_follows_its_weight(tmp_path):
    norm = torch.nn.LayerNorm(4, bias=False)
    norm.register_buffer("gemma_weight", norm.weight.detach() + 1)
    export(torch.nn.Sequential(norm), "sglang", "tiny", tmp_path / "share")
    shared = SharedWeights(tmp_path, read_manifest(tmp_path / "share"))
    shared.write(lambda: shared.tensors["0.weight"].fill_(5))
    assert norm.weight.tolist() == [5] * 4 and norm.gemma_weight.tolist() == [6] * 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer, patch: setattr(layer, "quant_method", type("Fp8LinearMethod", (), {})()), "quantised"),
        (lambda layer, patch: setattr(layer.weight, "data", torch.empty(0)), "0.weight is repacked"),
        (lambda layer, patch: layer.half(), "float16"),
        (
            lambda layer, patch: [
                patch(f"torch.distributed.{name}", lambda: 2) for name in ("is_initialized", "get_world_size")
            ],
            "parallelism",
        ),
    ],
)
def test_weights_that_have_no_plain_view_are_refused_by_name(tmp_path, monkeypatch, spoil, message):
    layer = torch.nn.Linear(4, 4)
    spoil(layer, monkeypatch.setattr)
    export(torch.nn.Sequential(layer), "vllm", "tiny", tmp_path / "share")
    with pytest.raises(InputError, match=message):
        SharedWeights(tmp_path, read_manifest(tmp_path / "share"))


def test_qwen35_in_fp32_is_refused_before_vllm_starts(tiny_model, tmp_path, capsys):
    assert strop("live", engine="vllm", model=tiny_model("qwen35"), dtype="fp32", out=tmp_path / "run") == 2
    assert "Leave out --dtype" in capsys.readouterr().err and not (tmp_path / "run").exists()
