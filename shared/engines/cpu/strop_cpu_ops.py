"""A plugin with plain torch in place of the CPU kernels that the wheel of vLLM lacks. It is slow."""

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
    lengths, scale, causal, alibi, window, tables, cap, _, sinks = more[:9]
    if alibi is not None or cap or sinks is not None:
        raise NotImplementedError("ALiBi, soft-capping and attention sinks need vLLM's own kernels")
    for (start, end), length, table in zip(itertools.pairwise(starts.tolist()), lengths.tolist(), tables, strict=False):
        if end > start:
            used = table[: -(-length // keys.shape[2])].long()
            key, value = (cache[used].movedim(1, 0).flatten(1, 2)[None, :, :length] for cache in (keys, values))
            distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
            visible = (distance.abs() < (window if window > 0 else length)) & ((distance >= 0) | (not causal))
            asked = query[None, start:end].transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(asked, key, value, visible, scale=scale, enable_gqa=True)
            out[start:end] = mixed[0].transpose(0, 1)


def _sample(logits: Tensor, seeds: Tensor, *_: Any) -> Tensor:
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=each) for each in generators])
    return (logits.float() - noise.log()).argmax(-1)


def _rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """A `weight` of two dimensions has a row for each of x[0], x[1], ..."""
    weight = weight.view(len(x), *[1] * (x.ndim - 2), -1) if weight.ndim == 2 else weight
    out.copy_(functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight)


def _rotate(positions: Tensor, query: Tensor, key: Tensor | None, width: int, table: Tensor, halves: bool) -> None:
    """RoPE, in place. A row of `table` has the cosines and then the sines."""
    cos, sin = table[positions.flatten(), None].chunk(2, -1)
    for heads in (x.view(len(cos), -1, width)[..., : table.shape[1]] for x in (query, key) if x is not None):
        first, second = heads.chunk(2, -1) if halves else (heads[..., ::2], heads[..., 1::2])
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def _verify_greedily(
    out: Tensor, ends: Tensor, drafts: Tensor, best: Tensor, bonus: Tensor, greedy: Any, _: int
) -> None:
    for request, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if greedy is None or greedy[request]:
            accepted = int((drafts[start:end] == best[start:end]).cumprod(0).sum())
            out[request, : accepted + 1] = torch.cat([best[start:end], bonus[request].view(1)])[: accepted + 1]


def _next_anchors(
    sampled: Tensor, discard: Tensor, backup: Tensor, anchors: Tensor, counts: Tensor, *more: int
) -> None:
    vocabulary, _, requests = more
    for request in range(requests):
        valid = [token for token in sampled[request].tolist() if 0 <= token < vocabulary and not discard[request]]
        counts[request], anchors[request] = len(valid), valid[-1] if valid else backup[request]


def _last_accepted(ends: Tensor, counts: Tensor, starts: Tensor, last: Tensor, rejected: Tensor, requests: int) -> None:
    drafted = ends[:requests].diff(prepend=ends.new_zeros(1))
    rejected[:requests] = torch.where(drafted > 0, drafted + 1 - counts[:requests], 0)
    last[:requests] = starts[1 : requests + 1] - 1 - rejected[:requests]


def _mix_experts(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *more: Any) -> None:
    bias, _, weights, chosen, is_weighted, activation = more[:6]
    if bias is not None or activation != "silu":
        raise NotImplementedError("These experts need vLLM's own kernels")
    out.zero_()
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, -1)
        mixed = (functional.silu(gate) * up) @ down[expert].T
        out.index_add_(0, tokens, (mixed if is_weighted else mixed * weights[tokens, places, None]).to(out.dtype))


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
        "prepack_moe_weight": lambda weight, out, _: out.copy_(weight),
        "cpu_fused_moe": _mix_experts,
        "rms_norm": _rms_norm,
        "rotary_embedding": _rotate,
        # These three are for greedy requests with a drafter.
        "rejection_greedy_sample_kernel_impl": _verify_greedily,
        "eagle_prepare_next_token_padded_kernel_impl": _next_anchors,
        "eagle_prepare_inputs_padded_kernel_impl": _last_accepted,
        "causal_conv1d_weight_pack": lambda weight: weight[:, None],
    }
    for name, function in operators.items():
        setattr(torch.ops._C, name, function)
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention._cpu_gdn_attention_nonspec = _gated_delta


def register_with_sglang() -> None:
    """Its torch backend reads keys from the cache, so latent attention must take the form that reads latents."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def absorbed(*_: Any) -> Any:
        from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod

        return AttnForwardMethod.MLA

    handlers = "sglang.srt.models.deepseek_common.attention_backend_handler"
    HookRegistry.register(f"{handlers}.AttentionBackendRegistry.get_handler", lambda *_: absorbed, HookType.REPLACE)
