"""Tiny random models made on the spot, for `--smoke` and for tests, and a dry run's stand-in for a tokenizer."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from shared.data.sources import SAMPLES

_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_WITH_TOOLS = "{{ tools | tojson if tools }}" + _CHATML.replace(
    "message.content",
    "message.reasoning_content | default('') + (message.content or '') "
    "+ (message.tool_calls | tojson if message.tool_calls else '')",
)
_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 2,
}


def _train_tokenizer(files: list[Path], vocab_size: int, template: str) -> Any:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer.train(list(map(str, files)), vocab_size, show_progress=False, special_tokens=special)
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[2], chat_template=template)


def tiny_tokenizer(vocab_size: int = 512) -> Any:
    return _train_tokenizer([SAMPLES / "prose.txt"], vocab_size, _CHATML)


def stand_in_tokenizer(vocab_size: int) -> Any:
    """For a model that has none. It counts about 45% more tokens in English than a real one, and keeps tools."""
    return _train_tokenizer(sorted(SAMPLES.glob("*.*")), vocab_size, _WITH_TOOLS)


def save_tiny_model(folder: Path, model_type: str = "llama", seed: int = 0, **config: Any) -> Path:
    """Write a transformers folder with a tokenizer and a chat template. `config` overrides the sizes."""
    transformers.logging.disable_progress_bar()
    sizes = _SIZES | config
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
        for parameter in model.parameters():
            if parameter.ndim == 1:
                # Gains of exactly 1 and biases of 0 would hide a tensor that is misplaced or left out.
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
