"""The failures that a job reports as one message, each with its exit code."""

import difflib
import errno
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from shared.signals import Interrupted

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


class Ending(NamedTuple):
    """How a job ends, in the form that its processes pass on."""

    exit_code: int
    message: str


def ending_of(error: BaseException) -> Ending | None:
    """None for a fault of our own, which needs its traceback."""
    if isinstance(error, Interrupted):
        return Ending(error.exit_code, "Interrupted. The same command resumes from the last checkpoint.")
    if isinstance(error, JobError):
        return Ending(error.exit_code, str(error))
    if is_out_of_memory(error):
        return Ending(EXIT_OUTSIDE, "Out of memory. Use smaller batches or shorter rows; --dry-run estimates the need.")
    if str(error) == "Could not determine home directory.":
        return Ending(EXIT_INPUT, "A path starts with ~, and that user has no home folder. Write the path in full.")
    # safetensors and tokenizers are written in Rust, and give the system's error only as text.
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        error = OSError(int(found[1]), os.strerror(int(found[1])))
    if isinstance(error, OSError):
        mend = "Free some disk space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        return Ending(EXIT_OUTSIDE, f"{error}. {mend}, and the same command resumes.")
    return None


def error_of(ending: Ending) -> JobError:
    error = JobError(ending.message)
    error.exit_code = ending.exit_code
    return error
