"""What a file says of its tokenizer, chat template and generation settings.

llama.cpp's converter lists the tokens, from the tokenizer as this job loaded it. Its readers of a folder are left out:
they go by which files exist, some run the folder's code, and they take special tokens from a config that may be stale.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from gguf import TokenType
from transformers import AutoTokenizer

from shared.data.rendering import variables_of
from shared.data.template import Template, TemplateOptions
from shared.data.template_probes import ANSWER, USER
from shared.errors import InputError
from shared.files import read_json_or_empty, temporary_folder
from shared.model.loading import ModelSource

TOKENS, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.chat_template"
STOPS = "tokenizer.ggml.eos_token_ids"  # Ollama's own engine reads this list, and llama.cpp only the roles
_SPARE_STOP_ROLES = ("eom", "fim_pad", "fim_rep", "fim_sep")  # each ends generation, as eos and eot do
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has its pre-tokenizers built in and picks one by name. These are the steps that each name stands for.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "dbrx",
    (_CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES, "ignore_merges"): "llama-bpe",
    (_CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "qwen2",
    (_CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,): "qwen35",
}
# Settings of generation_config.json: transformers' default, and for those that a file holds their name there.
_SAMPLING = {"temperature": (1.0, "temp"), "top_k": (50, "top_k"), "top_p": (1.0, "top_p"), "min_p": (0.0, "min_p")}
_NO_PLACE = {"num_beams": 1, "typical_p": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_length": 0}
_NO_PLACE |= dict.fromkeys(
    ("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "epsilon_cutoff", "eta_cutoff"), 0
)


def _refuse(problem: str, mend: str) -> NoReturn:
    raise InputError(f"A GGUF file cannot express --model's {problem}. {mend}.")


@contextmanager
def converter_folder(source: ModelSource) -> Iterator[Path]:
    """A folder to show the converter in place of the model's. Any tokenizer that it loads is the job's own."""
    with temporary_folder() as folder, patch.object(AutoTokenizer, "from_pretrained", return_value=source.tokenizer):
        shutil.copy(source.folder / "config.json", folder)
        # Gemma's converter cuts the embedding to the length of this vocabulary, and all rows must stay.
        stand_in = {"model": {"vocab": [0] * source.config.vocab_size}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(stand_in))
        yield folder


def general_name(source: ModelSource) -> str:
    """The model's name. Only where that has "phi3" does llama.cpp drop the spaces after special tokens."""
    name = source.name.rstrip("/").rpartition("/")[2]
    added = {token.content: token.rstrip for token in getattr(source.tokenizer, "added_tokens_decoder", {}).values()}
    if {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= added.keys() and sum(added.values()) > added["</s>"]:
        return name if re.search("(?i)phi-?3", name) else f"{name} (phi3)"
    return re.sub("(?i)(phi)-?3", r"\1 3", name)


def added_ids(tokenizer: Any, chat: str) -> tuple[list[int], list[int]]:
    """The ids that go before and after a prompt. llama.cpp adds them to a `chat` too, so it must have them."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, start = encoded["input_ids"], encoded["special_tokens_mask"].index(0)
    if chat:
        return ids[:start] * (ids[:start] == tokenizer.encode(chat, add_special_tokens=False)[:1]), []
    return ids[:start], ids[start + encoded["special_tokens_mask"].count(0) :]


def add_vocabulary(model: Any, source: ModelSource, wanted: bool) -> None:
    """Call in place of the converter's `set_vocab`. Without a tokenizer, the file takes token ids only."""
    tokenizer, writer = source.tokenizer, model.gguf_writer
    if tokenizer is None or not wanted:
        model._set_vocab_none()
        return
    generation = read_json_or_empty(source.folder / "generation_config.json")
    template = Template(tokenizer, TemplateOptions())
    chat = template.shown([USER, ANSWER, USER], prompt=True) if tokenizer.chat_template else ""
    _add_tokens(model, source, chat)
    _add_sampling(writer, generation)

    roles = _stop_roles(writer, source, generation, template.terminator)
    before, after = added_ids(tokenizer, chat)
    # Where a file names no BOS, llama.cpp takes an ordinary token for one.
    starts: list[Any] = [*before, tokenizer.bos_token_id, getattr(source.config, "bos_token_id", None), roles["eos"]]
    roles["bos"] = next(index for index in starts if index in range(source.config.vocab_size))
    for role, index in (roles | {"unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}).items():
        if index is not None and index < source.config.vocab_size:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    _add_templates(writer, tokenizer, roles)


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if not part else [step for each in part[key] for step in _steps(each, key)] if key in part else [part]


def _pre_tokenizer(model: Any, tokenizer: Any, description: dict[str, Any]) -> str:
    """Name it by its steps, or else by the converter's hash, which is the same for some that split differently."""
    parts = (step for step in _steps(description["pre_tokenizer"], "pretokenizers") if step.get("use_regex", True))
    steps = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in parts)
    steps += ("ignore_merges",) * description["model"]["ignore_merges"]
    with suppress(NotImplementedError):
        return _PRE_TOKENIZERS.get(steps) or str(model.get_vocab_base_pre(tokenizer))
    _refuse(f"tokenizer, which splits text by {steps}", "Use a tokenizer that llama.cpp knows")


def _add_tokens(model: Any, source: ModelSource, chat: str) -> None:
    """A token for each row of the embedding, and the rules that split text into them."""
    tokenizer, writer, rows = source.tokenizer, model.gguf_writer, source.config.vocab_size
    description = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"model": {}}
    if description["model"].get("type") != "BPE":
        _refuse(
            "tokenizer, which is not BPE in a tokenizer.json", "Choose a model with byte-level or SentencePiece BPE"
        )
    for step in _steps(description["normalizer"], "normalizers"):
        # NFC leaves text alone as keyboards and editors write it. The others here mark SentencePiece's spaces.
        if step["type"] != "NFC" and step.get("prepend") != "▁" and step.get("pattern") != {"String": " "}:
            _refuse(f"tokenizer, whose normalizer has {step['type']}", "Remove that step from tokenizer.json")
    merges, is_sentencepiece = description["model"]["merges"], description["model"]["byte_fallback"]
    name = "default" if is_sentencepiece else _pre_tokenizer(model, tokenizer, description)
    model.get_vocab_base_pre = lambda _: name
    model.hparams["vocab_size"] = max(rows, max(tokenizer.get_vocab().values()) + 1)  # Gemma 3 has a token with no row
    tokens, types = (each[:rows] for each in model.get_vocab_base()[:2])
    if is_sentencepiece:
        kinds = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | {tokenizer.unk_token: TokenType.UNKNOWN}
        types = [kinds.get(token, kind) for token, kind in zip(tokens, types, strict=True)]
        # llama.cpp joins the pair with the best score, so scores follow the order of the merges.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        # It has one switch for a space before the text and after each special token. A chat decides it.
        writer.add_add_space_prefix("".join(tokenizer.tokenize(chat or "a")).count("▁") > chat.count(" "))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])


def _add_sampling(writer: Any, generation: dict[str, Any]) -> None:
    """The converter has written the stated settings. Add what `do_sample` implies, and refuse what has no place."""
    for key, usual in _NO_PLACE.items():
        if generation.get(key) and generation[key] != usual:
            _refuse(key, "Remove it from generation_config.json")
    for key, (default, name) in _SAMPLING.items():
        if generation.get("do_sample") and generation.get(key) is None:
            getattr(writer, f"add_sampling_{name}")(default)
    if generation.get("do_sample") is False:
        writer.add_sampling_temp(0.0)
    writer.add_suppress_tokens(generation.get("suppress_tokens") or [])


def _stop_roles(writer: Any, source: ModelSource, generation: dict[str, Any], turn_end: str | None) -> dict[str, int]:
    """List the stop tokens, and give each a role that ends generation."""
    added, texts = source.tokenizer.get_added_vocab(), generation.get("stop_strings") or []
    stops = list(source.stop_ids)
    for text in [texts] if isinstance(texts, str) else texts:
        if text not in added:
            mend = "Remove it from generation_config.json, and give it to llama.cpp or Ollama with each request"
            _refuse(f"stop string {text!r}, which is no special token of its tokenizer", mend)
        stops.append(added[text])
    if not stops:
        _refuse("tokenizer, as it has no token that ends a text", "Set eos_token in tokenizer_config.json")
    eos = source.tokenizer.eos_token_id if source.tokenizer.eos_token_id in stops else stops[0]
    eot = added[turn_end] if added.get(turn_end) in stops else eos
    others = [index for index in dict.fromkeys(stops) if index not in (eos, eot)]
    if len(others) > len(_SPARE_STOP_ROLES):
        mend = f"Keep {len(_SPARE_STOP_ROLES)} beside the tokenizer's own in generation_config.json"
        _refuse(f"{len(set(stops))} stop tokens", mend)
    writer.add_array(STOPS, list(dict.fromkeys(stops)))
    return {"eos": eos, "eot": eot} | dict(zip(_SPARE_STOP_ROLES, others, strict=False))


def _add_templates(writer: Any, tokenizer: Any, roles: dict[str, int]) -> None:
    """llama.cpp gives a template only the file's BOS and EOS, so each begins by setting the tokens that it lacks."""
    given = {f"{role}_token": tokenizer.convert_ids_to_tokens(roles[role]) for role in ("bos", "eos")}
    wanted = dict.fromkeys(given, "") | tokenizer.special_tokens_map
    own = tokenizer.chat_template or {}
    for name, source in (own if isinstance(own, dict) else {"default": own}).items():
        lacking = sorted(key for key in variables_of(source) & wanted.keys() if wanted[key] != given.get(key))
        lines = "".join(f"{{% set {key} = {json.dumps(wanted[key], ensure_ascii=False)} %}}\n" for key in lacking)
        writer.add_string(TEMPLATE if name == "default" else f"{TEMPLATE}.{name}", lines + source)
