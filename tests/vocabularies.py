"""Small home-trained tokenizers of each kind, and model folders without weights that hold them."""

import functools
import io
import json

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from jobs.qat.gguf.container import Gguf
from jobs.qat.gguf.converter import find_layout
from shared.data.sources import SAMPLES
from shared.model.loading import open_model
from tests.helpers import HYBRID

ROWS = 640  # of the embedding, which is more than any of the tokenizers fills
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# As in Mistral, the system turn goes into the last question.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
SPECIAL = ["<unk>", "<s>", "</s>"]
ADDED = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "[INST]", "[/INST]", *(f"<stop{n}>" for n in range(6))]
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "phi": {"num_key_value_heads": 2, "intermediate_size": 256},
    "phi3": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "qwen3_5_text": HYBRID | {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {},
    "gpt_neox": {"num_key_value_heads": 2},
}
SIZES = {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
SIZES |= {"pad_token_id": None}
# The last line makes merges that tell the pre-tokenizers apart.
_LINES = (SAMPLES / "prose.txt").read_text().splitlines()[:60] + [
    "Don't panic:  12345 cost $67.80 (x):\n\n    x**2"
] * 40


@functools.cache
def _trained_bytes(steps):
    known = {"ByteLevel": pre_tokenizers.ByteLevel(False), "Digits": pre_tokenizers.Digits(individual_digits=True)}
    splits = [step for step in steps if step != "ignore_merges"]
    parts = [known.get(step) or pre_tokenizers.Split(tokenizers.Regex(step), "isolated") for step in splits]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges="ignore_merges" in steps))
    last = [] if "ByteLevel" in steps else [pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(parts + last), decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(_LINES, tokenizers.trainers.BpeTrainer(vocab_size=500, show_progress=False, **options))
    return backend.to_str()


def byte_level(steps=("ByteLevel",), around=None, normalizer=None, **options):
    """`around` is what the tokenizer makes of a text $A, such as "<s> $A"."""
    backend = tokenizers.Tokenizer.from_str(_trained_bytes(steps))
    backend.add_special_tokens(ADDED)
    if around:
        named = [(token, backend.token_to_id(token)) for token in SPECIAL]
        backend.post_processor = processors.TemplateProcessing(single=around, special_tokens=named)
    if normalizer:
        backend.normalizer = getattr(normalizers, normalizer)()
    options = {"eos_token": "<|im_end|>", "chat_template": CHATML} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


@functools.cache
def _trained_pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def save_pieces(folder, files=("tokenizer.json",), stripping=False, **options):
    """A SentencePiece tokenizer, in one or both of tokenizer.json and tokenizer.model."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(_trained_pieces())
    added = {500 + n: {"content": text, "special": True, "normalized": False} for n, text in enumerate(ADDED)}
    added = {
        index: token | {"rstrip": stripping and "endoftext" not in token["content"]} for index, token in added.items()
    }
    config = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added, "add_bos_token": True}
    config |= {"legacy": False, "chat_template": "{{ bos_token }}" + CHATML} | options
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if "tokenizer.json" in files:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    if "tokenizer.model" not in files:
        (folder / "tokenizer.model").unlink()
    return folder


def source_of(folder, tokenizer=None, family="llama", generation=None, **sizes):
    """Add a config, and the tokenizer and generation config if they are given, to the folder, and open it."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | sizes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return open_model(str(folder))


def header_of(source):
    return Gguf(source.folder, find_layout(source).metadata, {})
