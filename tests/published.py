"""Tiny models in the forms in which real ones are published."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from shared.model.tiny import tiny_tokenizer
from tests.helpers import HYBRID, narrow

TEXT = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_PATCHES = _VISION | {"image_size": 16, "patch_size": 8}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = {"global_head_dim": 64, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
_GEMMA4 |= _WINDOWS | {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
_QWEN35 = HYBRID | narrow("qwen35") | {"layer_types": HYBRID["layer_types"] * 2}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}
CONFIGS = {
    "gemma3": {"text_config": TEXT | _WINDOWS, "vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": TEXT | _GEMMA4, "vision_config": _VISION | {"num_key_value_heads": 1, "head_dim": 16}},
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 16},
    },
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": _PATCHES},
    "qwen3_5": {
        "text_config": TEXT | _QWEN35,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "out_hidden_size": 64,
        },
    },
    "gemma4_text": TEXT | _GEMMA4,
    "granite": TEXT | {"embedding_multiplier": 12.0, "logits_scaling": 8.0},
    "cohere": TEXT | {"logit_scale": 0.0625},
    "phi": TEXT,  # its head has a bias
    "gpt_neox": TEXT,
    "nemotron_h": TEXT | _MAMBA | {"layers_block_type": ["mamba", "attention", "mlp", "attention"]},
}


def save_published(folder, kind):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    is_wrapper = "text_config" in CONFIGS[kind]
    loader = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def changed_copy(model, folder, rename=lambda name: name, **config):
    """A copy with other values in config.json, and other tensor names. A tensor renamed to None is left out."""
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | config))
    tensors = {rename(name): x for name, x in load_file(model / "model.safetensors").items() if rename(name)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def without(tensor):
    return lambda name: None if name == tensor else name


KIMI_TEXT = TEXT | {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 1024}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}


def save_kimi(folder, with_vision=False):
    """As Kimi K2 and K2.6 are published: DeepSeek-V3 under other names, with code that no longer imports."""
    config = transformers.AutoConfig.for_model("deepseek_v3", **KIMI_TEXT)
    loader = transformers.AutoModelForCausalLM
    if with_vision:
        config = transformers.AutoConfig.for_model(
            "kimi_k25", text_config=config, vision_config=_VISION, projection_hidden_size=16, tie_word_embeddings=False
        )
        loader = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    loader.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text())
    text = fields.get("text_config", fields)
    text |= {"model_type": "kimi_k2", "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    text["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    text["auto_map"]["AutoConfig"] = "configuration_deepseek.DeepseekV3Config"
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "modeling_deepseek.py").write_text("from transformers.utils import is_torch_fx_available\n")
    own = 'import transformers\nclass DeepseekV3Config(transformers.DeepseekV3Config):\n    model_type = "kimi_k2"\n'
    (folder / "configuration_deepseek.py").write_text(own)
    return folder
