"""The cross-entropy on answer tokens, by the fastest path that is right for the model, as a task for the loop."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jobs.sft.settings import SftSettings
from shared.model.devices import Compute
from shared.model.families import family_of, has_steady_rope
from shared.model.losses import cross_entropy
from shared.model.packing import ATTENTION, Packed, one_by_one, pack, split_rows
from shared.model.tuning import compile_modules, tokenwise_modules
from shared.training.loop import Task

BATCH_TOKENS = {"cpu": 576, "cuda": 8192}


def can_pack(config: Any, max_length: int) -> bool:
    """Whether rows of this length can share one flat batch without changing each other's loss."""
    windowed = (getattr(config, "sliding_window", None) or max_length) < max_length
    return family_of(config).packs and not windowed and has_steady_rope(config)


def stock_loss(model: Any, ids: Tensor, scored: Tensor | list[int], targets: Tensor) -> Tensor:
    """The summed loss of `ids` [1, tokens] at the positions `scored` [n] for `targets` [n], by the model's head."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=scored).logits[0]
    else:
        logits = model(input_ids=ids, use_cache=False).logits[0, scored]
    return nn.functional.cross_entropy(logits.to(targets.device, torch.float32), targets, reduction="sum")


class AnswerLoss(nn.Module):
    """A batch's summed loss. The head is applied inside `forward`, because that is where FSDP has gathered it."""

    def __init__(self, model: Any, compute: Compute, packs: bool) -> None:
        super().__init__()
        self.model, self.compute, self.packs = model, compute, packs

    def forward(self, batch: Packed) -> Tensor:
        """The decoder gives states [tokens, width], and only those at `batch.scored` go through the head."""
        if not family_of(self.model.config.get_text_config()).plain_head:
            with self.compute.autocast():
                return stock_loss(self.model, batch.ids, batch.scored, batch.targets)
        layout = {"position_ids": batch.positions, "packed": batch} if self.packs else {}
        with self.compute.autocast():
            hidden = self.model.get_decoder()(input_ids=batch.ids, use_cache=False, **layout).last_hidden_state[0]
        head = self.model.get_output_embeddings().weight
        return cross_entropy(hidden[batch.scored].to(self.compute.dtype), head, batch.targets)


def make_task(model: Any, settings: SftSettings, max_length: int, compute: Compute) -> Task:
    config, decoder = model.config.get_text_config(), model.get_decoder()
    packs = can_pack(config, max_length)
    if packs:
        decoder.set_attn_implementation(ATTENTION)
        for block in decoder.layers:
            # Cast each norm's output once. Autocast would cast it for each of q, k and v, and keep every copy.
            for norm in (block.input_layernorm, block.post_attention_layernorm):
                norm.register_forward_hook(lambda _, __, output: output.to(compute.dtype))
    if settings.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    # Only with variable-length attention does a whole block compile once for all batches.
    is_steady = packs and compute.dtype != torch.float32 and not getattr(config, "attention_dropout", 0)
    compile_modules(decoder.layers if is_steady else tokenwise_modules(decoder), compute.device)
    # Under dropout, rows that begin alike no longer have the same states there.
    dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    share = not dropout and not getattr(config, "attention_dropout", 0)
    budget = settings.batch_tokens or BATCH_TOKENS[compute.device.type]
    split = partial(split_rows, budget=budget, share=share) if packs else one_by_one
    return Task(AnswerLoss(model, compute, packs), blocks, split, partial(pack, device=compute.device, share=share))
