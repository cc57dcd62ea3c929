"""A new drafter's weights. They begin with the attention that every drafter has to learn, which saves about a third
of a short training."""

import math
from typing import Any

import torch
from torch import Tensor

from jobs.draft.model import Drafter

_LOOK_BACK = (1, 2, 3, 4)  # places, for the local heads in turn
_SLOWEST_TURN = 0.035  # radians a place; slower pairs of RoPE cannot tell neighbours apart


def _normed(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:])


def _constant(samples: Tensor) -> Tensor:
    """The direction along which all samples are near 1. It stands in for the bias that these layers lack."""
    return torch.linalg.solve(samples.T @ samples / len(samples) + 0.1 * torch.eye(samples.shape[1]), samples.mean(0))


def _copy_what_is_alike(attention: Any) -> None:
    """Queries resemble keys, and the output undoes the values."""
    width, group = attention.width, attention.q_proj.out_features // attention.k_proj.out_features

    def for_each_query_head(weight: Tensor) -> Tensor:
        return weight.unflatten(0, (-1, width)).repeat_interleave(group, 0).flatten(0, 1)

    attention.q_proj.weight.add_(for_each_query_head(attention.k_proj.weight)).mul_(0.7)
    torch.nn.init.orthogonal_(attention.v_proj.weight, 0.5)
    attention.o_proj.weight.copy_(0.3 / group * for_each_query_head(attention.v_proj.weight).T)


def _look_back(attention: Any, turns: Tensor, in_queries: Tensor, in_keys: Tensor) -> None:
    """Half the heads get a constant query and key, turned so that RoPE lines them up a few places back."""
    queries, keys = (each.weight.unflatten(0, (-1, attention.width)) for each in (attention.q_proj, attention.k_proj))
    size, local = 1.5 * (turns > _SLOWEST_TURN), math.ceil(len(keys) / 2)
    for key in keys[:local]:
        key.mul_(0.5).addr_(torch.cat([size, torch.zeros_like(size)]), in_keys)
    for head, query in enumerate(queries[: local * len(queries) // len(keys)]):
        angles = -turns * _LOOK_BACK[head % len(_LOOK_BACK)]
        query.mul_(0.5).addr_(torch.cat([size * angles.cos(), size * angles.sin()]), in_queries)
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(1.3)


@torch.no_grad()
def initialise(drafter: Drafter, states: Tensor, ids: Tensor, embedding: Tensor, head: Tensor) -> None:
    """On the CPU. `states` and `ids` are a sample of what the drafter will read."""
    hidden = drafter.config.hidden_size
    for name, parameter in drafter.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(std=(0.12 if name.endswith(("down_proj.weight", "fc.weight")) else 0.48) / hidden**0.5)
    # The first tap knows the token, and the last one what follows it.
    for tap in (drafter.fc.weight[:, :hidden], drafter.fc.weight[:, -hidden:]):
        tap.diagonal().add_(0.5)
    tokens, mask = (_normed(embedding[each].cpu()) for each in (ids, [drafter.mask_id]))
    in_queries = _constant(torch.cat([tokens, mask.expand(1 + len(tokens) // 5, -1)]))
    in_keys = _constant(torch.cat([tokens, _normed(drafter.fc(states))]))
    for layer in drafter.layers:
        _copy_what_is_alike(layer.self_attn)
        _look_back(layer.self_attn, drafter.rotary_emb.inv_freq, in_queries, in_keys)
    # With gains of 1, a tied head's first logits are so large that the first loss is several times that of chance.
    spread = head[:: max(1, len(head) // 4096)].float().var(0).sum().sqrt().item()
    drafter.norm.weight.fill_(min(1, 0.4 / spread))
