"""Comparing the trainer's forward pass with stock transformers, before the first step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jobs.sft.dpo import Pair
from jobs.sft.loss import SINGLE, layout_of
from jobs.sft.model import InitialModel
from shared.data.examples import Example
from shared.model.devices import Compute
from shared.model.families import logit_scale
from shared.model.stock import Activations, check_against_stock, require_same, sample_rows, stock_activations
from shared.model.weights import open_weights
from shared.training.loop import Trainer


def _known_rows(initial: InitialModel, rows: Iterable[Example]) -> list[list[int]]:
    """Without the tokens that have got a new start."""
    return sample_rows([token for token in row.ids if token not in initial.tokens.untrained] for row in rows)


def stock_results(initial: InitialModel, model: Any, rows: Iterable[Example]) -> list[Activations] | None:
    """What the model computes before it is set up for training, where that is not what its files alone give."""
    if logit_scale(initial.source.config) is None or not (initial.is_quantised or initial.earlier):
        return None
    inputs = [torch.tensor(row, device=model.device) for row in _known_rows(initial, rows)]
    return [stock_activations(model.eval(), ids) for ids in inputs]


def check_forward(
    trainer: Trainer,
    initial: InitialModel,
    rows: Iterable[Example],
    compute: Compute,
    loaded_in: torch.dtype,
    expected: list[Activations] | None,
) -> None:
    """Refuse a model for which batches or the chunked head compute something else. Every rank takes part."""
    source, scale = initial.source, logit_scale(initial.source.config)
    if scale is None:
        return  # it is trained through its own forward pass
    answer_loss: Any = trainer.task.module
    model, trust_remote_code = answer_loss.model, initial.settings.trust_remote_code
    renewed = [] if expected else initial.tokens.untrained  # their rows of the head are no longer the files'
    stored_rows = open_weights(source, trust_remote_code).head[renewed] if renewed else None

    def activations(ids: Tensor) -> Activations:
        tokens: list[int] = ids.tolist()
        # A row before it that begins alike, and then must stay out of its sight.
        neighbour = Example.of(tokens[: (len(tokens) + 1) // 2], tokens[::-1])
        row = Example.of(tokens[:1], [*tokens[1:], 0])
        if initial.settings.reads_pairs:
            batch = trainer.task.collate([Pair(neighbour, row)])
        else:
            batch = trainer.task.collate([row] if layout_of(source.config) == SINGLE else [neighbour, row])
        inputs = batch.rows if initial.settings.reads_pairs else batch
        positions, found = inputs.scored[-len(tokens) :], []

        def keep(_: Any, __: Any, output: Any) -> None:  # FSDP has gathered the tables only within the pass
            hidden = output.last_hidden_state.flatten(0, 1)[positions]
            logits = hidden @ model.get_output_embeddings().weight.T
            if stored_rows is not None:
                logits[:, renewed] = hidden @ stored_rows.to(hidden).T
            embedded = model.get_input_embeddings()(inputs.ids.flatten()[positions])
            found.append(Activations(embedded, hidden, logits * scale))

        with model.get_decoder().register_forward_hook(keep):
            trainer.module.eval()(batch)
        return found[0]

    known = _known_rows(initial, rows)
    if expected:
        precision = compute.dtype if loaded_in == torch.float32 and not initial.is_quantised else torch.bfloat16
        with torch.no_grad():
            for row, stock in zip(known, expected, strict=True):
                require_same(activations(torch.tensor(row)), stock, precision)
    else:
        check_against_stock(source, trust_remote_code, known, activations, compute, loaded_in)
    if trainer.settings.sharded:
        trainer.module.reshard()
