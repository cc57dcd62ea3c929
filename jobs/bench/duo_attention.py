"""Scores [layers, KV heads] of how much each head needs distant tokens.

The gates follow DuoAttention (Xiao et al., 2024), with the KL from the dense model as their loss. Attribution shares
that KL out among the heads by integrated gradients (Sundararajan et al., 2017) in the same gates. The copy probe needs
no gradient: like RazorAttention (Tang et al., 2024), it looks for induction heads on repeated random tokens.
"""

from typing import Any

import torch
from torch import Tensor

from jobs.bench.attention import (
    Attend,
    causal_attention,
    hidden_states,
    local_attention,
    uncached_attention,
    use_split_attention,
)
from jobs.bench.data import ATTRIBUTION_ROWS, Data
from jobs.bench.distillation import DistillationLoss, distill, load_student
from jobs.bench.model import ModelLoader
from jobs.bench.plan import Plan
from jobs.bench.results import checkpointed
from jobs.bench.settings import BenchSettings
from shared.logs import track
from shared.model.packing import pack
from shared.run.run import Run

_PROBE_ROWS = 4
_LEAD = 8  # tokens of the copy that pass before a head can know that it is one
_GATE_LR, _HIGHEST_GATE = 0.05, 0.8


def score_heads(settings: BenchSettings, models: ModelLoader, data: Data, run: Run) -> Tensor:
    def score() -> list[list[float]]:
        if settings.scoring == "attribution":
            return attribution_scores(settings, models, data).tolist()
        scores = probe_scores(models.load(), data.batch(_PROBE_ROWS, data.length), data.dense, settings.seed)
        if settings.scoring == "gates":
            gates = torch.nn.Parameter(torch.ones_like(scores))
            student = load_student(models, settings.recompute)
            loss = DistillationLoss(student, models.compute, data.dense, _gated(gates, data.dense), gates)
            learnt = distill("gates", loss, settings.gate_steps, _GATE_LR, settings.seed, data, run)["gates"]
            scores = learnt.clamp(0, 1) + 1e-3 * scores  # the probe orders the heads whose gates end alike
        return scores.tolist()

    return torch.tensor(checkpointed(run, "scores", score, any_hardware=True))


def attribution_scores(settings: BenchSettings, models: ModelLoader, data: Data) -> Tensor:
    """How fast the KL from dense falls with each head's gate, with all gates at one value for each row.

    Near dense, heads stand in for each other and the gradient vanishes, so the values lie towards local.
    """
    model, length = models.load().requires_grad_(False), data.attribution_length
    use_split_attention(model)
    if settings.recompute or model.device.type == "cuda":  # there, the default must fit wherever the weights do
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    scores = torch.zeros(data.dense.is_global.shape, device=model.device)
    for number, row in enumerate(track(data.rows(data.train, ATTRIBUTION_ROWS, length), "Scoring heads")):
        gates = torch.full_like(scores, _HIGHEST_GATE * (number + 0.5) / ATTRIBUTION_ROWS, requires_grad=True)
        loss = DistillationLoss(model, models.compute, data.dense, _gated(gates, data.dense))
        example = data.with_pass_keys(row, f"attribution {settings.seed} {number}")
        [gradient] = torch.autograd.grad(loss(pack([example], device=model.device)), gates)
        scores -= gradient / gradient.abs().sum().clamp_min(1e-30)  # or one row would decide
    models.unload()
    return scores.cpu()


def _gated(gates: Tensor, dense: Plan) -> Attend:
    """Attention in which each head's output is gate x global + (1 - gate) x local."""

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        local = local_attention(query, key, value, scale, *dense.ring(layer, key.shape[2]))
        if layer in dense.native:
            return local
        gate = gates[layer].to(local.dtype).view(-1, 1, 1, 1)
        return torch.lerp(local, causal_attention(query, key, value, scale), gate)

    return attend


@torch.no_grad()
def probe_scores(model: Any, rows: Tensor, dense: Plan, seed: int) -> Tensor:
    """Put random tokens near the start of each of `rows` [rows, length], and a copy of them at its end.

    Within the copy, a head scores its attention outside sinks and window, plus that on the next token to copy.
    """
    use_split_attention(model)
    length, sinks, window = rows.shape[1], dense.sinks, dense.window
    attend_densely = uncached_attention(dense, model.device)
    copied = max(_LEAD + 1, min(136, (length - sinks - window) // 3))
    start = max(sinks, min(length // 10, length - window - 2 * copied))
    key_positions = torch.arange(length, device=model.device)
    query_positions = key_positions[length - copied + _LEAD :, None]
    distant = (key_positions >= sinks) & (query_positions - key_positions >= window)
    next_to_copy = key_positions == query_positions - (length - copied) + start + 1
    scores = torch.zeros(model.config.num_hidden_layers, model.config.num_key_value_heads, device=model.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        logits = query[0, :, :, -len(query_positions) :].float() @ key[0, :, None].float().mT * scale
        probs = logits.masked_fill_(key_positions > query_positions, -torch.inf).softmax(-1)
        scores[layer] += (probs * distant).sum(-1).mean((1, 2)) + (probs * next_to_copy).sum(-1).mean(2).amax(1)
        return attend_densely(layer, query, key, value, scale)

    generator = torch.Generator().manual_seed(seed)
    for ids in track(list(rows.clone()), "Scoring heads"):
        random_ids = torch.randint(model.config.vocab_size, (copied,), generator=generator)
        ids[start : start + copied] = ids[-copied:] = random_ids
        hidden_states(model, ids[None].to(model.device), attend)
    return scores.cpu() / len(rows)
