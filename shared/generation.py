"""Answers by stock `generate`, as a model's users get them."""

from typing import Any

import torch
from transformers import GenerationConfig

from shared.device import Compute


def generate(
    model: Any, compute: Compute, prompts: list[list[int]], stop_ids: list[int], new_tokens: int, temperature: float = 0
) -> list[list[int]]:
    """An answer to each prompt, with its stop token if it reached one. Temperature 0 is greedy."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=compute.device)
    mask = torch.tensor(
        [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=compute.device
    )
    if context := getattr(model.config, "max_position_embeddings", None):
        new_tokens = max(1, min(new_tokens, context - longest))
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 50} if temperature else {"do_sample": False}
    model.generation_config = GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=stop_ids or None, pad_token_id=0, use_cache=True, **sampling
    )
    with compute.autocast():
        answers = model.generate(ids, attention_mask=mask)[:, longest:].tolist()
    ends = (next((at + 1 for at, token in enumerate(answer) if token in stop_ids), None) for answer in answers)
    return [answer[:end] for answer, end in zip(answers, ends, strict=True)]
