"""The engine's checks and the verdict, on an engine that is made to misbehave. tests/integration has the real ones."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobs.draft import served
from jobs.draft.engines import PLAIN, Method, Served, command
from jobs.draft.settings import DraftSettings
from jobs.draft.verify import Evaluator
from shared.model.loading import open_model
from tests.helpers import CPU, failed_checks, planting, report_of, statuses

FASTEST = {"plain": 10, "lookup": 12, "drafter": 15}  # tokens a second, at three draft tokens


@pytest.fixture
def on_fake_engine(draft, draft_settings, finished_draft, monkeypatch):
    """Evaluates the finished drafter in an engine that decodes as Strop does, but for `fault`."""
    source, folder = open_model(str(draft_settings["model"])), finished_draft / "drafter"
    evaluator, asked = Evaluator(folder, source, DraftSettings(), CPU), []

    def run(fault=lambda result, _: result, speeds=FASTEST, **settings):
        def decoder(method):
            def decode(prompt, room):
                asked.append(method.kind)
                done = evaluator.generate("drafter", prompt, limit=room)
                speed = speeds[method.kind] * (1 if method.size in (0, 3) else 0.5)
                return fault(Served(done.answer, len(done.rounds), len(done.answer) / speed), prompt)

            return decode

        monkeypatch.setattr(served, "require_python", lambda *_: None)
        monkeypatch.setattr("jobs.draft.job.require_python", lambda *_: None)
        monkeypatch.setattr(served, "in_servers", lambda _, methods, *__: [{x: decoder(x) for x in methods}])
        settings = {"drafter": folder, "stages": "evaluate", "serve_with": "vllm", "serve_on": "cpu"} | settings
        return draft(taps=None, block_size=None, **settings)

    run.asked = asked
    return run


def test_the_verdict_comes_first_and_the_command_is_for_the_fastest(on_fake_engine, capsys):
    report = report_of(on_fake_engine(min_speedup=1.4, beat_lookup=True))
    figures = [report["metrics"][f"engine_{name}"] for name in ("speedup", "lookup_speedup", "lookup_draft_tokens")]
    assert figures == pytest.approx([1.5, 1.2, 3]) and list(report["commands"]) == [
        "Serve it in vLLM",
        "Serve it in SGLang",
    ]
    assert report["metrics"]["engine_acceptance_length"] == report["metrics"]["acceptance_length"]
    assert report["verdict"].startswith("In vLLM the drafter is faster than prompt lookup")
    said = capsys.readouterr().out
    assert said.index("In vLLM the drafter") < said.index("acceptance length")
    assert on_fake_engine.asked[-6:] == ["drafter", "lookup", "plain", "plain", "lookup", "drafter"]


@pytest.mark.plants("beats_lookup")
@pytest.mark.plants("speedup")
def test_a_drafter_that_does_not_pay_is_not_recommended_and_can_fail(on_fake_engine):
    slow = FASTEST | {"drafter": 11}
    report = report_of(on_fake_engine(speeds=slow, out="told"))
    assert "slower than prompt lookup: train on more rows" in report["verdict"]
    [(purpose, line)] = report["commands"].items()
    assert "prompt lookup" in purpose and '"ngram"' in line and line.endswith("needs a GPU")
    folder = on_fake_engine(speeds=slow, expect=3, min_speedup=1.2, beat_lookup=True)
    assert failed_checks(folder) == {"speedup", "beats_lookup"}


def test_speed_is_not_judged_on_another_kind_of_device(on_fake_engine):
    folder = on_fake_engine(serve_on="gpu", min_speedup=9)
    assert (statuses(folder)["speedup"], statuses(folder)["served"]) == ("skipped", "passed")
    assert "engine_speedup" not in report_of(folder)["metrics"] and set(on_fake_engine.asked) == {"drafter"}


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        planting("served", lambda x, prompt: replace(x, rounds=x.rounds + 1)),
        planting("served_drafts", lambda x, prompt: replace(x, drafts=[(len(prompt), [500, 501, 502], [9.0] * 3)])),
        planting("served_answers", lambda x, prompt: replace(x, answer=x.answer[::-1])),
    ],
)
def test_an_engine_that_decodes_otherwise_fails(on_fake_engine, check, fault):
    assert check in failed_checks(on_fake_engine(fault, expect=3, serve_on="gpu"))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"serve_with": "sglang"}, "only on a GPU"),
        ({"serve_with": "vllm", "method": "dflash2"}, "DFlash 2 only on a GPU"),
        ({"serve_with": "auto", "target_gguf": __file__}, "is no GGUF file"),
        ({"serve_with": "none", "beat_lookup": True}, "leaves no engine"),
        ({"distil": 0.5, "states_from": "sglang"}, "SGLang does not send"),
        ({"load_target": False, "serve_with": "auto"}, "--states-from sglang"),
    ],
)
def test_what_no_engine_can_do_is_refused_at_once(draft, monkeypatch, capsys, settings, said):
    monkeypatch.setattr("jobs.draft.job.require_python", lambda *_: None)
    assert not draft(expect=2, **settings).exists()
    assert said in " ".join(capsys.readouterr().err.split())


def test_a_path_stays_one_word_and_each_engine_counts_in_its_own_way(monkeypatch):
    monkeypatch.setattr("jobs.draft.engines.sglang_untying", lambda *_: [])
    path, arguments = Path('/it\'s "my" $(run); é*'), (SimpleNamespace(), DraftSettings())
    sglang, vllm, llama_cpp = (
        shlex.split(command(engine, Method("drafter", 3), f"{path}/target", path, *arguments))
        for engine in ("sglang", "vllm", "llama.cpp")
    )
    assert {str(path), f"{path}/target"} <= set(sglang) & set(llama_cpp) and (sglang[-1], llama_cpp[-1]) == ("4", "3")
    assert json.loads(vllm[-1]) == {"method": "dflash", "model": str(path), "num_speculative_tokens": 3}
    assert command("llama.cpp", PLAIN, "a.gguf", path, *arguments) == "llama-server -m a.gguf"
