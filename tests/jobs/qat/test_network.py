import pytest
import torch
from transformers import AutoModelForCausalLM

from jobs.qat.batches import make_batches
from jobs.qat.generation import assembled
from jobs.qat.scores import evaluate
from jobs.qat.settings import spaced_layers
from jobs.qat.training.solver import find_stages
from shared.data.examples import Example
from shared.model.generation import stock_generate
from shared.model.tiny import save_tiny_model
from tests.helpers import GGUF_MODELS, logits_of, open_teacher

IDS = [5, 9, 100, 3, 44, 17, 300, 8, 21, 7, 64, 250]


@pytest.mark.parametrize("name", GGUF_MODELS)
@torch.no_grad()
def test_the_streamed_teacher_computes_and_generates_as_transformers_does(tiny_model, tmp_path, name):
    teacher = open_teacher(tiny_model(name))
    stock = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    torch.testing.assert_close(logits_of(teacher, IDS), stock(torch.tensor([IDS])).logits[0], atol=1e-4, rtol=1e-4)
    with assembled(teacher, tmp_path) as model:
        answers = stock_generate(model, [IDS, IDS[:3]], [], 5)
    for prompt, answer in zip([IDS, IDS[:3]], answers, strict=True):
        assert stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("llama", {"q k v": 0, "o": 1, "gate up": 0, "down": 1}),
        ("granite4", {"q k v": 0, "o": 0.4, "input_linear": 0, "output_linear": 0.4}),
        ("gemma3", {"q k v": 0, "o": 0, "gate up": 0, "down": 0}),  # a norm follows each
        ("gpt_neox", {"query_key_value": 0, "dense": 1, "dense_h_to_4h": 0, "dense_4h_to_h": 1}),
        ("qwen3_moe", {"q k v": 0, "o": 1, "gate_up": 0, "down": 0}),
    ],
)
def test_a_blocks_stages_and_their_gains_are_found_by_running_it(tiny_model, name, stages):
    teacher, found = open_teacher(tiny_model(name)), {}
    for stage in find_stages(teacher, 0, teacher.block(0)):
        names = (each.removesuffix(".weight").rpartition(".")[2].removesuffix("_proj") for each in stage.parameters)
        found[" ".join(names)] = stage.gain
    assert list(found) == list(stages) and found == pytest.approx(stages, abs=1e-4)


@torch.no_grad()
def test_scores_equal_those_of_transformers_row_by_row(tiny_model, tmp_path):
    folders = [tiny_model(), save_tiny_model(tmp_path / "other", seed=1)]
    examples = [Example.of(IDS[:3], IDS[3:8]), Example.of(IDS[2:4], IDS[:2])]
    teacher, other = map(open_teacher, folders)
    scores = evaluate(teacher, {"other": other}, {"": make_batches(examples, 64)}, tmp_path, "")[""]["other"]

    def on_answers(folder):
        model, states, logits = AutoModelForCausalLM.from_pretrained(folder), [], []
        model.model.norm.register_forward_pre_hook(lambda _, given: states.append(given[0][0]))
        for example in examples:
            answer = slice(len(example.prompt) - 1, -1)
            logits.append(model(torch.tensor([example.ids])).logits[0, answer])
            states[-1] = states[-1][answer]
        return torch.cat(logits).log_softmax(-1), torch.cat(states)

    (p, wanted), (q, states) = map(on_answers, folders)
    assert len(p) == 7
    assert scores.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)
    assert scores.kl_p99 == pytest.approx((p.exp() * (p - q)).sum(-1).quantile(0.99).item(), rel=1e-4)
    assert scores.distances[-1] == pytest.approx(
        ((states - wanted).norm(dim=-1) / wanted.norm(dim=-1)).mean().item(), rel=1e-4
    )
    assert scores.agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())


def test_spaced_layers():
    assert spaced_layers(64, 8) == [7, 15, 23, 31, 39, 47, 55, 63]
    assert spaced_layers(2, 8) == [0, 1]
