"""The ways in which a job ends early, each with one message and an exit code: expected failures, and signals."""

import difflib
import errno
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

EXIT_OUTSIDE, EXIT_INPUT, EXIT_CHECK = 1, 2, 3


class JobError(Exception):
    """A failure whose message names the cause and the mend, so it needs no traceback."""

    exit_code = EXIT_OUTSIDE

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        if exit_code is not None:
            self.exit_code = exit_code


class OutsideError(JobError):
    """A server, disk or network broke. Trying again may work."""


class InputError(JobError):
    """Settings or input are wrong. Trying again will not help."""

    exit_code = EXIT_INPUT


class Interrupted(BaseException):
    """SIGINT or SIGTERM has arrived."""

    def __init__(self, number: int) -> None:
        super().__init__("Interrupted. The same command resumes from the last checkpoint.")
        self.exit_code = 128 + number


def as_job_error(error: BaseException) -> JobError | Interrupted | None:
    """Translate an expected failure of a library or the system. None for a bug, which needs its traceback."""
    if isinstance(error, JobError | Interrupted):
        return error
    if is_out_of_memory(error):
        return OutsideError("Out of memory. Use smaller batches or shorter rows; --dry-run estimates the need.")
    if str(error) == "Could not determine home directory.":
        return InputError("A path starts with ~, and that user has no home folder. Write the path in full.")
    # safetensors and tokenizers are written in Rust, and give the system's error only as text.
    code = re.search(r"\(os error (\d+)\)", str(error))
    if code:
        error = OSError(int(code[1]), os.strerror(int(code[1])))
    if isinstance(error, OSError):
        mend = "Free some disk space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        return OutsideError(f"{error}. {mend}, and the same command resumes.")
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Goes by the text too, because a failed allocation on the CPU is a plain RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the nearest known name, or nothing when none is close."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1, cutoff))


@contextmanager
def handle_signals(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = signal.SIGINT, signal.SIGTERM
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def raise_on_signals() -> AbstractContextManager[None]:
    """Make a signal raise Interrupted at once. That is safe wherever files are written atomically."""

    def interrupt(number: int) -> None:
        raise Interrupted(number)

    return handle_signals(interrupt)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect signals in the yielded list, so that a loop can save first. Raises Interrupted after the block."""
    received: list[int] = []
    with handle_signals(received.append):
        yield received
    if received:
        raise Interrupted(received[0])
