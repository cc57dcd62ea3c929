import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from jobs.bench import attention, verify
from jobs.bench.cache import SplitDecoder
from jobs.bench.plan import Plan
from shared.model.loading import load_model
from shared.model.tiny import save_tiny_model
from tests.helpers import HYBRID

MIXED = torch.tensor([[False, True], [False, False], [True, True]])
CONFIGS = {"llama": {}, "mistral": {"sliding_window": None}, "qwen2": {}, "qwen3": {}, "phi3": {"pad_token_id": None}}


def random_ids(length):
    return torch.randint(512, (2, length), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(save_tiny_model(tmp_path_factory.mktemp("three"), num_hidden_layers=3), False)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture_passes_the_gate(tmp_path, name):
    model = load_model(save_tiny_model(tmp_path, name, num_hidden_layers=3, **CONFIGS[name]), False)
    plan, ids = Plan(MIXED, 2, 8), random_ids(verify.gate_length(Plan(MIXED, 2, 8)))
    dense = Plan(torch.ones_like(MIXED), 2, 8)
    for each in (plan, dense):
        figures = verify.compare_logits(model, each, ids, graph=False)
        assert figures["max_logit_difference"] < 1e-4 and figures["top_token_agreement"] == 1
    assert (verify.masked_logits(model, plan, ids) - verify.masked_logits(model, dense, ids)).abs().max() > 0.1


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 50, "query_pre_attn_scalar": 32}
MIXED_FAMILIES = {
    "gemma3_text": (GEMMA, 50),
    "qwen2": (GEMMA | {"use_sliding_window": True}, 50),
    "qwen3_5_text": (HYBRID, 0),
    "qwen3_5_moe_text": (HYBRID | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}, 0),
    "qwen3_moe": (EXPERTS | {"num_experts": 4}, 2 + 8),
    "qwen2_moe": (EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}, 2 + 8),
    "olmoe": ({"num_experts_per_tok": 2, "num_experts": 4}, 2 + 8),
    "mixtral": ({"num_local_experts": 4}, 2 + 8),
}


@pytest.mark.parametrize("name", MIXED_FAMILIES)
def test_native_windows_recurrent_layers_and_experts_pass_the_gate(tmp_path, name):
    config, first_slots = MIXED_FAMILIES[name]
    model = load_model(save_tiny_model(tmp_path, name, **config), False)
    dense = Plan.dense(model.config, 2, 8)
    plan, ids = (
        dense.keeping(0.5 / len(dense.layers), torch.arange(4.0).view(2, 2)),
        random_ids(verify.gate_length(dense)),
    )
    for each in (dense, plan):
        assert verify.compare_logits(model, each, ids, graph=False)["max_logit_difference"] < 1e-4
    assert (verify.masked_logits(model, plan, ids) - verify.masked_logits(model, dense, ids)).abs().max() > 0.05
    assert SplitDecoder(model, plan, 1, 100).kv_bytes() == 2 * 64 * 4 * (2 * first_slots + 10 + 100)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(0, 5), st.integers(1, 140), st.lists(st.integers(0, 3) | st.integers(1, 150), min_size=1, max_size=6)
)
@torch.no_grad()
def test_any_mix_of_chunks_and_steps_gives_the_masked_logits(model, sinks, window, sizes):
    """A size of 0 stands for a decode step."""
    plan, ids = Plan(MIXED, sinks, window), random_ids(sum(size or 1 for size in sizes))
    wanted = verify.masked_logits(model, plan, ids)
    attention.use_split_attention(model)
    decoder = SplitDecoder(model, plan, 2, ids.shape[1])
    for size in sizes:
        logits = (decoder.prefill if size else decoder.step)(ids[:, decoder.seen :][:, : size or 1])
        torch.testing.assert_close(logits, wanted[:, decoder.seen - 1], atol=1e-4, rtol=0)
    whole = model.lm_head(attention.hidden_states(model, ids, attention.uncached_attention(plan, ids.device)))
    torch.testing.assert_close(whole, wanted, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="larger capacity"):
        decoder.step(ids[:, :1])


@pytest.mark.parametrize(
    ("start", "tokens", "sinks", "window"), [(0, 300, 4, 20), (700, 390, 130, 128), (3, 129, 0, 257)]
)
def test_flex_reads_every_visible_key_and_few_blocks(start, tokens, sinks, window):
    query, (first, recent) = (
        torch.randn(1, 2, 2, tokens, 8),
        (torch.randn(2, 1, 2, n, 8) for n in (sinks, window + tokens)),
    )
    inputs = query, list(recent), list(first), start, 0.3
    torch.testing.assert_close(attention.windowed_by_flex(*inputs), attention.windowed_attention(*inputs))
    mask = attention.sparse_mask(start, tokens, sinks, window, query.device)
    queries, keys = mask.mask_mod(0, 0, torch.arange(tokens)[:, None], torch.arange(mask.shape[-1])).nonzero().T
    assert mask.to_dense()[0, 0, queries // 128, keys // 128].all()
    assert attention.sparse_mask(0, 32768, sinks, window, query.device).kv_num_blocks.max() <= 5


def test_the_memory_is_really_freed(model):
    assert SplitDecoder(model, Plan(MIXED, 4, 16), 5, 1000).kv_bytes() == 2 * 5 * 64 * 4 * (3 * 1000 + 3 * 20)


def test_the_formula_gives_the_known_sizes_of_smollm2():
    plans = [
        Plan(torch.ones(30, 3).bool(), 4, 256).keeping(share, torch.rand(30, 3)) for share in (1, 0.75, 0.5, 0.25, 0)
    ]
    sizes = [plan.kv_bytes(1, 4128, 64, torch.float32) for plan in plans]
    assert sizes == [190218240, 144668672, 101099520, 55549952, 11980800]


def test_local_prefill_grows_in_proportion_to_the_length():
    def operations(length):
        query, key = torch.zeros(1, 1, 2, length, 8, device="meta"), torch.zeros(1, 1, length, 8, device="meta")
        with FlopCounterMode(display=False) as counter:
            attention.local_attention(query, key, key, 1.0, 4, 256)
        return counter.get_total_flops()

    assert operations(8192) == 8 * operations(1024) > 0


@torch.no_grad()
def test_the_step_compiles_whole_and_only_once(model):
    plan, ids, graphs = Plan(MIXED, 2, 4), random_ids(12), []
    wanted = verify.masked_logits(model, plan, ids)
    attention.use_split_attention(model)
    decoder = SplitDecoder(model, plan, 2, 12)
    decoder.static_step = torch.compile(
        decoder.static_step, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph
    )
    logits = torch.stack([decoder.step(tokens) for tokens in ids.T], 1)
    torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)
    assert len(graphs) == 1
