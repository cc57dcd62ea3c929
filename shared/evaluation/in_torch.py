"""A transformers model as a tokenizer and a runtime, by its own `generate` and its own head."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shared.data.encoder import Encoder
from shared.data.rows import Row
from shared.evaluation.local import Encoded, LocalModel
from shared.model.generation import Decoder, choose, stock_generate

_SCORED_AT_ONCE = 512  # tokens whose logits are held in fp32
_UNSTATED_CONTEXT = 2**20


def context_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNSTATED_CONTEXT


class TransformersTokenizer:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.template = encoder, encoder.template

    def prompt(self, row: Row) -> list[int]:
        return self.encoder.prompt(row.messages or [], row.tools, row.where, row.template_kwargs)

    def turn(self, row: Row) -> Encoded:
        [example] = self.encoder.encode(row, _UNSTATED_CONTEXT)
        return Encoded(example.prompt, example.ids[len(example.prompt) :])

    def decode(self, ids: list[int]) -> str:
        return self.encoder.decode(ids)


@dataclass
class TorchRuntime:
    model: Any
    name: str = "transformers"

    def generate(self, prompts: list[list[int]], room: int, stop_ids: list[int]) -> list[list[int]]:
        return stock_generate(self.model, prompts, stop_ids, room)

    def stream(self, prompt: list[int], room: int, stop_ids: list[int], temperature: float) -> Iterator[int]:
        decoder = Decoder(self.model)
        ids, cache = torch.tensor([prompt], device=decoder.device), decoder.new_cache()
        for _ in range(room):
            ids = choose(decoder.run(ids, cache)[0][:, -1], temperature, None)[:, None]
            yield (token := int(ids))
            if token in stop_ids:
                return

    @torch.no_grad()
    def score(self, rows: list[Encoded], kept: list[int]) -> list[tuple[float, Tensor]]:
        keeps_logits, scores = "logits_to_keep" in inspect.signature(self.model.forward).parameters, []
        for (prompt, answer), count in zip(rows, kept, strict=True):
            ids = torch.tensor([prompt + answer[:-1]], device=self.model.device)
            options = {"logits_to_keep": len(answer)} if keeps_logits else {}
            logits = self.model(input_ids=ids, use_cache=False, **options).logits[0, -len(answer) :]
            targets = torch.tensor(answer, device=logits.device)
            chunks = zip(logits.split(_SCORED_AT_ONCE), targets.split(_SCORED_AT_ONCE), strict=True)
            loss = sum(torch.nn.functional.cross_entropy(x.float(), y, reduction="sum") for x, y in chunks)
            scores.append((float(loss), logits[:count].float().log_softmax(-1).cpu()))
        return scores


def in_memory(model: Any, config: Any, encoder: Encoder, stop_ids: list[int]) -> LocalModel:
    """A model that its job has loaded already. With None in its place, the result only encodes."""
    runtime, tokenizer = TorchRuntime(model), TransformersTokenizer(encoder)
    return LocalModel("the model", tokenizer, stop_ids, context_of(config), lambda: nullcontext(runtime))
