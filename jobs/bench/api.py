"""Using a bench run's result from Python."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jobs.bench.attention import use_split_attention
from jobs.bench.cache import SplitDecoder
from jobs.bench.model import check_supported, load_text_model
from jobs.bench.plan import Plan, read_ranking
from shared.errors import InputError
from shared.model.devices import choose_compute
from shared.model.loading import open_model


@dataclass(frozen=True)
class SplitModel:
    model: Any
    tokenizer: Any
    plan: Plan
    stop_ids: Collection[int]

    def generate(self, prompt: str | list[int], new_tokens: int = 64) -> list[int]:
        """The ids of a greedy continuation, up to a stop token."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        decoder = SplitDecoder(self.model, self.plan, 1, len(ids) + new_tokens, graph=True)
        answer = [int(decoder.prefill(torch.tensor([ids], device=self.model.device)).argmax())]
        while len(answer) < new_tokens and answer[-1] not in self.stop_ids:
            answer.append(int(decoder.step(torch.tensor(answer[-1:])).argmax()))
        return answer


def load(model: str | Path, plan: str | Path | None = None, device: str = "auto", dtype: str = "auto") -> SplitModel:
    """Load a healed folder, which holds its own plan, or any model with a plan file."""
    source = open_model(str(model))
    compute = choose_compute(device, dtype)
    check_supported(source)
    ranking = read_ranking(plan or source.folder, source.config)
    if ranking.share is None:
        raise InputError(f"{plan} ranks heads and is not a plan. Make one with `strop bench --plan {plan}`.")
    source.check_weights(dry_run=False)
    network = load_text_model(source.folder, False, dtype=compute.dtype, device_map=compute.device)
    use_split_attention(network)
    dense = Plan.dense(source.config, ranking.sinks, ranking.window)
    split = dense.with_heads(ranking.scores[dense.layers] > 0)
    return SplitModel(network, source.tokenizer, split, source.stop_ids)
