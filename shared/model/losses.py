"""Cross-entropy and KL divergence over the vocabulary, in chunks that never hold all the logits at once.

Each chunk's gradient is taken in the forward pass, as in Liger Kernel's fused linear cross-entropy (Hsu et al., 2024).
Throughout, `hidden` is [tokens, width] after the final norm, `head` is [vocabulary, width], and `targets` is [tokens].
"""

from typing import Any

import torch
from torch import Tensor

from shared.model.tuning import Tuned, compiled

LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
# Logits made by one matrix product, and logits turned into their gradient in one go. On a CPU the first is large
# because each product rewrites the head's whole gradient, and the second small to stay in the cache.
CROSS_ENTROPY_LOGITS = {"cpu": (2**25, 2**20), "cuda": (2**29, 2**27)}


def _kl_pass(
    hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    kl = hidden.new_empty(len(hidden), dtype=torch.float32)
    agrees = hidden.new_empty(len(hidden), dtype=torch.bool)
    gradient = torch.empty_like(hidden) if with_gradient else None
    for part in logit_chunks(len(hidden), head):
        logprobs = (hidden[part].to(head.dtype) @ head.T).log_softmax(-1, dtype=torch.float32)
        teacher_logprobs = (teacher_hidden[part].to(head.dtype) @ teacher_head.T).log_softmax(-1, dtype=torch.float32)
        teacher_probs = teacher_logprobs.exp()
        if gradient is None:
            agrees[part] = logprobs.max(-1).indices == teacher_logprobs.max(-1).indices
        kl[part] = teacher_logprobs.sub_(logprobs).mul_(teacher_probs).sum(-1)
        if gradient is not None:
            gradient[part] = logprobs.exp_().sub_(teacher_probs).to(head.dtype) @ head
    return kl, agrees, gradient


class _ChunkedKL(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that backward needs none of them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
        kl, _, gradient = _kl_pass(hidden, head, teacher_hidden, teacher_head, with_gradient=True)
        ctx.save_for_backward(gradient)
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * upstream[:, None], None, None, None


def logit_chunks(tokens: int, head: Tensor, budget: int | None = None) -> list[slice]:
    """Slices of the tokens, each of which has at most `budget` logits."""
    step = max(1, (budget or LOGITS_AT_ONCE[head.device.type]) // len(head))
    return [slice(start, start + step) for start in range(0, tokens, step)]


def kl_divergence(hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
    """KL(teacher || student) for each token, [tokens]; differentiable in `hidden` alone."""
    if hidden.requires_grad:
        return _ChunkedKL.apply(hidden, head, teacher_hidden, teacher_head)
    return kl_and_agreement(hidden, head, teacher_hidden, teacher_head)[0]


@torch.no_grad()
def kl_and_agreement(
    hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor
) -> tuple[Tensor, Tensor]:
    """Per token: KL(teacher || student), and whether both rank the same token first."""
    return _kl_pass(hidden, head, teacher_hidden, teacher_head, with_gradient=False)[:2]


def _losses_and_gradient(logits: Tensor, targets: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    picked = logprobs.gather(1, targets[:, None])
    if overwrite:
        logits.copy_(logprobs.exp_().scatter_(1, targets[:, None], picked.expm1()))
    return -picked[:, 0], logits


def _fusable_losses_and_gradient(logits: Tensor, targets: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    """The same without a scatter, so that a compiled version writes nothing of the logits' size in fp32."""
    total = logits.float().logsumexp(-1, keepdim=True)
    picked = logits.gather(1, targets[:, None]) - total
    if overwrite:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        logits.copy_(torch.where(is_target, picked.expm1(), (logits - total).exp()))
    return -picked[:, 0], logits


# One for each value of `overwrite`, so that both are compared with the plain code.
_CHUNK_LOSSES = [
    Tuned("fused cross-entropy", _losses_and_gradient, compiled(_fusable_losses_and_gradient)) for _ in range(2)
]


def _losses_leaving_gradient(logits: Tensor, targets: Tensor, head: Tensor, budget: int, overwrite: bool) -> Tensor:
    """Cross-entropy per token. With `overwrite`, the logits become their own gradient."""
    chunks = logit_chunks(len(logits), head, budget)
    return torch.cat([_CHUNK_LOSSES[overwrite](logits[rows], targets[rows], overwrite)[0] for rows in chunks])


def _add_head_gradient(total: Tensor, logit_gradient: Tensor, hidden: Tensor, budget: int) -> None:
    for words in logit_chunks(len(total), total.T, budget):
        total[words] += logit_gradient[:, words].T @ hidden


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Overwrites each chunk of logits with its own gradient, so that only one copy of one chunk ever exists."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
        weight, (outer, inner) = head.to(hidden.dtype), CROSS_ENTROPY_LOGITS[head.device.type]
        total = hidden.new_zeros((), dtype=torch.float32)
        ctx.hidden_gradient = torch.empty_like(hidden)
        ctx.head_gradient = (
            torch.zeros_like(head, dtype=torch.float32) if with_gradient and head.requires_grad else None
        )
        for part in logit_chunks(len(hidden), head, outer):
            logits = hidden[part] @ weight.T
            total += _losses_leaving_gradient(logits, targets[part], head, inner, with_gradient).sum()
            if with_gradient:
                ctx.hidden_gradient[part] = logits @ weight
            if ctx.head_gradient is not None:
                _add_head_gradient(ctx.head_gradient, logits, hidden[part], inner)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        head_gradient, ctx.head_gradient = ctx.head_gradient, None
        if head_gradient is not None:
            head_gradient.mul_(upstream)
        return ctx.hidden_gradient * upstream, head_gradient, None, None


def cross_entropy(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy summed over the tokens. Products are taken in the precision of `hidden`."""
    return _ChunkedCrossEntropy.apply(hidden, head, targets, torch.is_grad_enabled())


class _ChunkedTokenLosses(torch.autograd.Function):
    """Each token's gradient in `hidden` is its own, so it can be weighted after its logits have gone.

    The head's is a sum over the tokens, so for a head that is trained the backward pass makes the logits again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
        weight, (outer, inner) = head.to(hidden.dtype), CROSS_ENTROPY_LOGITS[head.device.type]
        losses, ctx.gradient = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        ctx.save_for_backward(*((hidden, head, targets) if head.requires_grad else ()))
        for part in logit_chunks(len(hidden), head, outer):
            logits = hidden[part] @ weight.T
            losses[part] = _losses_leaving_gradient(logits, targets[part], head, inner, with_gradient)
            if with_gradient:
                ctx.gradient[part] = logits @ weight
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        head_gradient = None
        if ctx.needs_input_grad[1]:
            hidden, head, targets = ctx.saved_tensors
            weight, (outer, inner) = head.to(hidden.dtype), CROSS_ENTROPY_LOGITS[head.device.type]
            head_gradient = torch.zeros_like(head, dtype=torch.float32)
            weighted = (hidden * upstream[:, None]).to(hidden.dtype)
            for part in logit_chunks(len(hidden), head, outer):
                logits = hidden[part] @ weight.T
                _losses_leaving_gradient(logits, targets[part], head, inner, True)
                _add_head_gradient(head_gradient, logits, weighted[part], inner)
        return (ctx.gradient * upstream[:, None]).to(ctx.gradient.dtype), head_gradient, None, None


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each token, [tokens]."""
    return _ChunkedTokenLosses.apply(hidden, head, targets, torch.is_grad_enabled())


def relative_distance(state: Tensor, target: Tensor) -> Tensor:
    """|state - target| / |target| over the last dimension."""
    target = target.float()
    return torch.linalg.vector_norm(state - target, dim=-1) / torch.linalg.vector_norm(target, dim=-1).clamp_min(1e-12)
