"""The published file and its Modelfile in conda-forge's llama.cpp and Ollama, by the commands of the summary."""

import os
import shlex
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import transformers

from shared.data.sources import SAMPLES
from shared.data.template_probes import turn
from shared.engines.processes import supervised_process
from shared.model.tiny import save_tiny_model
from tests.helpers import closed_port, report_of, strop, wait_for
from tests.integration.programs import run
from tests.vocabularies import BRACKETS, CHATML, FAMILIES, SIZES, byte_level, save_pieces, source_of

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France? Answer in one word."
TURNS = [turn("user", "Hi"), turn("assistant", "Hello!"), turn("user", "Well?"), turn("assistant", "Ask me.")]
CHATS = [
    [*start, turn("user", QUESTION)] for own in ([], [turn("system", "Be brief.")]) for start in (own, own + TURNS)
]


@contextmanager
def server(command, folder, ready):
    """Yields a function that posts to it, and its port, which replaces PORT in the command."""
    with closed_port() as port:
        command = [str(word).replace("PORT", str(port)) for word in command]

    def is_ready():
        with suppress(httpx.TransportError):
            return client.get(ready).is_success

    def post(route, **body):
        reply = client.post(route, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
        supervised_process(command, os.environ | {"HOME": str(folder)}, folder / "server.log"),
    ):
        wait_for(is_ready, 60)
        yield post, port


@pytest.fixture(scope="module")
def ollama(ollama_programs, tmp_path_factory):
    """A function that posts to a server of its own, and one that runs a line in a shell whose ollama talks to that."""
    home = tmp_path_factory.mktemp("ollama")
    variables = ["OLLAMA_HOST=127.0.0.1:PORT", f"OLLAMA_MODELS={home / 'models'}", "OLLAMA_NO_CLOUD=1"]
    with server(["env", *variables, ollama_programs / "ollama", "serve"], home, "/api/version") as (post, port):
        environment = {
            "PATH": f"{ollama_programs}:/usr/bin:/bin",
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
        }
        yield post, lambda line: run("sh", "-c", line, stdin="", **environment)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder of a small run on a real chat model, and the two commands of its summary."""
    folder = tmp_path_factory.mktemp("published") / "my run"
    small = {
        "layers": "26-29",
        "block_tokens": 1024,
        "sensitivity_tokens": 256,
        "data": SAMPLES / "conversations.jsonl",
    }
    small |= {
        "eval_rows": 12,
        "validation_rows": 2,
        "other_rows": 0,
        "samples": 0,
        "built_in_share": 0,
        "device": "cpu",
    }
    assert strop("qat", model=INSTRUCT, format="q4_k_m", out=folder, **small) == 0
    return folder, *(report_of(folder)["commands"][f"Run it in {name}"] for name in ("llama.cpp", "Ollama"))


def ask(post, name, chat, **more):
    options = {"temperature": 0, "num_predict": 300, "num_thread": 1, "num_ctx": 512} | more.pop("options", {})
    return post("/api/chat", model=name, messages=chat, stream=False, options=options, **more)


def assert_prompts_as_in_transformers(post, name, tokenizer, added=""):
    for chat in CHATS:
        prompt = ask(post, name, chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert added + prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert ask(post, name, chat, options={"num_predict": 1})["prompt_eval_count"] == len(ids)


def test_it_chats_and_stops_in_llama_cli(published, llama_cpp_programs):
    program, *words = shlex.split(published[1])
    one_turn = ["--single-turn", "--prompt", QUESTION, "--temp", 0, "--threads", 1, "--ctx-size", 512, "--predict", 300]
    answer = (
        run(llama_cpp_programs / program, *words, *one_turn, stdin="").partition(QUESTION)[2].partition("[ Prompt:")[0]
    )
    assert "Paris" in answer and "<|im" not in answer and len(answer.split()) < 150


def test_it_chats_and_stops_in_ollama(published, ollama):
    post, shell = ollama
    assert shell(f"{published[2]} {shlex.quote(QUESTION)}").strip()  # it samples, so any answer will do
    name = published[2].split()[-1]
    reply = ask(post, name, CHATS[0])
    assert reply["done_reason"] == "stop" and "Paris" in reply["message"]["content"]
    assert_prompts_as_in_transformers(post, name, transformers.AutoTokenizer.from_pretrained(INSTRUCT))


def assert_same_in_llama_server(llama_cpp_programs, file, tokenizer):
    """llama.cpp's programs have a Jinja of their own, which the job's check does not reach."""
    command = [
        llama_cpp_programs / "llama-server",
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        "PORT",
        "-t",
        1,
        "-c",
        512,
    ]
    with server(command, file.parent, "/health") as (post, _):
        for chat in CHATS:
            ids = post("/tokenize", content=post("/apply-template", messages=chat)["prompt"], add_special=True)
            assert ids["tokens"] == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("kind", ["Mistral", "no BOS, and odd characters"])
def test_other_templates_give_the_prompts_of_transformers(qat, llama_cpp_programs, ollama, tmp_path, kind):
    model, (post, shell) = save_tiny_model(tmp_path / "model", **SIZES), ollama
    for file in [*model.glob("tokenizer*"), model / "chat_template.jinja"]:
        file.unlink()
    if kind == "Mistral":
        source = source_of(save_pieces(model, chat_template=BRACKETS))
    else:
        odd = '\n{{ bos_token }}{{ pad_token }}""" {{ "{{" }} \\ 100%\u00a0\u200d🙂\t'
        source = source_of(model, byte_level(chat_template=odd + CHATML, pad_token="<unk>"))
    folder = qat(model=model, format="f16", built_in_share=0)
    assert_same_in_llama_server(llama_cpp_programs, folder / "model.gguf", source.tokenizer)
    shell(f"ollama create tiny -f {folder / 'Modelfile'}")
    assert_prompts_as_in_transformers(post, "tiny", source.tokenizer, "<s>" * (kind == "Mistral"))


@pytest.mark.release
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_in_the_older_llama_cpp_and_in_ollama(qat, llama_cpp_programs, ollama, tmp_path, family):
    wide = {"hidden_size": 256, "head_dim": 128, "query_pre_attn_scalar": 128, "moe_intermediate_size": 256}
    wide["intermediate_size"] = 1024 if family == "phi" else 256
    model = save_tiny_model(tmp_path / "model", family, **SIZES | FAMILIES[family] | wide)
    file = qat(model=model, bits=5, built_in_share=0) / "model.gguf"
    options = ["--predict", 8, "--ignore-eos", "--no-conversation", "--threads", 1, "--ctx-size", 256]
    command = [llama_cpp_programs / "llama-completion", "-m", file, "--prompt", "Once", *options]
    process = subprocess.run(list(map(str, command)), input=b"", capture_output=True, check=False)
    assert process.returncode == 0 and b"/     7 runs" in process.stderr, process.stderr[-2000:]
    post, shell = ollama
    shell(f"ollama create tiny -f {file.with_name('Modelfile')}")
    assert ask(post, "tiny", CHATS[0], options={"num_predict": 4})["eval_count"] > 0
