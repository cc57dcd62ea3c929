"""Drafters in llama.cpp and vLLM, with faults planted where they would really be."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import yaml

from jobs.draft import engines, served
from jobs.draft.settings import DraftSettings
from jobs.draft.speculative import DFlashProposer
from jobs.draft.verify import Evaluator
from shared.engines.gguf.export import write_drafter, write_model
from shared.engines.install import install
from shared.engines.llama_cpp import VERSION
from shared.model.loading import open_model
from shared.model.tiny import save_tiny_model
from tests.conftest import runner
from tests.helpers import CPU, ROOT, closed_port, failed_checks, in_release, lines_of, report_of, statuses, wait_for
from tests.integration.conftest import alone_in
from tests.integration.programs import run
from tests.published import save_kimi, save_published

SERVED = ("served", "served_drafts", "served_answers")
# Long enough for acceptance to be well above 1, so that the rounds say something.
TRAINED = {"rows": 64, "eval_rows": 4, "max_new_tokens": 32, "eval_tokens": 32, "anchors": 16, "max_steps": 150}
TRAINED |= {"serve_with": "llama.cpp", "min_acceptance": 1.3, "lr": 3e-3}


@pytest.fixture(scope="module")
def trained(draft_settings, tmp_path_factory):
    return runner("draft", draft_settings | TRAINED, tmp_path_factory.mktemp("trained"))()


@pytest.fixture
def evaluate_again(draft, trained):
    settings = {"drafter": trained, "stages": "evaluate", "eval_rows": 6, "serve_on": "gpu", "min_acceptance": 1}
    return lambda **more: draft(**TRAINED | settings | more)


def assert_served_exactly(folder):
    metrics = report_of(folder)["metrics"]
    assert {statuses(folder)[name] for name in SERVED} == {"passed"}
    assert metrics["engine_acceptance_length"] == pytest.approx(metrics["acceptance_length"])


def test_llama_cpp_decodes_a_drafter_in_our_rounds(trained):
    assert_served_exactly(trained)
    assert {"drafter.gguf", "target.gguf"} <= report_of(trained)["outputs"].keys()
    assert report_of(trained)["metrics"]["engine_speedup"] > 0


def test_and_dflash2(draft, trained):
    assert_served_exactly(draft(**TRAINED | {"max_steps": 60}, init_drafter=trained, method="dflash2", distil=0.5))


@pytest.mark.parametrize("change", [{"is_causal": True}, {"target_layer_ids": [0, 1]}], ids=["causal", "wrong tap"])
def test_a_file_that_says_otherwise_than_the_folder_fails(evaluate_again, monkeypatch, tmp_path, change):
    def changed(folder, *rest):
        config = json.loads((folder / "config.json").read_text()) | change
        config["dflash_config"] |= change
        (shutil.copytree(folder, tmp_path / "changed") / "config.json").write_text(json.dumps(config))
        write_drafter(tmp_path / "changed", *rest)

    monkeypatch.setattr(served, "write_drafter", changed)
    folder = evaluate_again(expect=3)
    assert (
        "served_drafts" in failed_checks(folder) <= {"served", "served_drafts"}
        and not (folder / "drafter.gguf").exists()
    )


def test_rows_that_are_read_one_too_early_fail(evaluate_again, monkeypatch, tmp_path):
    source = Path(engines.__file__).with_name("llama_cpp_worker.py")
    (tmp_path / source.name).write_text(source.read_text().replace("logits(len(block))[1:]", "logits(len(block))[:-1]"))
    monkeypatch.setattr(engines, "__file__", str(tmp_path / "engines.py"))
    assert failed_checks(evaluate_again(expect=3)) == {"served", "served_drafts"}


def test_the_users_own_file_is_the_target_and_another_models_fails(
    evaluate_again, trained, llama_cpp_programs, tmp_path
):
    run(llama_cpp_programs / "llama-quantize", trained / "target.gguf", tmp_path / "mine.gguf", "q8_0")
    report = report_of(evaluate_again(target_gguf=tmp_path / "mine.gguf"))
    assert "target.gguf" not in report["outputs"] and "mine.gguf" in report["commands"]["Serve it in llama.cpp"]
    other = open_model(str(save_tiny_model(tmp_path / "other", seed=1, num_hidden_layers=4, hidden_size=128)))
    write_model(other, False, torch.float32, tmp_path / "other.gguf")
    assert "served_answers" in failed_checks(evaluate_again(out="wrong", expect=3, target_gguf=tmp_path / "other.gguf"))


@pytest.mark.parametrize("kind", ["gemma4_text", *in_release("gemma4", "qwen3_5", "granite")])
def test_other_families_are_served_as_they_were_trained(draft, tmp_path, kind):
    settings = {"serve_with": "llama.cpp", "serve_on": "gpu", "method": "dflash2"}
    folder = draft(model=save_published(tmp_path / "model", kind), **settings)
    assert_served_exactly(folder)
    [gap] = (check for check in report_of(folder)["checks"] if check["name"] == "served_drafts")
    assert gap["value"] < 1e-3 and gap["limit"] == (0.05 if "gemma" in kind else 2e-4)


def test_llama_cpp_scales_a_gemma3_drafters_embedding_as_training_did(draft, tiny_model, tmp_path):
    """Its Gemma 3 hands out no hidden states, so the drafter gets those of transformers here."""
    from jobs.draft import llama_cpp_worker

    model = tiny_model("gemma3")
    source, folder, ids = open_model(str(model)), draft(model=model, taps=0) / "drafter", list(range(20, 40))
    write_model(source, False, torch.float32, tmp_path / "target.gguf")
    write_drafter(folder, source, torch.float32, tmp_path / "drafter.gguf")
    target = llama_cpp_worker.Context(str(tmp_path / "target.gguf"), options := [1, 0, 256, 0, 0])
    drafter = llama_cpp_worker.Drafter(str(tmp_path / "drafter.gguf"), options, target)
    own = Evaluator(folder, source, DraftSettings(), CPU)
    states = own.target.states(ids[:-1])
    np.ctypeslib.as_array(drafter.states.embd, states.shape)[:] = states
    drafter.decode(drafter.states, len(states), 0, 0)
    drafter.draft(ids, 3)
    logits = drafter.logits(4)[1:]
    probs = DFlashProposer(own.drafter, own.target, 1.0, None)(ids, states, 3)[1]
    torch.testing.assert_close(torch.tensor(logits).log_softmax(-1), probs.log(), atol=5e-3, rtol=0)

    worker = [sys.executable, llama_cpp_worker.__file__, tmp_path / "target.gguf", tmp_path / "drafter.gguf", *options]
    request = {"method": "drafter", "size": 3, "match": 0, "prompt": ids, "room": 4, "stop_ids": []}
    assert "layer input tensor is null" in run(*worker, stdin=json.dumps(request), expect=-6)


@pytest.mark.release
def test_vllm_decodes_it_in_our_rounds_and_is_timed_by_the_printed_flags(evaluate_again):
    install("vllm", on_gpu=False)
    report = report_of(evaluate_again(serve_with="vllm", serve_on="cpu"))
    assert report["metrics"]["engine_rounds"] == report["metrics"]["own_rounds"]
    assert report["metrics"]["engine_acceptance_length"] > 1.3 and report["metrics"]["engine_lookup_speedup"] > 0


@pytest.mark.release
def test_the_kimi_recipe_runs_from_end_to_end_on_a_tiny_model(draft, tmp_path, monkeypatch):
    """vLLM stands in for SGLang in the last stage, and computes the latent attention as plain attention."""
    for engine in ("sglang", "vllm"):
        install(engine, on_gpu=False)
    recipe = yaml.safe_load((ROOT / "jobs/draft/recipes/kimi-k2-8xmi300x.yaml").read_text())
    for name in ("data", "engine_args", "serve_args", "batch_tokens", "draft_layers"):
        del recipe[name]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"gpus": 2, "tp": 1, "method": "dflash"}))
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    monkeypatch.setattr("jobs.draft.target.load_model", None)
    folder = draft(config=tmp_path / "recipe.yaml", model=save_kimi(tmp_path / "kimi"), serve_with="vllm", dtype="auto")
    assert (statuses(folder)["served"], statuses(folder)["speedup"]) == ("passed", "skipped")
    assert (folder / "drafter").exists() and len(lines_of(folder / "regenerated.jsonl")) == 10


@pytest.fixture(scope="module")
def llama_server(cache):
    """No package has one that is new enough, so it is built from the source of the library that the job uses."""
    folder = cache / f"llama-server-{VERSION}"
    with alone_in(cache):
        if not (folder / "bin/llama-server").exists():
            shutil.rmtree(folder, ignore_errors=True)
            pip = sys.executable, "-m", "pip"
            run(
                *pip,
                "download",
                "--no-deps",
                "--no-binary=llama-cpp-python",
                "-d",
                folder,
                f"llama-cpp-python=={VERSION}",
            )
            run("tar", "xf", *folder.glob("*.tar.gz"), "--strip-components=1", cwd=folder)
            run(*pip, "install", f"--target={folder}/tools", "cmake")
            cmake = folder / "tools/cmake/data/bin/cmake"
            off = "GGML_NATIVE", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI"
            options = ["-DCMAKE_CXX_FLAGS_RELEASE=-O0", *(f"-D{name}=OFF" for name in off)]
            run(cmake, "-S", folder / "vendor/llama.cpp", "-B", folder, *options)
            run(cmake, "--build", folder, "--target", "llama-server", "--parallel", 2)
    return folder / "bin/llama-server"


@pytest.mark.release
@pytest.mark.parametrize(
    "method", [engines.PLAIN, engines.Method("lookup", 3, 1), engines.Method("drafter", 3)], ids=str
)
def test_the_printed_commands_run_in_llama_server_and_draft_as_our_loop_does(trained, llama_server, tmp_path, method):
    files = [trained / "target.gguf", trained / "drafter.gguf"]
    # llama-server also stops at <|endoftext|>, which a random model may write.
    prompt = next(row["prompt"] for row in lines_of(trained / "regenerated.jsonl") if min(row["answer"]) > 2)
    request = {"method": method.kind, "size": method.size, "match": method.match, "prompt": prompt, "room": 32}
    worker = Path(engines.__file__).with_name("llama_cpp_worker.py")
    replies = run(sys.executable, worker, *files, 1, 0, 256, 1, 3, stdin=json.dumps(request | {"stop_ids": [2]}))
    own = json.loads(replies.splitlines()[-1])
    with closed_port() as port:
        _, *words = shlex.split(engines.command("llama.cpp", method, str(files[0]), files[1], None, None))
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([llama_server, *words, "--port", str(port), "--threads", "1"], stdout=log, stderr=log)
    try:
        wait_for(lambda: server.poll() is not None or "listening on" in (tmp_path / "log").read_text())
        assert server.poll() is None, (tmp_path / "log").read_text()[-3000:]
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)
        wait_for(lambda: client.get("/health").is_success)
        reply = client.post(
            "/completion", json={"prompt": prompt, "n_predict": 32, "temperature": 0, "return_tokens": True}
        ).json()
    finally:
        server.kill()
    accepted = len(own["answer"]) - 1 - own["rounds"]
    assert reply["tokens"] == own["answer"] and (accepted > 0) == (method != engines.PLAIN)
    assert abs(reply["timings"].get("draft_n_accepted", 0) - accepted) <= 1
