"""A model run one block at a time: transformers' own modules, called on weights that are fetched as needed.

Nothing here knows an architecture. What a block takes beside its input, and what the model does before and after its
blocks, come from its own forward pass with the blocks replaced.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from jobs.qat.gguf.codecs import row_chunks
from jobs.qat.gguf.layout import Slot, join_rows
from jobs.qat.gguf.rotation import EMBEDDING, HEAD
from jobs.qat.skeleton import build_skeleton, head_name, layers_name
from shared.errors import InputError
from shared.model.devices import Compute, return_freed_memory

_CACHED_LENGTHS = 64
_RELEASE_EVERY = 4  # layers; released pages are slow to get back

Weights = dict[str, Tensor]
# Tensors in training by GGUF name, each as a function that builds it in the file's layout.
Overrides = Mapping[str, Callable[[], Tensor]]
Linear = Callable[[Tensor], Tensor]
# Takes the place of a linear call. It gets the parameter's name, the expert's number (or 0), the input and the call.
Hook = Callable[[str, int, Tensor, Linear], Tensor]


class ReachedError(Exception):
    """Ends a forward pass early."""


class _Hooked(TorchFunctionMode):
    """Hooks linear calls by their weights and not by their modules, because an expert has no module."""

    def __init__(self, weights: Weights, hook: Hook) -> None:
        super().__init__()
        self.hook = hook
        self.owners = {
            matrix.data_ptr(): (name, expert)
            for name, weight in weights.items()
            for expert, matrix in enumerate(weight if weight.ndim == 3 else [weight])
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owner = self.owners.get(args[1].data_ptr()) if func is torch.nn.functional.linear else None
        if owner:
            return self.hook(*owner, args[0], lambda x: func(x, *args[1:], **kwargs or {}))
        return func(*args, **kwargs or {})


class Network(ABC):
    def __init__(self, config: Any, slots: Iterable[Slot], compute: Compute) -> None:
        self.config, self.compute = config, compute
        self.skeleton = build_skeleton(config, compute.device)
        self.layers = self.skeleton.get_submodule(layers_name(self.skeleton))
        self.slots = {slot.name: slot.to(compute.device) for slot in slots}
        self.depth = len(self.layers)
        self._head_name = head_name(self.skeleton)
        self._arguments: dict[int, list[Any]] = {}  # of each layer, by the length of the rows

    @abstractmethod
    def rows(self, slot: Slot, index: slice | Tensor = slice(None)) -> Tensor:
        """Rows [rows, width] in the file's order, with transformers' columns and values, in fp32 on the device."""

    def layer_slots(self, layer: int | None, *roles: str) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.layer == layer and (not roles or slot.role in roles)]

    def _parameters(self, slots: list[Slot], overrides: Overrides | None) -> Weights:
        weights = {}
        for parameter in dict.fromkeys(slot.parameter for slot in slots):
            own = [slot for slot in slots if slot.parameter == parameter]
            trained = overrides or {}
            parts = [slot.from_file(trained[slot.name]()) if slot.name in trained else self.rows(slot) for slot in own]
            weight = join_rows(own, parts)
            weights[parameter] = weight.to(self.compute.dtype) if own[0].role == "matrix" else weight
        return weights

    def block(self, layer: int, overrides: Overrides | None = None) -> Weights:
        return self._parameters(self.layer_slots(layer), overrides)

    def outer_weights(self, overrides: Overrides | None = None) -> Weights:
        """The parameters outside the blocks, but for the embedding and the head."""
        return self._parameters(self.layer_slots(None, "norm", "other"), overrides)

    def release_blocks(self, layer: int) -> None:
        """For a loop that keeps something of each layer. That splits the heap, which then holds every freed block."""
        if self.compute.device.type == "cpu" and layer % _RELEASE_EVERY == 0:
            return_freed_memory()

    @contextmanager
    def _layers_replaced(self, forward: Callable[..., Tensor]) -> Iterator[None]:
        for number, layer in enumerate(self.layers):
            layer.forward = partial(forward, number)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    def _layer_inputs(self, embedded: Tensor) -> list[Any]:
        """The hidden states, and the other arguments and keywords, that the model gives to each layer."""
        calls = []

        def record(number: int, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
            calls.append((hidden, arguments, keywords))
            if number == self.depth - 1:
                raise ReachedError
            return hidden

        with self._layers_replaced(record), suppress(ReachedError):
            inputs = {"inputs_embeds": embedded, "use_cache": False}
            functional_call(self.skeleton, self.outer_weights(), (), inputs, tie_weights=False)
        return calls

    def look_up(self, ids: Tensor) -> Tensor:
        """The embedding module's output. Only the rows in use are ever decoded."""
        rows = self.rows(self.slots[EMBEDDING], ids.flatten())
        positions = torch.arange(len(rows), device=rows.device).view(ids.shape)
        return functional_call(self.skeleton.get_input_embeddings(), {"weight": rows}, (positions,))

    def embed(self, ids: Tensor) -> Tensor:
        """The input of the first layer."""
        return self._layer_inputs(self.look_up(ids))[0][0]

    def run_block(self, layer: int, weights: Weights, hidden: Tensor, hook: Hook | None = None) -> Tensor:
        """Rows are padded on the right, which causal and recurrent layers alike ignore without a mask."""
        length = hidden.shape[1]
        if length not in self._arguments:
            if len(self._arguments) == _CACHED_LENGTHS:
                self._arguments.popitem()
            self._arguments[length] = [call[1:] for call in self._layer_inputs(hidden[:1].detach())]
        arguments, keywords = self._arguments[length][layer]
        matrices = {slot.parameter: weights[slot.parameter] for slot in self.layer_slots(layer, "matrix")}
        with self.compute.autocast(), _Hooked(matrices, hook) if hook else nullcontext():
            output = functional_call(self.layers[layer], weights, (hidden, *arguments), keywords, tie_weights=False)
        if not isinstance(output, Tensor):
            raise InputError(
                f"qat cannot run the layers of a {self.config.model_type} one by one. Choose another model."
            )
        return output

    def run_from(
        self,
        start: int,
        hidden: Tensor,
        taps: Collection[int],
        overrides: Overrides | None = None,
        recompute: bool = True,
    ) -> dict[int, Tensor]:
        """The outputs of the tapped layers, from the input of layer `start`.

        With `recompute`, backward fetches each block again, so only one block's weights exist at a time.
        """

        def run(layer: int, hidden: Tensor) -> Tensor:
            if torch.is_grad_enabled():
                self.release_blocks(layer)
            return self.run_block(layer, self.block(layer, overrides), hidden)

        outputs = {}
        for layer in range(start, self.depth):
            if recompute and torch.is_grad_enabled():
                hidden = checkpoint(run, layer, hidden, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = run(layer, hidden)
            if layer in taps:
                outputs[layer] = hidden
        return outputs

    def final_states(self, ids: Tensor) -> Tensor:
        """The last layer's output [tokens, width] for one row of `ids` [tokens]."""
        return self.run_from(0, self.embed(ids[None]), {self.depth - 1})[self.depth - 1][0]

    def logits(self, hidden: Tensor, overrides: Overrides | None = None, hook: Hook | None = None) -> Tensor:
        """Apply the final norm, the head, and any scale or cap to the last layer's output [tokens, width]."""
        head, hidden = {self._head_name: self.head}, hidden[None].float()
        weights, inputs = self.outer_weights(overrides) | head, {"inputs_embeds": hidden.detach(), "use_cache": False}
        with (
            self._layers_replaced(lambda *_, **__: hidden),
            self.compute.autocast(),
            _Hooked(head, hook) if hook else nullcontext(),
        ):
            return functional_call(self.skeleton, weights, (), inputs, tie_weights=False).logits[0].float()

    @property
    def head_slot(self) -> Slot:
        return self.slots.get(HEAD, self.slots[EMBEDDING])

    @cached_property
    def head(self) -> Tensor:
        head = torch.empty(self.head_slot.shape, dtype=self.compute.dtype, device=self.compute.device)
        for rows in row_chunks(self.head_slot.shape):
            head[rows] = self.rows(self.head_slot, rows)
        return head

    def release_head(self) -> None:
        self.__dict__.pop("head", None)
