"""A drafter's loss over blocks, and the rounds that it would need for written answers.

The positions of a block are weighted by DFlash's exponential decay (arXiv 2602.06036) or by D-PACE. Both follow
`algorithms/common/dflash_family_model.py` of SpecForge 0.2.0, but D-PACE's sum is divided by the blocks, not the rows.
The selector's loss is that of speculators 0.9.0: a cross-entropy over its candidates, given the true token before.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from jobs.draft.blocks import Blocks, draft_blocks
from jobs.draft.dflash import Drafter
from jobs.draft.settings import DraftSettings
from shared.model.devices import Compute, upload
from shared.model.families import logit_scale
from shared.model.losses import logit_chunks, token_losses

_DPACE_ALPHA = 0.5


def decay(settings: DraftSettings) -> Tensor:
    """DFlash's weight of each drafted position: [block_size - 1]."""
    return torch.exp(-torch.arange(settings.block_size - 1) / settings.gamma)


def dpace_weights(losses: Tensor, loss_mask: Tensor) -> Tensor:
    """Weigh each position by how much of the expected acceptance depends on it. All are [blocks, block_size - 1]."""
    confidence = torch.where(loss_mask, torch.lerp(torch.exp(-losses), torch.ones_like(losses), _DPACE_ALPHA), 1)
    return (confidence.cumprod(1) * loss_mask).flip(1).cumsum(1).flip(1)


def greedy_tokens(drafter: Drafter, hidden: Tensor, head: Tensor, previous: Tensor) -> Tensor:
    """The token drafted from each of `hidden` [tokens, hidden], where it follows `previous` [tokens]."""
    chosen = []
    for chunk in logit_chunks(len(hidden), head):
        scores, tokens = drafter.scores(hidden[chunk], hidden[chunk].to(head.dtype) @ head.T, previous[chunk])
        best = scores.max(-1).indices
        chosen.append(best if tokens is None else tokens.gather(1, best[:, None])[:, 0])
    return torch.cat(chosen)


def rounds_needed(drafter: Drafter, blocks: Blocks, hidden: Tensor, head: Tensor) -> int:
    """Count the rounds in which greedy speculative decoding would write the rows' answers.

    `blocks` must have every possible anchor. `hidden` is [blocks, block_size - 1, hidden], and `head` [vocab, hidden].
    """
    correct = torch.arange(len(hidden), device=hidden.device)  # the blocks without a wrong token so far
    accepted = torch.zeros_like(correct)
    for position in range(hidden.shape[1]):  # the head is most of the cost, and a block needs it only until it errs
        correct = correct[blocks.loss_mask[correct, position]]
        if not len(correct):
            break
        drafted = greedy_tokens(drafter, hidden[correct, position], head, blocks.tokens[correct, position])
        correct = correct[drafted == blocks.tokens[correct, position + 1]]
        accepted[correct] += 1
    counts, rounds = iter(accepted.tolist()), 0
    for row in blocks.rows:
        next_anchor = 0
        for anchor, count in zip(row.anchors, counts, strict=False):
            if anchor >= next_anchor:
                next_anchor = anchor + count + 1
                rounds += 1
    return rounds


class BlockLoss(nn.Module):
    """Returns the summed loss in training mode. In eval mode it returns the rounds needed: tokens / acceptance."""

    def __init__(
        self, drafter: Drafter, embedding: Tensor, head: Tensor, settings: DraftSettings, compute: Compute, target: Any
    ) -> None:
        """`target` is the target's config."""
        super().__init__()
        self.drafter, self.embedding, self.head = drafter, embedding, head
        self.settings, self.compute = settings, compute
        self.decay = decay(settings).to(compute.device)
        self.common_tokens: Tensor | None = None  # with --softmax-tokens
        self.state_scale = torch.ones(drafter.fc.in_features, device=compute.device)
        self.target_scale = logit_scale(target) or getattr(target, "logit_scale", None) or 1
        self.target_cap = getattr(target, "final_logit_softcapping", None)

    def forward(self, blocks: Blocks) -> Tensor:
        with self.compute.autocast():
            hidden = draft_blocks(self.drafter, blocks, blocks.states * self.state_scale, self.embedding)
            if not self.training:
                return hidden.new_tensor(rounds_needed(self.drafter, blocks, hidden, self.head), dtype=torch.float32)
        head, vocabulary, labels = self._sampled_softmax(blocks)
        hidden, labels = hidden.flatten(0, 1).to(head.dtype), labels.flatten()
        if blocks.final_states is None and self.drafter.is_plain:
            on_labels = losses = token_losses(hidden, head, labels)
        else:
            final_states = hidden[:, :0] if blocks.final_states is None else blocks.final_states.flatten(0, 1)
            inputs = hidden, labels, blocks.tokens[:, :-1].flatten(), final_states.to(head.dtype)
            chunks = [[x[chunk] for x in inputs] for chunk in logit_chunks(len(hidden), head)]
            parts = [
                checkpoint(self._losses, head, vocabulary, *chunk, use_reentrant=False, preserve_rng_state=False)
                if len(chunks) > 1
                else self._losses(head, vocabulary, *chunk)
                for chunk in chunks
            ]
            losses, on_labels = (torch.cat(each) for each in zip(*parts, strict=True))
        weights = self.decay[: blocks.loss_mask.shape[1]]
        if self.settings.weights == "dpace":
            weights = dpace_weights(on_labels.detach().view_as(blocks.loss_mask), blocks.loss_mask)
        return (losses.view_as(blocks.loss_mask) * weights * blocks.loss_mask).sum()

    def _losses(
        self, head: Tensor, vocabulary: Tensor | None, hidden: Tensor, labels: Tensor, previous: Tensor, final: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each token's whole loss, and its cross-entropy on the label. `final` are the target's states, or empty."""
        logits, selector = self.drafter.scaled(hidden @ head.T).float(), self.drafter.candidate_selector
        teacher = self._target_logits(final, head) if final.shape[1] else None
        losses, on_labels = self._cross_entropy(logits, labels, teacher)
        if selector:
            logits, hidden = logits.detach(), hidden.detach()  # passed on, its gradient costs more than it gains
            candidates = logits.topk(min(selector.top_k, len(head))).indices
            is_missing = (candidates != labels[:, None]).all(1)
            candidates = torch.cat([candidates[:, :-1], torch.where(is_missing, labels, candidates[:, -1])[:, None]], 1)
            with self.compute.autocast():
                added = selector(hidden, previous, candidates if vocabulary is None else vocabulary[candidates])
            place = (candidates == labels[:, None]).int().argmax(1)
            teacher = None if teacher is None else teacher.gather(1, candidates)
            losses = losses + self._cross_entropy(logits.gather(1, candidates) + added, place, teacher)[0]
        return losses, on_labels

    def _target_logits(self, final_states: Tensor, head: Tensor) -> Tensor:
        logits = (final_states @ head.T).float() * self.target_scale
        return self.target_cap * (logits / self.target_cap).tanh() if self.target_cap else logits

    def _cross_entropy(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> tuple[Tensor, Tensor]:
        """On the labels mixed with the target's distribution by --distil, and on the labels alone."""
        logprobs = logits.log_softmax(-1)
        on_labels = -logprobs.gather(1, labels[:, None])[:, 0]
        if teacher is None:
            return on_labels, on_labels
        on_target = -((teacher / self.settings.distil_temperature).softmax(-1) * logprobs).sum(-1)
        return torch.lerp(on_labels, on_target, self.settings.distil), on_labels

    def _sampled_softmax(self, blocks: Blocks) -> tuple[Tensor, Tensor | None, Tensor]:
        """The head's rows to score [tokens, hidden], their ids unless they are all, and the labels' indices in them."""
        labels = blocks.tokens[:, 1:]
        if self.common_tokens is None:
            return self.head, None, labels
        # Without the random ones, nothing would ever push down a token that the data lacks.
        random_tokens = torch.randint(len(self.head), (len(self.common_tokens) // 4,))
        own_tokens = [torch.tensor([0, *row.ids]) for row in blocks.rows]  # 0 pads the labels
        chosen = upload(torch.cat([self.common_tokens, random_tokens, *own_tokens]).unique(), labels.device)
        return self.head[chosen], chosen, torch.searchsorted(chosen, labels.contiguous())
