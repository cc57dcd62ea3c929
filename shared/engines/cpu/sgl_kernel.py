"""Stands in for SGLang's kernel package, which PyPI has only for CUDA. SGLang's plain torch paths call none of it."""

from collections.abc import Callable
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"This model needs SGLang's {name} kernel. Use a GPU, or vLLM.")

    return missing
