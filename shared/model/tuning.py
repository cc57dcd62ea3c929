"""The tuned paths of a GPU. Each is compared with its plain path on first use, and dropped if it differs or raises."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _StopRecomputationError

from shared.errors import is_out_of_memory
from shared.logs import logger

# The distance between two results, as a share of the plain one's length. Unrelated ones are 1.4 apart.
_FP32_LIMIT, _16_BIT_LIMIT = 0.005, 0.05
_MOST_GRAPHS = 64  # of one function: a norm alone meets several ranks, types and gradient modes


@dataclass
class _State:
    device_type: str | None = None
    outcomes: dict[str, bool] = field(default_factory=dict)


_state = _State()


def enable_tuning(device_type: str | None) -> None:
    """Take the tuned paths on this kind of device, or on none."""
    _state.device_type, _state.outcomes = device_type, {}


def is_tuned(device: torch.device) -> bool:
    return device.type == _state.device_type


def tuning_outcomes() -> dict[str, bool]:
    """For each tuned path that has been tried, whether it was kept."""
    return dict(_state.outcomes)


def _drop(name: str, reason: str) -> None:
    logger.warning(f"The tuned path `{name}` {reason:.300}. The job goes on with the plain one, which is slower.")
    _state.outcomes[name] = False


def _distance(plain: Sequence[Tensor], tuned: Sequence[Tensor]) -> float:
    """The largest over the pairs. NaN stays NaN."""
    norm = torch.linalg.vector_norm
    pairs = ((one.float(), other.float().view(one.shape)) for one, other in zip(plain, tuned, strict=True))
    return torch.stack([norm(one - other) / norm(one).clamp_min(1e-30) for one, other in pairs]).max().item()


def agrees(name: str, plain: Callable[[], Sequence[Tensor]], tuned: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether both give the same tensors, up to rounding. A name that has been dropped is not tried again."""
    if not _state.outcomes.setdefault(name, True):
        return False
    try:
        wanted = plain()
        is_16_bit = torch.is_autocast_enabled(wanted[0].device.type) or any(each.itemsize == 2 for each in wanted)
        distance = _distance(wanted, tuned())
        if not distance <= (_16_BIT_LIMIT if is_16_bit else _FP32_LIMIT):
            _drop(name, f"differs from the plain one by {distance:.1%}")
    except Exception as error:  # compilers and kernels raise anything
        _drop(name, f"raised {error!r}")
    return _state.outcomes[name]


class Tuned:
    """Two implementations of one function, whose first argument is a tensor.

    The first call with gradients, and the first without, also runs both on copies of its arguments, and compares their
    results and gradients. No rank talks to another for that, so a failure leaves DDP and FSDP as they were.
    """

    def __init__(
        self,
        name: str,
        plain: Callable[..., Any],
        tuned: Callable[..., Any],
        parameters: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self.name, self.plain, self.tuned, self._parameters = name, plain, tuned, parameters
        self._kept: dict[tuple[bool, torch.dtype], bool] = {}

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_tuned(first.device):
            return self.plain(first, *args, **kwargs)
        if torch.compiler.is_compiling() and self._kept.get((torch.is_grad_enabled(), first.dtype)):
            return self.tuned(first, *args, **kwargs)
        return self._call((first, *args), kwargs)

    def anywhere(self, *args: Any) -> Any:
        """Call it on a device that takes no other tuned path."""
        return self._call(args, {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = torch.is_grad_enabled(), args[0].dtype
        if mode not in self._kept:
            self._kept[mode] = agrees(
                self.name, lambda: self._probe(self.plain, args, kwargs), lambda: self._probe(self.tuned, args, kwargs)
            )
        _state.outcomes.setdefault(self.name, self._kept[mode])
        if self._kept[mode]:
            try:
                return self.tuned(*args, **kwargs)
            except Exception as error:  # a new shape may need a new kernel
                if is_out_of_memory(error) or isinstance(error, _StopRecomputationError):
                    raise
                _drop(self.name, f"raised {error!r}")
                self._kept[mode] = False
        return self.plain(*args, **kwargs)

    def _probe(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The results, each input's gradient, and all the parameters' gradients as one vector."""
        device = args[0].device
        given = tree_map_only(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, kwargs))
        # The hooks hide this pass from activation checkpointing, which would miss it when it recomputes.
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        ):
            results = _tensors(function(*given[0], **given[1]))
        outputs = [each for each in results if each.grad_fn]
        if not outputs:
            return results
        inputs = [each for each in _tensors(given) if each.requires_grad]
        trained = [each for each in self._parameters() if each.requires_grad]
        generator = torch.Generator(device).manual_seed(0)
        upstream = [torch.randn(each.shape, generator=generator, device=device).to(each.dtype) for each in outputs]
        with torch.autocast(device.type, enabled=False):
            gradients = torch.autograd.grad(outputs, inputs + trained, upstream, materialize_grads=True)
        # Joined, because a gradient that is nearly zero, like that of a key's bias, is mostly rounding.
        joined = [torch.cat([each.flatten() for each in gradients[len(inputs) :]])] if trained else []
        return [*(each.detach() for each in results), *gradients[: len(inputs)], *joined]


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for any shape, put off until the first call."""

    @cache
    def build() -> Callable[..., Any]:
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS
        torch._dynamo.config.optimize_ddp = False  # a graph is at most one block, which leaves DDP its overlap
        return torch.compile(function, dynamic=True, options={"fallback_random": True})  # so that dropout agrees

    return lambda *args, **kwargs: build()(*args, **kwargs)


def compile_modules(modules: Iterable[nn.Module], device: torch.device) -> None:
    """Compile each one's forward pass. Its hooks, and so FSDP and activation checkpointing, stay outside."""
    for module in modules if is_tuned(device) else ():
        vars(module)["forward"] = Tuned("compiled modules", module.forward, compiled(module.forward), module.parameters)


def tokenwise_modules(model: nn.Module) -> list[nn.Module]:
    """The norms and dense MLPs: most of the elementwise work, where a block's cache or mask would make it recompile."""
    kinds = "RMSNorm", "RMSNormGated", "MLP"
    named = (
        each for name, each in model.named_modules() if type(each).__name__.endswith(kinds) and "expert" not in name
    )
    return [each for each in named if not hasattr(each, "experts")]
