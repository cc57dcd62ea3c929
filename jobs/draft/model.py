"""The DFlash drafter: Qwen3 layers whose keys and values also come from the target's states. Tokens lie flat."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm, Qwen3RotaryEmbedding, rotate_half

# (layer, the blocks' queries, keys and values of the context and then of the blocks) -> outputs.
# All are [1, heads, tokens, width].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class _Attention(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.index, self.width, hidden, bias = index, config.head_dim, config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * self.width, bias)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * self.width, bias)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * self.width, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.width, hidden, bias)
        self.q_norm = Qwen3RMSNorm(self.width, config.rms_norm_eps)
        self.k_norm = Qwen3RMSNorm(self.width, config.rms_norm_eps)

    def forward(self, x: Tensor, context: Tensor, turn: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        both, (cos, sin) = torch.cat([context, x]), turn
        query = self.q_norm(self.q_proj(x).unflatten(1, (-1, self.width)))
        key = self.k_norm(self.k_proj(both).unflatten(1, (-1, self.width)))
        value = self.v_proj(both).unflatten(1, (-1, self.width))
        query = query * cos[len(context) :] + rotate_half(query) * sin[len(context) :]
        key = key * cos + rotate_half(key) * sin
        mixed = attend(self.index, *(each.to(value.dtype).transpose(0, 1)[None] for each in (query, key, value)))
        return self.o_proj(mixed[0].transpose(0, 1).flatten(1))


class _Layer(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = _Attention(config, index), Qwen3MLP(config)
        self.input_layernorm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, context: Tensor, turn: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, turn, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    """Its tensors have the checkpoint's names. The embedding and the head are the target's."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.recompute = config, False
        self.taps: list[int] = config.dflash_config["target_layer_ids"]
        self.mask_id: int = config.dflash_config["mask_token_id"]
        self.block_size: int = config.block_size
        self.fc = nn.Linear(len(self.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(_Layer(config, index) for index in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = Qwen3RotaryEmbedding(config)

    def reach(self, layer: int) -> tuple[int | None, bool]:
        """The layer's window, and whether it is causal inside a block. Drafters trained here have neither."""
        slides, causal = self.config.layer_types[layer] == "sliding_attention", getattr(self.config, "is_causal", None)
        return self.config.sliding_window if slides else None, slides if causal is None else causal

    def forward(self, states: Tensor, anchors: Tensor, embedding: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Normed states for all places but the first of a block after each anchor token: [anchors, block - 1, width].

        `positions` are those of `states`, and then those of the blocks.
        """
        ids = anchors.new_full((len(anchors), (len(positions) - len(states)) // len(anchors)), self.mask_id)
        ids[:, 0] = anchors
        x = embedding[ids.flatten()].to(self.norm.weight.dtype)
        context = self.hidden_norm(self.fc(states))
        cos, sin = self.rotary_emb(x, positions[None])
        for layer in self.layers:
            inputs = x, context, (cos[0, :, None], sin[0, :, None]), attend
            x = checkpoint(layer, *inputs, use_reentrant=False) if self.recompute else layer(*inputs)
        return self.norm(x.unflatten(0, ids.shape)[:, 1:])
