"""Preferences: their spellings, the loss, and the check."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from jobs.sft.dpo import Pair, Pairs, as_pair, margins, on_pairs
from jobs.sft.loss import make_task
from jobs.sft.settings import SftSettings
from shared.data.examples import Example
from shared.data.rows import UnusableRowError
from shared.data.sources import SAMPLES
from shared.model import losses
from shared.training.loop import Trainer
from tests.helpers import CPU, NARROW, failed_checks, lines_of, report_of, write_rows
from tests.jobs.sft.test_gradients import save_family

ROWS = [
    ([5, 6, 7, 8], [9, 10, 2], [11, 12, 13, 14, 2]),
    ([5, 6, 20], [9, 30, 31, 32, 2], [9, 30, 33, 2]),
    ([40], [41, 2], [42, 2]),
]


def step_of(folder, reference_folder, beta):
    """The loss and the gradients of one step on ROWS."""
    pairs = Pairs([each for ask, *answers in ROWS for each in as_pair(*(Example.of(ask, x) for x in answers), False)])
    settings = SftSettings(loss="dpo")
    reference, trainer = (
        Trainer(
            on_pairs(make_task(AutoModelForCausalLM.from_pretrained(each), settings, CPU, False), beta), settings, CPU
        )
        for each in (reference_folder, folder)
    )
    pairs.reference = margins(reference, pairs, range(len(pairs)))
    loss = trainer.accumulate(list(pairs))
    return loss, {name.removeprefix("model."): each.grad for name, each in trainer.parameters.items()}


def save_two(folder, name):
    """A model, and another as its reference."""
    reference = save_family(folder / "reference", name)
    model = AutoModelForCausalLM.from_pretrained(reference)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder / "model")
    return folder / "model", reference


@pytest.mark.parametrize("name", ["tied", "granite", "qwen35", "capped", "mixtral"])
def test_loss_and_gradients_are_the_papers(tmp_path, monkeypatch, name):
    monkeypatch.setitem(losses.CROSS_ENTROPY_LOGITS, "cpu", (7 * 512, 3 * 512))
    folders = save_two(tmp_path, name)
    model, reference = map(AutoModelForCausalLM.from_pretrained, folders)

    def reward(prompt, answer):
        ids = torch.tensor([prompt + answer])
        logprobs = (each(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for each in (model, reference))
        return 0.3 * torch.sub(*logprobs)[range(len(answer)), answer].sum()

    wanted = sum(-(reward(ask, good) - reward(ask, bad)).sigmoid().log() for ask, good, bad in ROWS) / len(ROWS)
    wanted.backward()
    loss, gradients = step_of(*folders, beta=0.3)
    torch.testing.assert_close(loss, wanted.detach())
    torch.testing.assert_close(gradients, {name: x.grad for name, x in model.named_parameters()}, atol=1e-5, rtol=1e-4)


def test_a_pairs_prompt_is_computed_once(narrow_model):
    task = on_pairs(make_task(AutoModelForCausalLM.from_pretrained(narrow_model()), SftSettings(), CPU), 0.1)
    batch = task.collate([Pair(Example.of([5, 6, 7], [8, 2]), Example.of([5, 6, 7], [9, 10, 2]))])
    assert batch.rows.ids.tolist() == [[5, 6, 7, 8, 9, 10]]


def test_a_pair_needs_one_prompt_and_two_answers():
    with pytest.raises(UnusableRowError, match="are the same"):
        as_pair(Example.of([5], [6, 2]), Example.of([5], [6, 2]), False)
    with pytest.raises(UnusableRowError, match="differ before"):
        as_pair(Example.of([5, 6], [7]), Example.of([5, 8], [9]), False)


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


SPELLINGS = {
    "TRL": lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b},
    "TRL chat": lambda q, a, b: {"prompt": [user(q)], "chosen": [said(a)], "rejected": [said(b)]},
    "TRL implicit": lambda q, a, b: {"chosen": [user(q), said(a)], "rejected": [user(q), said(b)]},
    "UltraFeedback": lambda q, a, b: SPELLINGS["TRL implicit"](q, a, b) | {"prompt": q, "messages": [user(q), said(a)]},
    "ShareGPT": lambda q, a, b: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": b},
    },
    "Alpaca": lambda q, a, b: {"Instruction": q, "input": "", "Chosen": a, "Rejected": b},
    "output": lambda q, a, b: {"question": q, "output": a, "rejected_response": b},
    "JSON cells": lambda q, a, b: {key: json.dumps(x) for key, x in SPELLINGS["TRL implicit"](q, a, b).items()},
    "TRL text": lambda q, a, b: {"chosen": f"{q} {a}", "rejected": f"{q} {b}"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_trains_both_answers_after_one_prompt(sft, tmp_path, name):
    data = write_rows(tmp_path / "rows.jsonl", [SPELLINGS[name](f"Is {n} odd?", "Yes.", "No!") for n in range(8)])
    report = report_of(sft(data=data, loss="dpo", dry_run=True))
    [chosen], [rejected], _ = report["tables"][0]["rows"]
    assert chosen.endswith("Yes.<|im_end|>⟧") and rejected.endswith("No!<|im_end|>⟧")
    assert chosen.partition("⟦")[0] == rejected.partition("⟦")[0] and "odd?" in chosen.partition("⟦")[0]
    assert (report["metrics"]["training_examples"], report["metrics"]["rows_cut"]) == (7, 0)
    report = report_of(sft("plain", data=data, dry_run=True))
    assert "No!" not in str(report["tables"][0]) and "--loss dpo" in str(report["tables"][1])


def test_rows_without_a_rejected_answer_are_refused(sft, capsys):
    sft(expect=2, loss="dpo", data=SAMPLES / "conversations.jsonl")
    assert "no rejected answer" in " ".join(capsys.readouterr().err.split())


def test_answers_whose_prompt_is_missing_are_not_taken_for_texts(sft, tmp_path, capsys):
    rows = [{"chosen": f"It is {n}.", "rejected": "It is hard to say."} for n in range(20)]
    sft(expect=2, loss="dpo", data=write_rows(tmp_path / "rows.jsonl", rows))
    assert "prompt or text is empty" in " ".join(capsys.readouterr().err.split())


def test_the_saved_model_prefers_the_chosen_answers(sft, tiny_model):
    folder = sft(loss="dpo", model=tiny_model(attention_dropout=0.3, **NARROW))
    metrics = report_of(folder)["metrics"]
    assert lines_of(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), rel=1e-4)
    assert metrics["pair_accuracy"] == 1 and metrics["eval_loss_after"] < 0.9 * metrics["eval_loss_before"]


@pytest.mark.plants("pair_accuracy")
def test_a_model_that_ranks_the_held_out_pairs_wrongly_fails(sft, tmp_path):
    rows = lines_of(SAMPLES / "preferences.jsonl")[:5]
    turned = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    folder = sft(expect=3, loss="dpo", eval_data=write_rows(tmp_path / "turned.jsonl", turned))
    assert failed_checks(folder) == {"pair_accuracy"} and report_of(folder)["metrics"]["pair_accuracy"] == 0
