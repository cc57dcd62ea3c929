"""The cross-entropy on answer tokens, by the fastest path that is right for the model, as a task for the loop."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jobs.sft.settings import SftSettings
from shared.model.devices import Compute
from shared.model.families import family_of, has_experts, has_steady_rope, logit_scale
from shared.model.losses import cross_entropy, token_losses
from shared.model.packing import ATTENTION, Batch, Packed, one_by_one, pack, pad, split_by_length, split_rows
from shared.model.tuning import compile_modules, tokenwise_modules
from shared.training.loop import Task

BATCH_TOKENS = {"cpu": 576, "cuda": 8192}
FLAT, PADDED, SINGLE = "flat batches", "padded batches", "one row a pass"


def layout_of(config: Any) -> str:
    """The densest layout in which rows do not change each other's loss."""
    if logit_scale(config) is None or not has_steady_rope(config):
        return SINGLE
    only_attends = all(kind.endswith("attention") and "linear" not in kind for kind in _layer_types(config))
    return FLAT if family_of(config).packs and only_attends else PADDED


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or []


def stock_outputs(model: Any, ids: Tensor, scored: Tensor | list[int], **options: Any) -> tuple[Tensor, Any]:
    """The logits [n, vocabulary] at the indices `scored` [n] of the flattened `ids`, by the model's own head."""
    if len(ids) == 1 and "logits_to_keep" in inspect.signature(model.forward).parameters:
        outputs = model(input_ids=ids, use_cache=False, logits_to_keep=scored, **options)
        return outputs.logits[0], outputs
    outputs = model(input_ids=ids, use_cache=False, **options)
    return outputs.logits.flatten(0, 1)[scored], outputs


def balancing_losses(router_logits: tuple[Tensor, ...], chosen: int, batch: Batch) -> Tensor:
    """Switch Transformer's loss (Fedus et al., 2021) of each row, [rows], as transformers has it for a row alone.

    Over a whole pass, it would depend on how a step's rows are spread over passes and GPUs.
    """
    probs, picks = (torch.zeros_like(router_logits[0], dtype=torch.float32) for _ in range(2))  # [tokens, experts]
    for logits in router_logits:
        probs = probs + logits.softmax(-1, dtype=torch.float32)
        picks += torch.zeros_like(picks).scatter_(1, logits.topk(chosen).indices, 1)
    probs, picks = batch.sum_tokens(probs), batch.sum_tokens(picks)
    counts = picks.sum(1) / chosen  # of each row, its tokens times the layers
    return probs.shape[1] * (probs * picks).sum(1) / counts**2


class AnswerLoss(nn.Module):
    """A batch's summed loss. The head is applied inside `forward`, because that is where FSDP has gathered it."""

    def __init__(self, model: Any, compute: Compute, balances: bool) -> None:
        super().__init__()
        self.model, self.compute, self.config = model, compute, model.config.get_text_config()
        self.balancing = getattr(self.config, "router_aux_loss_coef", 0) if balances and has_experts(self.config) else 0

    def forward(self, batch: Batch) -> Tensor:
        loss, balancing = self.losses(batch, by_token=False)
        return loss if balancing is None else loss + balancing[batch.target_rows].sum()

    def losses(self, batch: Batch, by_token: bool) -> tuple[Tensor, Tensor | None]:
        """The cross-entropy, summed or [targets]; and in training the weighted balancing loss of experts, [rows].

        The decoder gives states [tokens, width], and only those at `batch.scored` go through the head.
        """
        scale = logit_scale(self.config)
        options: dict[str, Any] = {"output_router_logits": True} if self.balancing and self.training else {}
        if scale is None:
            with self.compute.autocast():
                logits, outputs = stock_outputs(self.model, batch.ids, batch.scored, **options)
            loss = nn.functional.cross_entropy(logits.float(), batch.targets, reduction="none" if by_token else "sum")
        else:
            layout = {"position_ids": batch.positions, "packed": batch} if isinstance(batch, Packed) else {}
            with self.compute.autocast():
                outputs = self.model.get_decoder()(input_ids=batch.ids, use_cache=False, **layout, **options)
            hidden = outputs.last_hidden_state.flatten(0, 1)[batch.scored]
            hidden = (hidden if scale == 1 else hidden * scale).to(self.compute.dtype)
            head = self.model.get_output_embeddings().weight
            loss = (token_losses if by_token else cross_entropy)(hidden, head, batch.targets)
        if not (options and getattr(outputs, "router_logits", None)):
            return loss, None
        return loss, self.balancing * balancing_losses(outputs.router_logits, self.config.num_experts_per_tok, batch)


def shares_prefixes(model: Any) -> bool:
    """Under dropout, rows that begin alike no longer have the same states there."""
    config = model.config.get_text_config()
    dropout = any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    return layout_of(config) == FLAT and not dropout and not getattr(config, "attention_dropout", 0)


def _turn_off_dropout(model: Any) -> None:
    """Also the noise of routers. Modules keep these as a `Dropout`, as a number of their own, or in their config."""
    for owner in (model.config.get_text_config(), *model.modules()):
        for name, value in vars(owner).items():
            is_rate = name == "p" if isinstance(owner, nn.Dropout) else "dropout" in name or "jitter_noise" in name
            if is_rate and isinstance(value, float):
                setattr(owner, name, 0.0)


def make_task(model: Any, settings: SftSettings, compute: Compute, balances: bool = True) -> Task:
    """Set the model up for its layout."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    if settings.reads_pairs:  # or the model would differ from its reference before it has learnt anything
        _turn_off_dropout(model)
    layout, share = layout_of(config), shares_prefixes(model)
    is_dense = layout == FLAT and not has_experts(config) and not getattr(model, "is_quantized", False)
    if layout == FLAT:
        decoder.set_attn_implementation(ATTENTION)
    for block in decoder.layers if is_dense and compute.dtype != torch.float32 else ():
        # Cast each norm's output once. Autocast would cast it for each of q, k and v, and keep every copy.
        for norm in (
            block.input_layernorm,
            getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm),
        ):
            norm.register_forward_hook(lambda _, __, output: output.to(compute.dtype))
    if settings.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    # Only with variable-length attention does a whole block compile once for all batches.
    is_steady = is_dense and compute.dtype != torch.float32 and not getattr(config, "attention_dropout", 0)
    if not getattr(model, "is_loaded_in_8bit", False):  # its kernels choose their shapes by the values
        compile_modules(decoder.layers if is_steady else tokenwise_modules(decoder), compute.device)
    loss, budget = AnswerLoss(model, compute, balances), settings.batch_tokens or BATCH_TOKENS[compute.device.type]
    if layout == FLAT:
        collate = partial(pack, device=compute.device, share=share)
        return Task(loss, blocks, partial(split_rows, budget=budget, share=share), collate)
    split = partial(split_by_length, budget=budget) if layout == PADDED else one_by_one
    return Task(loss, blocks, split, partial(pad, device=compute.device))
