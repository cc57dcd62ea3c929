"""SIGINT and SIGTERM end a job cleanly, and wait while a training step has state to save."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def raising() -> Iterator[None]:
    """A signal raises Interrupted at once. That is safe wherever files are written atomically."""

    def interrupt(number: int, _: FrameType | None) -> None:
        raise Interrupted(number)

    with _handled_by(interrupt):
        yield


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yield the signals received so far, for a loop to save and leave on. Interrupted is raised afterwards."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number)):
        yield received
    if received:
        raise Interrupted(received[0])
