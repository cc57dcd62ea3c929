"""The DFlash drafter, which predicts a block of tokens in one pass from the target's hidden states, the "context".

It is a stack of Qwen3 layers whose keys and values also come from the context. A block is the target's last token, the
"anchor", followed by mask tokens. This follows `dflash/model.py` of dflash 0.1.0 (DFlash, arXiv 2602.06036), but for
the initial weights. Tensors have no batch dimension: all tokens lie end to end.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding, rotate_half

from jobs.draft.dflash2 import BlockConvolution, CandidateSelector

# (layer, the blocks' queries, keys and values of the context and then of the blocks) -> outputs.
# All are [1, heads, tokens, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}  # by --method
EMBEDDING_SCALE = "input_embedding_scale"  # in `dflash_config`
_LOOK_BACK = (1, 2, 3, 4)  # positions, for the local heads in turn
_MIN_FREQUENCY = 0.035  # radians a position; slower pairs of RoPE cannot tell neighbours apart


def method_of(config: Any) -> str:
    return "dflash2" if config.architectures == [ARCHITECTURES["dflash2"]] else "dflash"


def _filtered(sublayer: Callable[[Tensor], Tensor], convolution: Any, normed: Tensor, block_size: int) -> Tensor:
    if convolution is None:
        return sublayer(normed)
    kernels = convolution.kernels(normed)
    return convolution(sublayer(convolution(normed, kernels, 0, block_size)), kernels, 1, block_size)


class _Layer(Qwen3DecoderLayer):  # type: ignore[misc]
    """Qwen3's weights. Queries come from the blocks alone, and keys and values from the context too."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        is_dflash2 = method_of(config) == "dflash2"
        self.attention_conv, self.mlp_conv = (BlockConvolution(config) if is_dflash2 else None for _ in range(2))

    def forward(self, x: Tensor, context: Tensor, cos: Tensor, sin: Tensor, attend: Attend, block_size: int) -> Tensor:
        """`x` and `context` are [tokens, hidden]. `cos` and `sin` are [tokens of both, 1, head_dim], context first."""
        attention = partial(self._attention, context=context, cos=cos, sin=sin, attend=attend)
        x = x + _filtered(attention, self.attention_conv, self.input_layernorm(x), block_size)
        return x + _filtered(self.mlp, self.mlp_conv, self.post_attention_layernorm(x), block_size)

    def _attention(self, normed: Tensor, context: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attention = self.self_attn
        heads = (-1, attention.head_dim)
        both = torch.cat([context, normed])
        query = attention.q_norm(attention.q_proj(normed).unflatten(1, heads))
        key = attention.k_norm(attention.k_proj(both).unflatten(1, heads))
        value = attention.v_proj(both).unflatten(1, heads)
        query = query * cos[len(context) :] + rotate_half(query) * sin[len(context) :]
        key = key * cos + rotate_half(key) * sin
        inputs = (each.to(value.dtype).transpose(0, 1)[None] for each in (query, key, value))
        output = attend(attention.layer_idx, *inputs)
        return attention.o_proj(output[0].transpose(0, 1).flatten(1))


class Drafter(nn.Module):
    """Its tensors have the checkpoint's names. The embedding and the head are the target's."""

    def __init__(self, config: Any, recompute: bool = False) -> None:
        super().__init__()
        self.config, self.recompute = config, recompute
        self.taps: list[int] = config.dflash_config["target_layer_ids"]
        self.mask_id: int = config.dflash_config["mask_token_id"]
        self.embedding_scale: float = config.dflash_config.get(EMBEDDING_SCALE, 1)
        self.block_size: int = config.block_size
        self.fc = nn.Linear(len(self.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(_Layer(config, index) for index in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = Qwen3RotaryEmbedding(config)
        self.candidate_selector = CandidateSelector(config) if method_of(config) == "dflash2" else None

    @property
    def is_plain(self) -> bool:
        """Whether it drafts by the head's bare products."""
        return not (
            self.candidate_selector or {"output_multiplier", "final_logit_softcapping"} & {*self.config.dflash_config}
        )

    def mask_options(self, layer: int) -> tuple[int | None, bool]:
        """The layer's sliding window, and whether it is causal inside a block. Drafters trained here have neither."""
        slides = self.config.layer_types[layer] == "sliding_attention"
        window = self.config.sliding_window if slides else None
        causal = getattr(self.config, "is_causal", None)
        return window, slides if causal is None else causal

    def forward(self, states: Tensor, anchors: Tensor, embedding: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return what the head reads for each drafted token: [blocks, block_size - 1, hidden].

        `states` is [context, taps * hidden], `anchors` the token ids [blocks], and `positions` those of the context
        and then of the blocks [context + blocks * block_size].
        """
        block_size = (len(positions) - len(states)) // len(anchors)
        ids = anchors.new_full((len(anchors), block_size), self.mask_id)
        ids[:, 0] = anchors
        x = embedding[ids.flatten()].to(self.norm.weight.dtype) * self.embedding_scale
        context = self.hidden_norm(self.fc(states))
        cos, sin = self.rotary_emb(x, positions[None])
        for layer in self.layers:
            inputs = x, context, cos[0, :, None], sin[0, :, None], attend, block_size
            x = checkpoint(layer, *inputs, use_reentrant=False) if self.recompute else layer(*inputs)
        return self.norm(x.unflatten(0, ids.shape)[:, 1:])

    def scaled(self, logits: Tensor) -> Tensor:
        """Scale and cap the head's products as the drafter's own config says. The target's settings do not apply."""
        logits = logits * self.config.dflash_config.get("output_multiplier", 1)
        cap = self.config.dflash_config.get("final_logit_softcapping")
        return cap * (logits / cap).tanh() if cap else logits

    def scores(self, hidden: Tensor, products: Tensor, previous: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits to draft by, from the head's `products` [tokens, vocab] of `hidden`, after `previous` [tokens].

        With a selector they are those of its candidates, which come second: both [tokens, k].
        """
        logits = self.scaled(products)
        if not self.candidate_selector:
            return logits, None
        logits, candidates = logits.topk(self.candidate_selector.top_k)
        return logits + self.candidate_selector(hidden, previous, candidates), candidates


@torch.no_grad()
def init_weights(drafter: Drafter, states: Tensor, ids: Tensor, embedding: Tensor, head: Tensor) -> None:
    """Start a drafter on the CPU with the attention that it would have to learn, saving a third of a short training.

    `states` [tokens, taps * hidden] and `ids` [tokens] are a sample of what it will read.
    """
    hidden = drafter.config.hidden_size
    for name, parameter in drafter.named_parameters():
        if parameter.ndim == 2 and "_conv." not in name and not name.startswith("candidate_selector."):
            gain = 0.12 if name.endswith(("down_proj.weight", "fc.weight")) else 0.48
            parameter.normal_(std=gain / hidden**0.5)
    # The first tap knows the token, and the last one what follows it.
    for tap in (drafter.fc.weight[:, :hidden], drafter.fc.weight[:, -hidden:]):
        tap.diagonal().add_(0.5)
    tokens = _rms_norm(embedding[ids].cpu())
    masks = _rms_norm(embedding[[drafter.mask_id]].cpu()).expand(1 + len(tokens) // 5, -1)
    query_bias = _bias_direction(torch.cat([tokens, masks]))
    key_bias = _bias_direction(torch.cat([tokens, _rms_norm(drafter.fc(states))]))
    for layer in drafter.layers:
        _init_copying(layer.self_attn)
        _init_local_heads(layer.self_attn, drafter.rotary_emb.inv_freq, query_bias, key_bias)
    # With gains of 1, a tied head's first logits are so large that the first loss is several times that of chance.
    logit_std = head[:: max(1, len(head) // 4096)].float().var(0).sum().sqrt().item()
    drafter.norm.weight.fill_(min(1, 0.4 / logit_std))


def _rms_norm(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x.float(), x.shape[-1:])


def _bias_direction(samples: Tensor) -> Tensor:
    """The vector [hidden] whose product with all `samples` [n, hidden] is near 1. It stands in for a bias."""
    return torch.linalg.solve(samples.T @ samples / len(samples) + 0.1 * torch.eye(samples.shape[1]), samples.mean(0))


def _init_copying(attention: Any) -> None:
    """Make each token copy from those like it: queries resemble keys, and the output undoes the values."""
    group = attention.q_proj.out_features // attention.k_proj.out_features

    def for_each_query_head(weight: Tensor) -> Tensor:
        return weight.unflatten(0, (-1, attention.head_dim)).repeat_interleave(group, 0).flatten(0, 1)

    attention.q_proj.weight.add_(for_each_query_head(attention.k_proj.weight)).mul_(0.7)
    nn.init.orthogonal_(attention.v_proj.weight, 0.5)
    attention.o_proj.weight.copy_(0.3 / group * for_each_query_head(attention.v_proj.weight).T)


def _init_local_heads(attention: Any, frequencies: Tensor, query_bias: Tensor, key_bias: Tensor) -> None:
    """Give half the heads a constant query and key, rotated so that RoPE lines them up a few positions back."""
    queries = attention.q_proj.weight.unflatten(0, (-1, attention.head_dim))
    keys = attention.k_proj.weight.unflatten(0, (-1, attention.head_dim))
    amplitude = torch.where(frequencies > _MIN_FREQUENCY, 1.5, 0.0)
    local_heads = math.ceil(len(keys) / 2)
    for key in keys[:local_heads]:
        key.mul_(0.5).addr_(torch.cat([amplitude, torch.zeros_like(amplitude)]), key_bias)
    for head, query in enumerate(queries[: local_heads * len(queries) // len(keys)]):
        angles = -frequencies * _LOOK_BACK[head % len(_LOOK_BACK)]
        query.mul_(0.5).addr_(torch.cat([amplitude * angles.cos(), amplitude * angles.sin()]), query_bias)
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(1.3)
