"""A vLLM plugin with plain torch in place of the CPU kernels that its wheel lacks. It is slow."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _map_slots(starts: Tensor, positions: Tensor, tables: Tensor, slots: Tensor, block: int, *_: Any) -> None:
    for table, (start, end) in zip(tables, itertools.pairwise(starts.tolist()), strict=False):
        slots[start:end] = table[positions[start:end] // block].long() * block + positions[start:end] % block


def _store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any) -> None:
    """The caches are [blocks, heads, tokens of a block, width]. A negative slot is padding."""
    real = (slots >= 0).nonzero()[:, 0]
    for new, cache in ((key, keys), (value, values)):
        cache.transpose(1, 2)[slots[real] // cache.shape[2], slots[real] % cache.shape[2]] = new[real]


def _attend(query: Tensor, keys: Tensor, values: Tensor, out: Tensor, starts: Tensor, *more: Any) -> None:
    lengths, scale, _, alibi, _, tables = more[:6]
    if alibi is not None:
        raise NotImplementedError("ALiBi needs vLLM's own kernels")
    for (start, end), length, table in zip(itertools.pairwise(starts.tolist()), lengths.tolist(), tables, strict=False):
        if end > start:
            used = table[: -(-length // keys.shape[2])].long()
            key, value = (cache[used].movedim(1, 0).flatten(1, 2)[None, :, :length] for cache in (keys, values))
            visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
            asked = query[None, start:end].transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(asked, key, value, visible, scale=scale, enable_gqa=True)
            out[start:end] = mixed[0].transpose(0, 1)


def _sample(logits: Tensor, seeds: Tensor, *_: Any) -> Tensor:
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=each) for each in generators])
    return (logits.float() - noise.log()).argmax(-1)


def _gated_delta(layer: Any, batch: Any, mixed: Tensor, betas: Tensor, decays: Tensor, out: Tensor, *_: Any) -> None:
    """Qwen3.5's linear attention: a short causal convolution, then the gated delta rule."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    windows, memories = layer.kv_cache[:2]
    windows = windows if is_conv_state_dim_first() else windows.mT
    kept = torch.exp(-layer.A_log.exp() * functional.softplus(decays.float() + layer.dt_bias))[..., None, None]
    rates = betas.float().sigmoid()[..., None]
    bounds = batch.non_spec_query_start_loc.tolist()[: batch.num_decodes + batch.num_prefills + 1]
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        window, memory = (states[int(batch.non_spec_state_indices_tensor[number])] for states in (windows, memories))
        if number >= batch.num_decodes and not batch.has_initial_state[number]:
            window.zero_()
            memory.zero_()
        signal = torch.cat([window, mixed[start:end].T], 1)
        window.copy_(signal[:, end - start :])
        signal = functional.silu(functional.conv1d(signal, layer.conv1d.weight, groups=len(signal))).T.float()
        pair = signal[:, : 2 * layer.key_dim].view(end - start, 2, layer.num_k_heads, -1)
        pair = pair * torch.rsqrt(pair.square().sum(-1, keepdim=True) + 1e-6)
        queries, keys = pair.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 2).unbind(1)
        values, state = signal[:, 2 * layer.key_dim :].view(end - start, layer.num_v_heads, -1), memory.float()
        for at, query, key, value in zip(range(start, end), queries, keys, values, strict=True):
            state = state * kept[at]
            surprise = rates[at] * (value - torch.einsum("hvk,hk->hv", state, key))
            state = state + torch.einsum("hv,hk->hvk", surprise, key)
            out[at] = torch.einsum("hvk,hk->hv", state, query) / query.shape[-1] ** 0.5
        memory.copy_(state)


def register() -> None:
    operators = {
        "init_cpu_memory_env": lambda *_: None,
        "get_scheduler_metadata": lambda *_: torch.empty(0),
        "compute_slot_mapping_kernel_impl": _map_slots,
        "cpu_attn_reshape_and_cache": _store,
        "cpu_attention_with_kv_cache": _attend,
        "greedy_argmax": lambda logits: logits.argmax(-1),
        "fused_gumbel_argmax": _sample,
        "causal_conv1d_weight_pack": lambda weight: weight[:, None],
    }
    for name, function in operators.items():
        setattr(torch.ops._C, name, function)
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention._cpu_gdn_attention_nonspec = _gated_delta
