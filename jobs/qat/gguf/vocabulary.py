"""The tokenizer's metadata: the converter's, corrected by the tokenizer as transformers loads it.

The converter knows published tokenizers by a hash, and reads their files. A fine-tune's may have neither a known hash
nor those files.
"""

import json
from collections.abc import Callable
from typing import Any

from shared.errors import InputError
from shared.model.loading import ModelSource

TOKENS, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.chat_template"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has its pre-tokenizers built in and picks one by name. These are the steps that each name stands for.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "llama-bpe",
    (_CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "qwen2",
    (_CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,): "qwen35",
}


def _description(tokenizer: Any) -> dict[str, Any]:
    return dict(json.loads(tokenizer.backend_tokenizer.to_str()))


def know_pre_tokenizers(model: Any, source: ModelSource) -> None:
    """Let the converter name a pre-tokenizer by its steps, where it does not know the hash."""
    by_hash = model.get_vocab_base_pre

    def name(_: Any) -> str:
        try:
            return str(by_hash(source.tokenizer))
        except NotImplementedError:
            top = _description(source.tokenizer)["pre_tokenizer"] or {"type": "none"}
        parts = (step for step in top.get("pretokenizers", [top]) if step.get("use_regex", True))
        steps = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in parts)
        if steps not in _PRE_TOKENIZERS:
            raise InputError(f"--model's tokenizer splits text in a way that llama.cpp has no name for: {steps}.")
        return _PRE_TOKENIZERS[steps]

    model.get_vocab_base_pre = name


def add_vocabulary(model: Any, set_vocab: Callable[[], None], source: ModelSource, wanted: bool) -> None:
    """Call in place of the converter's `set_vocab`. Without a tokenizer, the file takes token ids only."""
    tokenizer, writer = source.tokenizer, model.gguf_writer
    if tokenizer is None or not wanted:
        model._set_vocab_none()
        return
    description = _description(tokenizer)["model"]
    is_sentencepiece = bool(description.get("byte_fallback"))
    if is_sentencepiece and not (source.folder / "tokenizer.model").exists():
        model._set_vocab_llama_hf()
        # llama.cpp's SentencePiece tokenizer joins the pair with the best score, so scores follow the merge order.
        merges = (
            merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge) for merge in description["merges"]
        )
        ranks = {piece: rank for rank, piece in reversed(list(enumerate(merges)))}
        pieces = tokenizer.convert_ids_to_tokens(range(len(writer.kv_data[0][TOKENS].value)))
        writer.add_token_scores([-float(ranks.get(piece, 1e9)) for piece in pieces])
    else:
        try:
            set_vocab()
        except ValueError:  # the architecture's first models had a tokenizer.model
            model._set_vocab_gpt2()

    if is_sentencepiece:
        # llama.cpp has one switch for a space before the text and after each special token. A chat needs the second.
        lead = tokenizer.eos_token if tokenizer.chat_template else ""
        writer.add_add_space_prefix("▁" in "".join(tokenizer.tokenize(f"{lead}a")))
    other_stops = [index for index in source.stop_ids if index != tokenizer.eos_token_id]
    special = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id}
    special |= dict(zip(("eot", "eom"), reversed(other_stops), strict=False))
    for role, index in special.items():
        if index is not None:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
    probe = tokenizer.encode("a")
    writer.add_add_bos_token(probe[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(probe[-1] == tokenizer.eos_token_id)
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
        # llama.cpp takes some token for the BOS of a tokenizer that has none.
        lacks_bos = tokenizer.bos_token is None and "bos_token" in template
        writer.add_string(TEMPLATE, "{% set bos_token = '' %}" * lacks_bos + template)
