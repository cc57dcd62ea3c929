"""The failures that a job reports as one message, each with its exit code."""

import difflib
from collections.abc import Iterable

EXIT_OUTSIDE = 1
EXIT_INPUT = 2
EXIT_CHECK = 3


class JobError(Exception):
    """A failure whose message names the cause and the mend, so it needs no traceback."""

    exit_code = EXIT_OUTSIDE


class OutsideError(JobError):
    """A server, disk or network broke. Trying again may work."""


class InputError(JobError):
    """Settings or input are wrong. Trying again will not help."""

    exit_code = EXIT_INPUT


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no name is close."""
    match = nearest(name, known)
    return f" Did you mean {match}?" if match else ""


def is_out_of_memory(error: BaseException) -> bool:
    """A failed allocation on the CPU is a plain RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
