"""Gradients and log-probabilities on the served weights, with one more copy of them in all: the gradients."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from shared.data.examples import Example
from shared.model.devices import Compute, return_freed_memory, upload
from shared.model.losses import logit_chunks
from shared.model.stock import Activations
from shared.model.tuning import compile_modules, tokenwise_modules

_WEIGHTS_AT_ONCE = {"cpu": 2**20, "cuda": 2**27}
LOGITS_AT_ONCE = {"cpu": 2**22, "cuda": 2**27}
_REFERENCE_TOKENS = 64
KL_SPAN = 64  # answer tokens in one update, so that a long row needs no more activations than a short one


class _ChunkedLinear(torch.autograd.Function):
    """x [tokens, in] times a weight [out, in], in the precision of x, with no second tensor of the weight's size.

    The weight is upcast a few rows at a time, and its gradient is added straight to its `grad`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: nn.Parameter) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.rows = weight, max(1, _WEIGHTS_AT_ONCE[x.device.type] // weight.shape[1])
        return torch.cat([x @ part.to(x.dtype).T for part in weight.split(ctx.rows)], 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        [x], weight, rows = ctx.saved_tensors, ctx.weight, ctx.rows
        grad_input = torch.zeros_like(x, dtype=torch.float32)
        parts = weight.split(rows), weight.grad.split(rows), grad_output.split(rows, 1)
        for part, gradient, upstream in zip(*parts, strict=True):
            grad_input += upstream @ part.to(x.dtype)
            gradient.copy_((upstream.T @ x).add_(gradient))
        return grad_input.to(x.dtype), None


def _chunked_linear(layer: nn.Linear, dtype: torch.dtype, x: Tensor) -> Tensor:
    product = _ChunkedLinear.apply(x.to(dtype).flatten(0, -2), layer.weight).unflatten(0, x.shape[:-1])
    return product if layer.bias is None else product + layer.bias


class Reference(NamedTuple):
    """What a model predicts at each answer token of an example: its likeliest tokens, and their probabilities."""

    example: Example
    tokens: Tensor  # [answer, k]
    probs: Tensor


def span_for_update(references: list[Reference], update: int) -> Reference | None:
    """The rows take turns, and each comes back with the next part of its answer."""
    if not references:
        return None
    turn, row = divmod(update, len(references))
    (ids, is_answer), tokens, probs = references[row]
    spans = torch.arange(len(tokens)).tensor_split(math.ceil(len(tokens) / KL_SPAN))
    span = spans[(turn + row) % len(spans)].tolist()
    positions = [position for position in range(1, len(ids)) if is_answer[position]]
    start, end, kept = positions[span[0]], positions[span[-1]] + 1, slice(span[0], span[-1] + 1)
    return Reference(Example(ids[:end], [False] * start + is_answer[start:end]), tokens[kept], probs[kept])


def _kl_gradient(logits: Tensor, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities of `tokens` [n, k], and the gradient in `logits` [n, vocab] of the KL from `probs` [n, k].

    All other tokens count as one outcome. With a single token of probability 1, this is cross-entropy.
    """
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    picked = logprobs.gather(1, tokens)
    others = logprobs.exp_().scatter_(1, tokens, 0)
    ratio = (1 - probs.sum(1, keepdim=True)).clamp_min(0) / others.sum(1, keepdim=True).clamp_min(1e-30)
    return picked, others.mul_(1 - ratio).scatter_(1, tokens, picked.exp() - probs)


class _ContextCache(DynamicCache):  # type: ignore[misc]
    """A cache that, once frozen, no longer overwrites its recurrent states, which the backward pass needs."""

    frozen = False

    def update_recurrent_state(self, states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return states if self.frozen else super().update_recurrent_state(states, *arguments, **options)


class SharedModel:
    """Gradients and log-probabilities on the served weights."""

    def __init__(self, module: Any, compute: Compute, train_context: bool) -> None:
        self.module, self._device, self._train_context = module, compute.device, train_context
        self.parameters: dict[str, nn.Parameter] = dict(module.named_parameters())
        if compute.dtype == torch.float32:
            module.model.embed_tokens.register_forward_hook(lambda _, __, output: output.float())
            for layer in module.modules():
                if isinstance(layer, nn.Linear) and layer.weight.dtype != torch.float32:
                    vars(layer)["forward"] = partial(_chunked_linear, layer, torch.float32)
        head_dtype = torch.promote_types(compute.dtype, module.lm_head.weight.dtype)
        vars(module.lm_head)["forward"] = partial(_chunked_linear, module.lm_head, head_dtype)
        compile_modules(tokenwise_modules(module), compute.device)

    def _answer_states(self, example: Example, frozen: int) -> tuple[Tensor, Tensor]:
        """The answer's hidden states [answer, hidden] and labels [answer]. `frozen` tokens run without gradients."""
        ids = upload(torch.tensor([example.ids]), self._device)
        cache = _ContextCache(config=self.module.config) if frozen else None
        if cache is not None:
            with torch.no_grad():
                self.module.model(input_ids=ids[:, :frozen], past_key_values=cache, use_cache=True)
            cache.frozen = True
        hidden = self.module.model(input_ids=ids[:, frozen:-1], past_key_values=cache, use_cache=bool(frozen))
        positions = upload(torch.tensor(example.is_answer[frozen + 1 :]).nonzero()[:, 0], self._device)
        return hidden.last_hidden_state[0, positions], ids[0, frozen + 1 :][positions]

    def activations(self, ids: Tensor) -> Activations:
        """Of one row [tokens], by the modules that training calls."""
        hidden = self.module.model(input_ids=ids[None], use_cache=False).last_hidden_state[0]
        return Activations(self.module.model.embed_tokens(ids), hidden, self.module.lm_head(hidden))

    def _chunks(self, hidden: Tensor) -> list[slice]:
        return logit_chunks(len(hidden), self.module.lm_head.weight, LOGITS_AT_ONCE[self._device.type])

    def _accumulate(self, example: Example, weight: float, reference: Reference | None = None) -> Tensor:
        """Add `weight` times the gradient of the answer's summed cross-entropy, or of its KL from `reference`.

        Returns the summed log-probabilities of the tokens that are aimed at.
        """
        # The context's last token predicts the answer's first. A pass of one token would take the
        # decoding kernels of linear attention, which write in place.
        frozen = 0 if self._train_context else max(0, min(len(example.prompt) - 1, len(example.ids) - 3))
        hidden, labels = self._answer_states(example, frozen)
        tokens, probs = reference[1:] if reference else (labels[:, None], torch.ones_like(labels[:, None]).float())
        detached, total = hidden.detach().requires_grad_(), torch.zeros((), device=self._device)
        for chunk in self._chunks(hidden):
            logits = self.module.lm_head(detached[chunk])
            picked, gradient = _kl_gradient(logits.detach(), tokens[chunk], probs[chunk])
            logits.backward(gradient.mul_(weight).to(logits.dtype))
            total += picked.sum()
        hidden.backward(detached.grad)
        return total

    def backward(
        self, batch: list[Example], reference: Reference | None = None, kl_weight: float = 0
    ) -> tuple[float, float]:
        """Compute the gradients of the answers' mean loss, plus `kl_weight` times the mean KL from `reference`.

        Returns the answers' loss and the gradient norm.
        """
        self.module.zero_grad()
        return_freed_memory()
        for parameter in self.parameters.values():  # all at once, or activations would fragment the heap between them
            parameter.grad = torch.zeros_like(parameter)
        tokens = sum(example.trained_tokens for example in batch)
        loss = -torch.stack([self._accumulate(example, 1 / tokens) for example in batch]).sum() / tokens
        if reference:
            self._accumulate(reference.example, kl_weight / len(reference.tokens), reference)
        gradients = [each.grad for each in self.parameters.values() if each.grad is not None]
        mean, norm = torch.stack([loss, nn.utils.get_total_norm(gradients).to(loss)]).tolist()
        return mean, norm

    @torch.no_grad()
    def reference(self, example: Example) -> Reference:
        hidden, _ = self._answer_states(example, 0)
        count = min(_REFERENCE_TOKENS, len(self.module.lm_head.weight))
        tops = [self.module.lm_head(hidden[chunk]).float().softmax(-1).topk(count) for chunk in self._chunks(hidden)]
        return Reference(example, torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops]))

    @torch.no_grad()
    def logprobs(self, example: Example) -> list[float]:
        """The log-probability of each answer token."""
        hidden, labels = self._answer_states(example, 0)
        losses = [
            nn.functional.cross_entropy(self.module.lm_head(hidden[chunk]).float(), labels[chunk], reduction="none")
            for chunk in self._chunks(hidden)
        ]
        return (-torch.cat(losses)).tolist()
