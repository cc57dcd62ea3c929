"""Loading a model as its users will, and measuring it with stock transformers and none of this job's fast paths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jobs.sft.data import Data
from jobs.sft.loss import stock_outputs
from jobs.sft.model import InitialModel
from jobs.sft.quantised import load_quantised
from shared.data.examples import Example
from shared.data.rows import Row
from shared.data.sources import SAMPLES
from shared.evaluation.held_out import HeldOutAccuracy
from shared.evaluation.in_torch import in_memory
from shared.evaluation.questions import Reply
from shared.logs import track
from shared.model.adapters import with_adapter
from shared.model.devices import Compute, free_memory
from shared.model.generation import stock_generate
from shared.model.loading import is_quantised, load_config, load_model

_PROMPTS_AT_ONCE = 16
_GENERAL_WINDOW = 256

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class Stored:
    """A model's files, and how to load them."""

    folder: Path
    adapter: Path | None = None
    quantises: bool = False  # with --load-in
    config: Any = None  # in place of the folder's own


@dataclass(frozen=True)
class Evaluation:
    losses: list[float]  # of each held-out example, summed over its trained tokens
    general_loss: float | None
    answers: dict[Prompt, list[int]]
    replies: list[Reply]  # to the questions that are scored
    stop_ids: list[int]
    exact: bool  # stored and computed in fp32

    def stopped(self, prompts: Iterable[Prompt]) -> int:
        return sum(self.answers[prompt][-1] in self.stop_ids for prompt in prompts)


def load(initial: InitialModel, stored: Stored, compute: Compute) -> tuple[Any, bool]:
    """The model, and whether it is stored and computed in fp32."""
    settings = initial.settings
    free_memory()  # of the model before
    if stored.quantises or is_quantised(load_config(stored.folder, settings.trust_remote_code)):
        model, exact = load_quantised(stored.folder, settings, compute, initial.is_whole, stored.config), False
    else:
        # What was trained in shards or in few bits may not fit one GPU. Its other layers then come from the host.
        where = "auto" if settings.sharded or initial.is_quantised else compute.device
        placement = {"device_map": where} if compute.device.type == "cuda" else {}
        model = load_model(
            stored.folder, settings.trust_remote_code, initial.is_whole, config=stored.config, **placement
        )
        exact = model.dtype == compute.dtype == torch.float32
        if compute.device.type == "cpu" and model.dtype != compute.dtype:
            model.float()  # this CPU would only emulate the stored type
    return with_adapter(model, stored.adapter).get_base_model().eval() if stored.adapter else model, exact


def answer(model: Any, prompts: list[Prompt], stop_ids: list[int], room: int, label: str) -> dict[Prompt, list[int]]:
    answers = []
    for first in track(range(0, len(prompts), _PROMPTS_AT_ONCE), label):
        batch = [list(prompt) for prompt in prompts[first : first + _PROMPTS_AT_ONCE]]
        answers += stock_generate(model, batch, stop_ids, room)
    return dict(zip(prompts, answers, strict=True))


@torch.no_grad()
def row_losses(model: Any, examples: Sequence[Example], compute: Compute, label: str) -> list[float]:
    losses = []
    for example in track(examples, label):
        # The labels are made here and not by the job's own packing, so that a fault in that shows.
        ids, trained = (torch.tensor(each, device=compute.device) for each in example)
        is_target = trained[1:]  # [tokens - 1]: position i predicts ids[i + 1]
        scored = is_target.nonzero()[:, 0].tolist()  # a tensor would go to the first GPU, and the head may be elsewhere
        logits = stock_outputs(model, ids[None, :-1], scored)[0].to(ids.device, torch.float32)
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:][is_target], reduction="sum"))
    return torch.stack(losses).tolist()


def _general_loss(model: Any, data: Data, compute: Compute, label: str) -> float | None:
    """The loss on built-in prose, which rises as a model forgets."""
    if data.encoder.tokenizer is None:
        return None
    text = Row("the built-in prose", text=(SAMPLES / "prose.txt").read_text(), passage=True)
    context = getattr(data.encoder.config, "max_position_embeddings", None) or _GENERAL_WINDOW
    examples = data.encoder.base.encode(text, min(context, _GENERAL_WINDOW))
    return sum(row_losses(model, examples, compute, label)) / sum(each.trained_tokens for each in examples)


@torch.no_grad()
def evaluate(
    initial: InitialModel,
    stored: Stored,
    stop_ids: list[int],
    data: Data,
    prompts: list[Prompt],
    accuracy: HeldOutAccuracy,
    compute: Compute,
    label: str,
) -> Evaluation:
    model, exact = load(initial, stored, compute)
    losses, general_loss = row_losses(model, data.held_out, compute, label), _general_loss(model, data, compute, label)
    answers = answer(model, prompts, stop_ids, initial.settings.sample_tokens, f"{label} answers")
    replies = accuracy.replies(in_memory(model, model.config, data.encoder.base, stop_ids), f"{label} is scored")
    return Evaluation(losses, general_loss, answers, replies, stop_ids, exact)
