"""Speculative decoding of one prompt. In each round a proposer drafts tokens, and one pass of the target verifies them.

The loop and the rejection sampling follow `dflash_generate` of dflash 0.1.0. The output has the target's distribution.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from jobs.draft.dflash import Drafter
from shared.model.generation import Decoder, choose, probabilities

# (all tokens so far, the target's states since the last call [tokens, taps * hidden], the most tokens to draft) ->
# the draft tokens [drafted], and if they were sampled, the probabilities that they were drawn from [drafted, vocab].
Proposer = Callable[[list[int], Tensor, int], tuple[Tensor, Tensor | None]]
_LONGEST_MATCH = 3


@dataclass
class Decoded:
    answer: list[int]
    rounds: list[int] = field(default_factory=list)  # how many tokens each gave; the prompt's pass gave the first


def propose_nothing(_ids: list[int], states: Tensor, _limit: int) -> tuple[Tensor, None]:
    return states.new_empty(0, dtype=torch.long), None


def prompt_lookup(ids: list[int], limit: int) -> list[int]:
    """Up to `limit` tokens that followed the latest earlier occurrence of the last three, two or one."""
    for size in range(_LONGEST_MATCH, 0, -1):
        for start in range(len(ids) - size - 1, -1, -1):
            if ids[start : start + size] == ids[-size:]:
                return ids[start + size :][:limit]
    return []


def propose_by_lookup(ids: list[int], states: Tensor, limit: int) -> tuple[Tensor, None]:
    return torch.tensor(prompt_lookup(ids, limit), dtype=torch.long, device=states.device), None


class DFlashProposer:
    """Drafts for one prompt. It caches the context's keys and values, and drops those of each block."""

    def __init__(
        self, drafter: Drafter, target: Decoder, temperature: float, generator: torch.Generator | None
    ) -> None:
        self._drafter, self._temperature, self._generator = drafter, temperature, generator
        self._embedding = target.model.get_input_embeddings().weight.to(target.device)
        self._head = target.model.get_output_embeddings()
        self._cache: dict[int, list[Tensor]] = {}

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = query.shape[2]
        if layer in self._cache:
            key, value = (torch.cat(pair, 2) for pair in zip(self._cache[layer], (key, value), strict=True))
        self._cache[layer] = [key[:, :, :-size], value[:, :, :-size]]
        window, causal = self._drafter.mask_options(layer)
        mask = None
        if window or causal:
            positions = torch.arange(key.shape[2], device=key.device)
            distance = positions[-size:, None] - positions
            mask = distance.abs() < (window or len(positions))
            if causal:
                mask &= distance >= 0
        return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    def __call__(self, ids: list[int], states: Tensor, limit: int) -> tuple[Tensor, Tensor | None]:
        anchor, device = len(ids) - 1, states.device
        positions = torch.arange(anchor - len(states), anchor + self._drafter.block_size, device=device)
        hidden = self._drafter(states, torch.tensor(ids[-1:], device=device), self._embedding, positions, self._attend)
        logits = self._head(hidden[0, :limit]).to(device)
        if self._head.bias is not None:  # training and the engines use the head's weight alone
            logits = logits - self._head.bias.to(device)
        if self._drafter.candidate_selector:
            return self._select(hidden[0], logits, torch.tensor(ids[-1:], device=device))
        logits = self._drafter.scaled(logits)
        draft_probs = probabilities(logits, self._temperature) if self._temperature else None
        return choose(logits, self._temperature, self._generator), draft_probs

    def _select(self, hidden: Tensor, products: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor | None]:
        """Choose from left to right, each token given the one before."""
        chosen, draft_probs = [anchor], torch.zeros_like(products, dtype=torch.float32)
        for at in range(len(products)):
            scores, candidates = self._drafter.scores(hidden[at, None], products[at, None], chosen[-1])
            assert candidates is not None
            chosen.append(candidates[0, choose(scores, self._temperature, self._generator)])
            draft_probs[at, candidates[0]] = probabilities(scores[0], self._temperature or 1)
        return torch.cat(chosen)[1:], draft_probs if self._temperature else None


def verify(
    draft: Tensor, draft_probs: Tensor | None, logits: Tensor, temperature: float, generator: torch.Generator | None
) -> list[int]:
    """Return the accepted tokens of `draft` [drafted], and one more from the target's `logits` [drafted + 1, vocab]."""
    if not temperature:
        target_tokens = logits.max(-1).indices
        accepted = int((target_tokens[:-1] == draft).cumprod(0).sum())
        return target_tokens[: accepted + 1].tolist()
    # The papers' p and q. Past the draft q is 0, so that the residual there is p.
    p = probabilities(logits, temperature)
    q = torch.zeros_like(p)
    q[:-1] = q[:-1].scatter(1, draft[:, None], 1) if draft_probs is None else draft_probs
    ratios = (p[:-1].gather(1, draft[:, None]) / q[:-1].gather(1, draft[:, None]))[:, 0]
    accepted = int((torch.rand(len(ratios), generator=generator, device=p.device) < ratios).cumprod(0).sum())
    residual = (p[accepted] - q[accepted]).clamp_min(0)
    residual = torch.where(residual.sum() > 0, residual, p[accepted])  # rounding can leave nothing
    return [*draft[:accepted].tolist(), int(torch.multinomial(residual, 1, generator=generator))]


@torch.no_grad()
def generate(
    target: Decoder,
    propose: Proposer,
    prompt: list[int],
    block_size: int,
    max_new_tokens: int,
    stop_ids: list[int],
    temperature: float = 0,
    generator: torch.Generator | None = None,
) -> Decoded:
    cache = target.new_cache()
    recurrent = any(cache.is_linear)
    if not recurrent:
        cache.activate_past_recording()  # lets sliding windows go back too
    logits, states = target.run(torch.tensor([prompt], device=target.device), cache)
    if not recurrent:
        cache.crop(0)
    output = Decoded(choose(logits[0], temperature, generator).tolist())
    while len(output.answer) < max_new_tokens and output.answer[-1] not in stop_ids:
        limit = min(block_size, max_new_tokens - len(output.answer)) - 1
        draft, draft_probs = propose(prompt + output.answer, states[0], limit)
        block = torch.cat([draft.new_tensor(output.answer[-1:]), draft])[None]
        cache_before = copy.deepcopy(cache) if recurrent and len(draft) else None
        logits, states = target.run(block, cache, keep=block.shape[1])
        tokens = verify(draft, draft_probs, logits[0], temperature, generator)
        tokens = tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stop_ids), None)]
        if not recurrent:
            cache.crop(len(tokens) - block.shape[1])
        elif len(tokens) < block.shape[1]:  # a recurrent state cannot go back, so it takes the accepted tokens anew
            cache = cache_before
            target.run(block[:, : len(tokens)], cache)
        states = states[:, : len(tokens)]
        output.answer += tokens
        output.rounds.append(len(tokens))
    return output
