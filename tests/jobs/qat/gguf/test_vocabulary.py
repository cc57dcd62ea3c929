"""What a file and its Modelfile say of the tokenizer. tests/integration has llama.cpp and Ollama read them."""

import json
import shlex
from pathlib import Path

import pytest
import tokenizers
import transformers
from gguf import TokenType

from jobs.qat.gguf.converter import find_layout
from jobs.qat.gguf.rotation import EMBEDDING
from jobs.qat.modelfile import modelfile
from jobs.qat.runtime import commands
from jobs.qat.verify_tokenizer import compare, expectations
from shared.data.template import TemplateOptions
from shared.engines.gguf.vocabulary import STOPS, TEMPLATE, TOKENS, general_name
from shared.errors import InputError
from shared.model.loading import open_model
from tests.vocabularies import CHATML, ROWS, byte_level, header_of, save_pieces, source_of


def token(file, role):
    return file.get(TOKENS)[file.get(f"tokenizer.ggml.{role}_token_id")]


def test_the_tokens_are_as_many_as_the_rows_of_the_embedding(tmp_path):
    tokenizer = byte_level()
    padded = header_of(source_of(tmp_path / "padded", tokenizer, "gemma3_text"))
    assert padded.get("tokenizer.ggml.token_type")[len(tokenizer) :] == [TokenType.UNUSED] * (ROWS - len(tokenizer))
    short = header_of(source_of(tmp_path / "short", tokenizer, "gemma3_text", vocab_size=len(tokenizer) - 1))
    assert short.get(TOKENS) == tokenizer.convert_ids_to_tokens(range(len(tokenizer) - 1))


def test_a_gemma_without_a_tokenizer_keeps_its_embedding_and_takes_ids(tmp_path):
    source = source_of(tmp_path, family="gemma3_text")
    assert find_layout(source).slots[EMBEDDING].shape[0] == ROWS
    file = header_of(source)
    assert file.get("tokenizer.ggml.model") == "none"
    assert "TEMPLATE" not in modelfile(file, None, {})


def test_the_converter_is_silent_and_runs_no_code_of_the_folder(tmp_path, capfd):
    """This name of a class makes the converter's own reader trust the folder."""
    source = source_of(tmp_path, byte_level())
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = {"tokenizer_class": "HybridDNATokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    assert header_of(source).get("tokenizer.ggml.model") == "gpt2"
    assert capfd.readouterr() == ("", "")


def test_special_tokens_are_the_tokenizers_and_the_configs_end_stops_too(tmp_path):
    file = header_of(source_of(tmp_path, byte_level(bos_token="<s>"), bos_token_id=0, eos_token_id=2))
    assert [token(file, role) for role in ("bos", "eos", "eot", "eom")] == ["<s>", "<|im_end|>", "<|im_end|>", "</s>"]
    assert file.get(TEMPLATE) == CHATML


@pytest.mark.parametrize(
    ("template", "adds"), [(None, [True, True]), ("{{ bos_token }}" + CHATML, [True, False]), (CHATML, [False, False])]
)
def test_nothing_is_added_to_a_prompt_that_a_chat_lacks(tmp_path, template, adds):
    tokenizer = byte_level(around="<s> $A </s>", bos_token="<s>", eos_token="</s>", chat_template=template)
    file = header_of(source_of(tmp_path, tokenizer))
    assert [file.get(f"tokenizer.ggml.add_{role}_token") for role in ("bos", "eos")] == adds


def test_each_template_sets_the_tokens_that_llama_cpp_does_not_give_it(tmp_path):
    templates = {"default": "{{ bos_token }}" + CHATML, "tool_use": "{{ pad_token + eos_token }}"}
    file = header_of(source_of(tmp_path, byte_level(chat_template=templates, pad_token="<unk>")))
    assert file.get(TEMPLATE) == '{% set bos_token = "" %}\n' + templates["default"]
    assert file.get(f"{TEMPLATE}.tool_use") == '{% set pad_token = "<unk>" %}\n' + templates["tool_use"]


def test_the_name_has_phi3_only_for_tokens_that_strip_spaces(tmp_path):
    assert general_name(source_of(save_pieces(tmp_path / "tuned", stripping=True))) == "tuned (phi3)"
    assert general_name(source_of(tmp_path / "from-Phi-3", byte_level())) == "from-Phi 3"


@pytest.mark.parametrize(
    ("options", "generation", "message"),
    [
        ({"normalizer": "Lowercase"}, {}, "normalizer has Lowercase"),
        ({"steps": (r"\w+|\W",)}, {}, "splits text by"),
        ({"eos_token": None}, {}, "Set eos_token"),
        ({}, {"eos_token_id": [3, 4, 5, 6, 7]}, "6 stop tokens"),
        ({}, {"stop_strings": "\nUser:"}, "stop string"),
        ({}, {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(tmp_path, options, generation, message):
    with pytest.raises(InputError, match=message):
        header_of(source_of(tmp_path, byte_level(**options), generation=generation))


def test_a_tokenizer_that_is_not_bpe_is_refused(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "a": 1}, "<unk>"))
    with pytest.raises(InputError, match="not BPE"):
        header_of(source_of(tmp_path, transformers.PreTrainedTokenizerFast(tokenizer_object=backend)))


@pytest.mark.parametrize(
    ("generation", "parameters"),
    [
        ({"num_beams": 1, "bad_words_ids": None}, ["repeat_penalty 1"]),
        ({"do_sample": False, "temperature": 0.6}, ["temperature 0", "repeat_penalty 1"]),
        (
            {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.05},
            ["temperature 1", "top_k 50", "top_p 0.8", "min_p 0", "repeat_penalty 1.05"],
        ),
    ],
)
def test_the_modelfile_has_the_stops_and_the_sampling_settings(tmp_path, generation, parameters):
    tokenizer = byte_level()
    tokenizer.add_tokens(['"end" '])
    source = source_of(tmp_path, tokenizer, generation=generation | {"stop_strings": ["<stop0>", '"end" ']})
    file = header_of(source)
    assert len(file.get(STOPS)) == 3
    lines = [line.removeprefix("PARAMETER ") for line in modelfile(file, source.tokenizer, {}).splitlines()[2:]]
    assert lines == ['stop "<|im_end|>"', 'stop "<stop0>"', *parameters]


def test_the_commands_pass_the_switches_and_name_the_ollama_that_a_template_needs(tmp_path):
    counted = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}{{ mood }}"
    source, switches = source_of(tmp_path, byte_level(chat_template=counted)), {"mood": "it's late"}
    file = header_of(source)
    recipe = modelfile(file, source.tokenizer, switches, "Be brief.")
    llama_cpp, ollama = commands(Path("my run"), file, "me/My Model", switches, "Be brief.", recipe).values()
    wanted = [
        "llama-cli",
        "--chat-template-kwargs",
        json.dumps(switches),
        "--system-prompt",
        "Be brief.",
        "-m",
        "my run/model.gguf",
    ]
    assert shlex.split(llama_cpp) == wanted
    assert ollama.startswith("ollama create my-model -f 'my run/Modelfile' && ollama run my-model  # ")
    assert "TEMPLATE" not in recipe and "0.30" in ollama and 'SYSTEM """Be brief."""' in recipe


@pytest.mark.plants("llama_cpp_tokenizer")
def test_the_check_sees_a_wrong_token_in_any_prompt_and_a_stop_that_is_ignored(tiny_model):
    source = open_model(str(tiny_model()))
    request, wanted = expectations(source, TemplateOptions())
    chat = source.tokenizer.apply_chat_template(
        request["chats"]["a chat of several turns"][0], add_generation_prompt=True
    )
    assert wanted["a chat of several turns"] == chat["input_ids"]
    reply = wanted | {"ignored_stops": []}
    assert compare(wanted, reply, source.tokenizer).status == "passed"
    for name, ids in wanted.items():
        check = compare(wanted, reply | {name: [11, *ids]}, source.tokenizer)
        assert check.status == "failed" and name in check.detail
    assert "does not stop at '<|im_end|>'" in compare(wanted, reply | {"ignored_stops": [2]}, source.tokenizer).detail
