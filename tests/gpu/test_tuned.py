"""Each tuned path against the plain code. tests/integration/test_simulated_device.py runs these without a GPU."""

import signal
import threading

import pytest
import torch

from jobs.bench.plan import Plan
from jobs.bench.verify import compare_logits, gate_length
from jobs.qat import batches
from jobs.qat.gguf import codecs
from jobs.qat.gguf.types import BY_NAME
from jobs.qat.training.rounding import Matrix, damped, round_with_feedback
from shared.model.devices import choose_compute
from shared.model.generation import Decoder
from shared.model.loading import load_model
from shared.model.tuning import tuning_outcomes
from shared.training import checkpoints
from shared.training.loop import Trainer
from tests.helpers import logged, open_teacher, report_of, signal_at

ON_GPU = {"device": "cuda", "dtype": "bf16"}


def assert_trains_as_the_plain_path(job, paths, **settings):
    tuned, plain = (job(str(each), compile=each, **ON_GPU, **settings) for each in (True, False))
    assert report_of(tuned)["metrics"]["tuned"] == dict.fromkeys(paths, True)
    assert "tuned" not in report_of(plain)["metrics"]
    torch.testing.assert_close(torch.tensor(logged(tuned)), torch.tensor(logged(plain)), rtol=0.05, atol=0)


def test_sft_trains_as_its_plain_path(sft):
    paths = "compiled modules", "variable-length attention", "fused cross-entropy"
    assert_trains_as_the_plain_path(sft, paths, lora_rank=4, lora_dropout=0.1, recompute=True, batch_tokens=300)


def test_draft_trains_on_short_answers_as_its_plain_path(draft):
    """A pass has fewer than 128 queries, and more with its grouped heads: torch's decoding kernel fits no tile."""
    paths = "compiled modules", "flex attention", "fused cross-entropy"
    assert_trains_as_the_plain_path(draft, paths, block_size=8, batch_size=2, cache_states=True, max_steps=3)


def test_cudnn_plans_no_attention():
    choose_compute("cuda", "bf16")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_checkpoint_is_written_beside_training_and_resumes(sft, monkeypatch):
    """Step 1's write lasts until step 2 is done, so it must have a copy of the state."""
    unbroken = sft("unbroken", device="cuda", compile=False)
    save, step, stepped, waited = checkpoints.save_sharded, Trainer.step, threading.Event(), []

    def slow_save(*arguments):
        waited.append(stepped.wait(30))
        save(*arguments)

    def failing_step(trainer, *arguments):
        figures = step(trainer, *arguments)
        if next(iter(trainer.optimizer.state.values()))["step"] == 2:
            stepped.set()
            raise OSError("planted")
        return figures

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_sharded", slow_save)
        patch.setattr(Trainer, "step", failing_step)
        sft(expect=1, device="cuda", compile=False, save_every=1)
    steps = signal_at(monkeypatch, Trainer, "step", 0, signal.SIGTERM)
    resumed = sft(device="cuda", compile=False)
    assert waited == [True] and len(steps) == 3
    torch.testing.assert_close(torch.tensor(logged(resumed)), torch.tensor(logged(unbroken)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_captured_decoding_gives_the_plain_answers(narrow_model, name):
    answers = []
    for tuned in True, False:
        device = choose_compute("cuda", "fp32", tuned).device
        decoder = Decoder(load_model(narrow_model(name), False, device_map=device))
        answers.append(decoder.generate([[5, 9, 100, 7, 8], [11, 12], [3]], [12, 5, 9], [], 0, 0)[0])
        assert tuning_outcomes().get("captured decoding", False) == tuned
    assert answers[0] == answers[1] and list(map(len, answers[0])) == [12, 5, 9]


@pytest.mark.parametrize(("name", "two_sided"), [("iq4_nl", True), ("q2_0", True), ("q2_0", False)])
def test_captured_rounding_is_as_good_as_the_plain_one(name, two_sided):
    torch.manual_seed(0)
    weight, mixing = torch.randn(256, 256), torch.randn(2, 256, 256) * torch.logspace(0, -1.5, 256)
    hessian, fisher = damped(mixing @ mixing.mT, 0.01)
    start = codecs.encode(weight, BY_NAME["q4_0" if name == "iq4_nl" else name])
    if name == "iq4_nl":  # the same blocks, with scales for levels that reach 127
        start = codecs.rescaled(type(start)(BY_NAME[name], start.shape, start.data), torch.tensor(1 / 16))
    start, costs = type(start)(start.type, start.shape, start.data.cuda()), []
    for tuned in True, False:
        choose_compute("cuda", "fp32", tuned)
        matrix = Matrix(weight.cuda(), hessian.cuda(), fisher.cuda() if two_sided else None, start)
        errors = [codecs.decode(each).cpu() - weight for each in round_with_feedback([matrix] * (1 + tuned))]
        costs += [((fisher @ each if two_sided else each) @ hessian * each).sum().item() for each in errors]
        assert tuning_outcomes().get("captured rounding", False) == tuned
    assert costs[:2] == pytest.approx([costs[2]] * 2, rel=0.03)


def test_states_that_do_not_fit_travel_and_come_back_the_same(narrow_model, tmp_path, monkeypatch):
    teacher, results = open_teacher(narrow_model(), choose_compute("cuda", "fp32")), []
    rows = [batches.Example.of([3, 4], list(range(5, 5 + length))) for length in (4, 9, 20)]
    parts = batches.make_batches(rows, 16)
    for share in 0.2, 0:
        monkeypatch.setattr(batches, "STATES_SHARE", share)
        states = batches.States(teacher, parts, tmp_path).advance_to(1).fork(parts).advance_to(2)
        assert all(each.is_cuda == bool(share) for each in states._states.values())
        results.append([states[part].cpu() for part in parts])
    torch.testing.assert_close(*results)


def test_the_split_cache_decodes_by_flash_and_prefills_by_flex(narrow_model):
    device = choose_compute("cuda", "bf16").device
    model = load_model(narrow_model(), False, dtype=torch.bfloat16, device_map=device)
    plan = Plan(torch.tensor([[False, True], [False, False]]), 2, 64)
    ids = torch.randint(512, (2, gate_length(plan)), generator=torch.Generator().manual_seed(0)).to(device)
    tuned = compare_logits(model, plan, ids, graph=True)
    assert tuning_outcomes() == dict.fromkeys(["flash decoding", "captured decoding", "block-sparse prefill"], True)
    choose_compute("cuda", "bf16", False)
    plain = compare_logits(model, plan, ids, graph=True)
    assert tuned["max_logit_difference"] <= max(0.02, 2 * plain["max_logit_difference"])
