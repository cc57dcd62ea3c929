"""llama.cpp splits text and chats by a file's header as transformers does by the model's folder."""

import re
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

from jobs.qat import llama_cpp_worker
from jobs.qat.gguf import container
from jobs.qat.verify_tokenizer import check_tokenizer, compare, expectations
from shared.data.template import TemplateOptions
from shared.engines.gguf import vocabulary
from shared.model.loading import open_model
from shared.model.tiny import save_tiny_model
from tests.helpers import NARROW, in_release
from tests.vocabularies import BRACKETS, CHATML, FAMILIES, byte_level, header_of, save_pieces, source_of

BOTH = ("tokenizer.json", "tokenizer.model")


@pytest.fixture
def agreed(tmp_path):
    """Asserts that the check passes, and returns llama.cpp's reply. The worker runs in this process, to save time."""

    def check(source, **options):
        request, wanted = expectations(source, TemplateOptions(**options))
        container.write(tmp_path / "header.gguf", header_of(source).metadata, {}, list)
        reply = llama_cpp_worker.split(str(tmp_path / "header.gguf"), request, tmp_path)
        outcome = compare(wanted, reply, source.tokenizer)
        assert outcome.status == "passed", outcome.detail
        assert ("a chat of several turns" in reply) == bool(source.tokenizer.chat_template)
        return reply

    return check


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_both_kinds_of_tokenizer(agreed, tmp_path, family):
    agreed(source_of(tmp_path / "bytes", byte_level(), family))
    agreed(source_of(save_pieces(tmp_path / "pieces", BOTH), family=family))


@pytest.mark.parametrize(("steps", "name"), vocabulary._PRE_TOKENIZERS.items(), ids=vocabulary._PRE_TOKENIZERS.values())
def test_an_unknown_tokenizer_is_named_by_its_steps(agreed, tmp_path, steps, name):
    source = source_of(tmp_path / "model", byte_level(steps, normalizer="NFC"))
    assert header_of(source).get("tokenizer.ggml.pre") == name
    agreed(source)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"files": ["tokenizer.model"]},
        {"chat_template": BRACKETS},
        {"chat_template": CHATML},
        {"chat_template": None},
        {"chat_template": None, "add_prefix_space": False},
        {"stripping": True},
    ],
    ids=["plain", "no tokenizer.json", "Mistral", "no BOS in chats", "base", "no space", "Phi-3"],
)
def test_sentencepiece_has_its_spaces_where_transformers_puts_them(agreed, tmp_path, options, legacy):
    agreed(source_of(save_pieces(tmp_path / "model", legacy=legacy, **options)))


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template": "{{ bos_token }}{{ pad_token }}" + CHATML, "pad_token": "<unk>"},
        {"chat_template": "{{ bos_token }}" + CHATML, "bos_token": "<s>", "around": "<s> $A </s>"},
        {"chat_template": "{{ bos_token }}" + CHATML, "bos_token": "<s>"},
        {"chat_template": CHATML + "{{ eos_token }}", "eos_token": None},
        {"chat_template": {"default": CHATML, "tool_use": "{{ bos_token }}{{ tools | tojson }}" + CHATML}},
        {"chat_template": None, "around": "<unk> $A </s>", "eos_token": "</s>"},
    ],
    ids=["no BOS", "BOS added and written", "BOS only written", "no EOS", "tool_use", "base"],
)
def test_special_tokens_come_once_and_only_where_transformers_has_them(agreed, tmp_path, options):
    agreed(source_of(tmp_path / "model", byte_level(**options), eos_token_id=2))


def test_switches_and_the_date_reach_both_sides(agreed, tmp_path):
    source = source_of(tmp_path / "model", byte_level(chat_template="{{ strftime_now('%Y %S') }} {{ mood }}" + CHATML))
    reply = agreed(source, switches={"mood": "calm"}, now=datetime(1999, 12, 31, 23, 59, 59))
    assert source.tokenizer.decode(reply["a chat prompt"]).startswith("1999 59 calm<|im_start|>")


def test_six_stops_with_unknown_names_end_generation(agreed, llama_cpp_programs, tmp_path):
    tokenizer = byte_level(eos_token="<stop0>", chat_template=CHATML.replace("<|im_end|>", "<stop5>"))
    stops = tokenizer.convert_tokens_to_ids([f"<stop{n}>" for n in range(6)])
    source = source_of(tmp_path / "model", tokenizer, generation={"eos_token_id": stops})
    assert source.stop_ids == stops and agreed(source)["ignored_stops"] == []
    command = [llama_cpp_programs / "llama-tokenize", "-m", tmp_path / "header.gguf", "-p", "a"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(stops) <= set(map(int, re.findall(r"EOG token += (\d+)", log)))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"),
        *in_release(("ibm-granite/granite-4.0-350m", "granite"), ("openai-community/gpt2", "gpt_neox")),
    ],
)
def test_published_tokenizers(agreed, tmp_path, name, family):
    """Also as AutoTokenizer saves them. SmolLM2's then lacks its step for digits, and keeps the converter's hash."""
    own, saved = open_model(name).tokenizer, transformers.AutoTokenizer.from_pretrained(name)
    source = source_of(tmp_path / "model", saved, family, vocab_size=len(saved))
    agreed(source)
    agreed(replace(source, tokenizer=own))


@pytest.mark.parametrize(
    ("key", "wrong"),
    [("merges", ["t h"]), ("add_bos_token", True), ("pre", "no such name"), ("eom_token_id", 0)],
)
def test_the_check_fails_on_a_wrong_header(tmp_path, key, wrong):
    source = source_of(tmp_path, byte_level(), eos_token_id=40)
    metadata = header_of(source).metadata | {f"tokenizer.ggml.{key}": container.value(wrong)}
    [check] = check_tokenizer(Path(sys.executable), metadata, SimpleNamespace(student=None), source, {})
    assert check.status == "failed"


def test_a_student_may_have_a_template_of_its_own(tmp_path):
    source = source_of(tmp_path / "teacher", byte_level())
    student = header_of(source_of(tmp_path / "student", byte_level(chat_template=BRACKETS)))
    for plan, status in ((SimpleNamespace(student=student), "passed"), (SimpleNamespace(student=None), "failed")):
        assert check_tokenizer(Path(sys.executable), student.metadata, plan, source, {})[0].status == status


def test_a_token_that_strips_the_templates_spaces_is_refused_before_training(qat, tmp_path, capfd):
    model, tokenizer = save_tiny_model(tmp_path / "model", **NARROW), byte_level()
    tokenizer.add_tokens([tokenizers.AddedToken("<|im_start|>", lstrip=True, special=True)])
    tokenizer.save_pretrained(model)
    folder = qat(expect=2, model=model, built_in_share=0)
    assert "cannot express --model's tokenizer" in " ".join("".join(capfd.readouterr()).split())
    assert not list(folder.glob("checkpoint/*.safetensors"))
