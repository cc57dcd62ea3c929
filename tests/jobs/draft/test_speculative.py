import itertools
from collections import Counter

import pytest
import torch

from jobs.draft.blocks import attend_by_flex, attend_by_sdpa, collate_blocks, draft_blocks, draw_anchors
from jobs.draft.dflash import Drafter
from jobs.draft.folder import default_taps, new_config
from jobs.draft.settings import DraftSettings
from jobs.draft.speculative import DFlashProposer, generate, prompt_lookup, propose_by_lookup, verify
from shared.data.examples import Example
from shared.model.generation import Decoder, stock_generate
from shared.model.loading import load_model, open_model
from shared.model.tiny import save_tiny_model
from tests.helpers import CPU, HYBRID

PROMPT = [5, 9, 7, 5, 9, 11, 4]


def pair(folder, method="dflash", **config):
    torch.manual_seed(0)
    made = new_config(
        DraftSettings(taps=[0], block_size=4, mask_token_id=1, method=method),
        open_model(str(folder), check_tokenizer=False),
    )
    made.update(config)
    drafter = Drafter(made).requires_grad_(False)
    if drafter.candidate_selector:
        drafter.candidate_selector.top_k = 2
        for parameter in drafter.candidate_selector.parameters():
            parameter.normal_(std=0.2)
    return drafter, Decoder(load_model(folder, False), [0])


def test_default_taps():
    assert default_taps(36, 5) == [1, 9, 17, 25, 33] and default_taps(30, 1) == [15] and default_taps(2, 3) == [0]


def test_lookup_prefers_the_longest_and_then_the_latest_match():
    assert (
        prompt_lookup([1, 2, 3, 9, 2, 4, 1, 2], 2) == [3, 9]
        and prompt_lookup([2, 3, 2, 4, 2], 1) == [4]
        and not prompt_lookup([1, 2], 3)
    )


@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", {}), ("mistral", {"sliding_window": 6}), ("qwen3_5_text", HYBRID)],
    ids=["llama", "sliding", "hybrid"],
)
def test_greedy_answers_are_stock_transformers_whatever_is_drafted(tmp_path, kind, config):
    folder = save_tiny_model(tmp_path, kind, **config)
    [plain] = stock_generate(load_model(folder, False), [PROMPT], [], 24)
    target, right = Decoder(load_model(folder, False), [0]), itertools.cycle([0, 3, 1, 2])

    def partly_right(ids, states, limit):
        draft_tokens = torch.tensor(plain[len(ids) - len(PROMPT) :][:limit], dtype=torch.long)
        draft_tokens[next(right) :] = 0
        return draft_tokens, None

    done = generate(target, partly_right, PROMPT, 4, 24, [])
    assert done.answer == plain and done.rounds[:4] == [1, 4, 2, 3]
    stopped = generate(target, partly_right, PROMPT, 4, 24, [plain[9]]).answer
    assert stopped == plain[: plain.index(plain[9]) + 1]


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_batch_gets_the_answers_and_states_of_its_rows_alone(tiny_model, name):
    target, prompts = Decoder(load_model(tiny_model(name), False), [0]), [PROMPT, PROMPT[:3], PROMPT[2:]]
    answers, states = target.generate(prompts, [6, 2, 4], [], 0, seed=0)
    for prompt, room, answer, seen in zip(prompts, [6, 2, 4], answers, states, strict=True):
        assert [answer] == stock_generate(load_model(tiny_model(name), False), [prompt], [], room)
        torch.testing.assert_close(seen, target.states(prompt + answer[:-1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("draft_probs", [torch.tensor([[0.7, 0.2, 0.1]]), None], ids=["drafter", "lookup"])
def test_a_verified_token_has_the_targets_distribution(draft_probs):
    target_probs, draws, generator = torch.tensor([0.2, 0.3, 0.5]), 1000, torch.Generator().manual_seed(0)
    proposal = torch.tensor([1.0, 0, 0]) if draft_probs is None else draft_probs[0]
    draft_tokens = torch.multinomial(proposal, draws, replacement=True, generator=generator)
    first = [
        verify(token[None], draft_probs, target_probs.log().expand(2, -1), 1.0, generator)[0] for token in draft_tokens
    ]
    counts, expected = torch.tensor(first).bincount(minlength=3), draws * target_probs
    assert ((counts - expected) ** 2 / expected).sum() < 13.8  # chi-squared with 2 degrees of freedom, p = 0.001


@pytest.mark.parametrize("method", ["dflash", "dflash2", "lookup"])
@pytest.mark.integration
def test_sampling_keeps_the_targets_distribution(tmp_path, method):
    sizes = {"vocab_size": 3, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "initializer_range": 0.2}
    drafter, target = pair(save_tiny_model(tmp_path, **sizes), method.replace("lookup", "dflash"))
    prompt, draws, generator = [0, 1, 2, 0, 2, 1], 600, torch.Generator().manual_seed(0)
    seen = Counter()
    for _ in range(draws):
        propose = DFlashProposer(drafter, target, 0.9, generator) if method != "lookup" else propose_by_lookup
        seen[tuple(generate(target, propose, prompt, 4, 4, [], 0.9, generator).answer[1:3])] += 1
    answers = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = target.model(torch.cat([torch.tensor(prompt).expand(27, -1), answers], 1)).logits[:, -4:-1]
    expected = draws * (logits / 0.9).softmax(-1).gather(2, answers[..., None]).prod(1).view(3, 9).sum(0)
    counts = torch.tensor([seen[each] for each in itertools.product(range(3), repeat=2)])
    assert ((counts - expected) ** 2 / expected).sum() < 26.1  # chi-squared with 8 degrees of freedom, p = 0.001


@pytest.mark.parametrize(
    "config",
    [{}, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}],
    ids=["full", "sliding"],
)
@torch.no_grad()
def test_blocks_in_one_pass_see_what_each_sees_in_decoding(tiny_model, monkeypatch, config):
    monkeypatch.setattr("jobs.draft.blocks._QUERIES_AT_ONCE", 12)
    drafter, target = pair(tiny_model(), **config)
    rows = [draw_anchors(Example.of(PROMPT[:size], list(range(20, 28 + size))), 4) for size in (7, 2)]
    blocks, embedding = collate_blocks(rows, target.states, CPU.device), target.model.get_input_embeddings().weight
    together = iter(target.model.lm_head(draft_blocks(drafter, blocks, blocks.states, embedding)))
    for row in rows:
        propose, states, known = DFlashProposer(drafter, target, 1.0, None), target.states(row.ids), 0
        for anchor in row.anchors:
            alone = propose(row.ids[: anchor + 1], states[known:anchor], 3)[1]
            torch.testing.assert_close(alone, next(together).softmax(-1), atol=1e-6, rtol=1e-3)
            known = anchor
    inputs = blocks.states, blocks.tokens[:, 0], embedding, blocks.positions
    by_flex, by_sdpa = (drafter(*inputs, attention(blocks, drafter)) for attention in (attend_by_flex, attend_by_sdpa))
    torch.testing.assert_close(by_flex, by_sdpa, atol=1e-4, rtol=1e-4)


def test_anchors_lie_before_an_answer_token_and_change_from_step_to_step():
    example = Example(list(range(12)), [False, False, True, True, True, False, True, *[True] * 5])
    assert draw_anchors(example, 4).anchors == [2, 3, 6, 7, 8, 9, 10]
    draws = [draw_anchors(example, 4, 3, (0, step)).anchors for step in (1, 1, 2, 3)]
    assert (
        draws[0] == draws[1] and len({tuple(each) for each in draws}) > 1 and all(len(set(each)) == 3 for each in draws)
    )
