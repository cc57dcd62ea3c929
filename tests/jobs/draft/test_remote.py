"""draft --server, against mocks with the faults of real servers."""

import functools
import json
import shutil
from collections import Counter

import pytest
import torch

from jobs.draft.remote import choose_model
from jobs.draft.settings import DraftSettings
from shared.errors import InputError
from shared.model.loading import load_model
from shared.model.tiny import tiny_tokenizer
from tests.helpers import lines_of, report_of, statuses, write_rows
from tests.servers import Raw, serving

MODELS, COMPLETIONS, CHAT = "/v1/models", "/v1/completions", "/v1/chat/completions"
TOKENIZER = tiny_tokenizer()


class Engine:
    """Greedy answers in OpenAI's form. `fault(route, prompt, tries)` may give another reply."""

    def __init__(self, answer, fault=lambda *_: None, ids=True, **listing):
        self.answer, self.fault, self.ids, self.listing = answer, fault, ids, listing
        self.bodies, self.tries = [], Counter()

    def __call__(self, route, body):
        if route == MODELS:
            return {"data": [{"id": "tiny", **self.listing}]}
        self.bodies.append(body)
        chat = body.get("messages")
        prompt = body.get("prompt") or TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        self.tries[route, str(prompt)] += 1
        fault = self.fault(route, prompt, self.tries[route, str(prompt)])
        if fault:
            return fault
        ids = self.answer(tuple(prompt))[: body["max_tokens"]]
        text = TOKENIZER.decode(ids)
        choice = {"message": {"content": text}} if chat else {"text": text, "token_ids": ids if self.ids else None}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        return {"choices": [choice | {"finish_reason": "length"}], "usage": usage, "model": "tiny"}


def answers_of(model):
    @functools.cache
    @torch.no_grad()
    def answer(prompt):
        ids = list(prompt)
        for _ in range(4):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        return ids[len(prompt) :]

    return answer


@pytest.fixture(scope="module")
def target(narrow_model):
    return answers_of(load_model(narrow_model(), False))


@pytest.fixture
def ask(draft, narrow_model, tmp_path, monkeypatch):
    """Regenerates ten rows on a server. The first two rows that the run has are held out."""
    monkeypatch.setattr("shared.engines.client._LONGEST_WAIT_SECONDS", 0)
    monkeypatch.setattr("jobs.draft.regenerate.free_memory", lambda: None)
    monkeypatch.setenv("STROP_API_KEY", "s3cret-key")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Is it {n}?"} for n in range(20)])
    common = {"model": narrow_model(), "data": data, "stages": "regenerate", "max_new_tokens": 4, "taps": 0}

    engines = []

    def run(engine, **settings):
        engines.append(engine)
        return draft(server=url, **common | {"concurrency": 1} | settings)

    # One address for all of a test's runs, so that a rerun is the very same command.
    with serving(lambda *request: engines[-1](*request), key="s3cret-key") as url:
        yield run


def is_the_targets(folder, target, rows=10):
    lines = lines_of(folder / "regenerated.jsonl")
    return len(lines) == rows and all(line["answer"] == target(tuple(line["prompt"])) for line in lines)


def at_rows(faults):
    """Gives the nth distinct prompt faults[n], from its second request on: the first is for the check."""
    seen = {}

    def fault(_route, prompt, tries):
        number = seen.setdefault(str(prompt), len(seen))
        return faults.get(number) if tries > 1 else None

    return fault


@pytest.mark.parametrize(
    ("listed", "served_model", "chosen"),
    [
        ([{"id": "org/m-base"}, {"id": "org/m"}], None, ("org/m", True)),
        ([{"id": "lora", "root": "/lora"}, {"id": "alias", "root": "org/m"}], None, ("alias", True)),
        ([{"id": "m-tuned"}, {"id": "/models/M/"}], None, ("/models/M/", False)),
        ([{"id": "default"}], None, ("default", False)),
        ([{"id": "org/m"}, {"id": "b"}], "b", ("b", True)),
        ([{"id": "org/m-tuned"}, {"id": "org/m-base"}], None, None),
        ([{"id": "a/m"}, {"id": "b/m"}], None, None),
        ([{"id": "org/m"}], "b", None),
    ],
)
def test_the_model_is_chosen_by_its_whole_name(listed, served_model, chosen):
    settings = DraftSettings(model="org/m", served_model=served_model)
    if chosen:
        entry, is_named = choose_model(listed, settings, "server")
        assert (entry["id"], is_named) == chosen
    else:
        with pytest.raises(InputError, match="--served-model"):
            choose_model(listed, settings, "server")


@pytest.mark.plants("server")
@pytest.mark.parametrize("ids", [True, False])
def test_other_weights_under_the_targets_name_are_refused(ask, narrow_model, capsys, ids):
    tuned = load_model(narrow_model(), False).requires_grad_(False)
    noise = torch.randn(tuned.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    tuned.lm_head.weight += 0.5 * tuned.lm_head.weight.std() * noise
    folder = ask(Engine(answers_of(tuned), ids=ids, id=str(narrow_model())), expect=2)
    assert "does not answer as --model does" in capsys.readouterr().err
    assert not any(path.read_bytes() for path in folder.rglob("regenerated.jsonl"))


def test_the_targets_weights_in_8_bits_pass(ask, narrow_model):
    rounded = load_model(narrow_model(), False, dtype=torch.bfloat16).requires_grad_(False)
    for weight in rounded.parameters():
        step = weight.abs().amax(-1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)
    assert statuses(ask(Engine(answers_of(rounded)))) == {"server": "passed"}


def test_a_target_that_does_not_fit_needs_its_name_and_stays_unchecked(ask, target, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("jobs.draft.target.available_memory", lambda: 9)
        ask(Engine(target), expect=2)
        assert "add --served-model tiny" in capsys.readouterr().err
        ask(Engine(target, at_rows({5: 400})), served_model="tiny", max_failed=0.1)
    folder = ask(Engine(target))
    assert statuses(folder) == {"server": "skipped"} and is_the_targets(folder, target)


@pytest.mark.parametrize("status", [400, 404])
def test_a_server_without_token_prompts_is_asked_by_chat(ask, target, narrow_model, tmp_path, capsys, status):
    model = shutil.copytree(narrow_model(), tmp_path / "thinker")
    (model / "chat_template.jinja").write_text(TOKENIZER.chat_template + "{{ '<think>' if enable_thinking }}")
    engine = Engine(target, lambda route, *_: route != CHAT and status)
    folder = ask(engine, model=model, chat_template_kwargs="enable_thinking=false")
    assert statuses(folder) == {"server": "passed"} and report_of(folder)["metrics"]["rows_retokenised"] == 10
    assert engine.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}
    ask(engine, model=model, chat_template_kwargs="enable_thinking=true", expect=2)
    assert "--chat-template-kwargs was" in capsys.readouterr().err


def test_a_server_with_another_chat_template_is_refused(ask, target, capsys):
    reply = {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 99}}
    ask(Engine(target, lambda route, *_: reply if route == CHAT else 400), expect=2)
    assert "read another prompt (99 tokens for" in capsys.readouterr().err


def test_passing_faults_cost_no_row_and_change_no_route(ask, target):
    aborted = {"choices": [{"text": "It", "finish_reason": "abort"}]}
    faults = {1: 404, 3: 404, 4: 503, 5: {"choices": []}, 6: aborted}
    engine = Engine(target, lambda _route, _prompt, tries: faults.get(tries))
    assert is_the_targets(ask(engine, concurrency=4), target) and {route for route, _ in engine.tries} == {COMPLETIONS}


def test_rows_that_the_server_never_takes_are_dropped_and_asked_for_on_a_rerun(ask, target, capsys):
    too_long = Raw(400, [json.dumps({"error": "The input exceeds the context size."}).encode()])
    ask(Engine(target, at_rows({2: 403, 3: too_long})), max_unusable=0.1, expect=2)
    assert "does not take 2 of 10 rows" in capsys.readouterr().err
    folder = ask(Engine(target, at_rows({2: 403, 3: too_long})))
    assert is_the_targets(folder, target, 8) and report_of(folder)["metrics"]["rows_failed"] == 2
    engine = Engine(target)
    assert is_the_targets(ask(engine), target) and len(engine.bodies) == 12 + 2


def test_a_listed_context_spares_the_request_and_keeps_earlier_turns(ask, target, tmp_path):
    def chat(number):
        turns = [("user", f"Is it {number}?"), ("assistant", "Yes"), ("user", "And so on. " * 20)]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    engine = Engine(lambda _: [30, 2], max_model_len=60)
    folder = ask(engine, data=write_rows(tmp_path / "chats.jsonl", map(chat, range(20))), max_server_gap=4)
    metrics = report_of(folder)["metrics"]
    assert (metrics["rows_regenerated"], metrics["turns_left_out"], len(engine.bodies)) == (10, 10, 12 + 10)


def test_failed_rows_stop_the_run_and_only_they_are_asked_for_again(ask, target, capsys):
    fallback = {"choices": [{"text": "It is so.", "finish_reason": "stop"}], "model": "another"}
    ask(Engine(target, at_rows({3: 400, 5: fallback})), max_failed=0.1, expect=1)
    engine = Engine(target)
    folder = ask(engine)
    assert is_the_targets(folder, target) and len(engine.bodies) == 12 + 8
    shown = "".join(capsys.readouterr())
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="replace")
    assert "2 of 10 rows have failed" in shown and "another model answered" in shown and "s3cret" not in shown + written


@pytest.mark.parametrize(("status", "good_requests"), [(401, 0), (403, 0), (403, 14)])
def test_a_refused_key_ends_the_run_at_once(ask, target, capsys, status, good_requests):
    engine = Engine(target, lambda *_: len(engine.bodies) > good_requests and status)
    ask(engine, max_unusable=1, expect=2)
    assert "API key" in capsys.readouterr().err and (not good_requests or len(engine.bodies) == good_requests + 2)


def test_rows_that_always_fail_do_not_pass_for_a_dead_server(ask, target, monkeypatch, capsys):
    monkeypatch.setattr("jobs.draft.regenerate._FAILURES_IN_A_ROW", 2)
    dying = Engine(target, lambda *_: len(dying.bodies) > 12 and 500)
    ask(dying, retries=0, max_failed=0.9, expect=1)
    assert "2 of 10 rows have failed, the last 2 in a row" in capsys.readouterr().err
    folder = ask(Engine(target, at_rows(dict.fromkeys(range(3, 7), 500))), retries=0, max_failed=0.5)
    assert is_the_targets(folder, target, 6)
