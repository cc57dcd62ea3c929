"""The logger, with rich as its handler, and progress bars. Errors go to stderr, and all else to stdout."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from shared.errors import EXIT_CHECK, Interrupted, as_job_error, raise_on_signals
from shared.redaction import redacted

logger = logging.getLogger("strop")
_stdout, _stderr = Console(soft_wrap=True), Console(soft_wrap=True, stderr=True)
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
_PROGRESS_SECONDS = 30

Item = TypeVar("Item")


class _Handler(RichHandler):
    """Prints plain, unwrapped lines, so that paths and commands can be copied. `extra={"style": ...}` colours one."""

    to_stderr = False

    def emit(self, record: logging.LogRecord) -> None:
        self.console = _stderr if record.levelno >= logging.ERROR or self.to_stderr else _stdout
        super().emit(record)

    def render(self, *, record: logging.LogRecord, **_: Any) -> Text:
        message, style = self.format(record), getattr(record, "style", "")
        if record.levelno >= logging.ERROR:
            message = f"error: {redacted(message)}"
        elif record.levelno == logging.WARNING and not style:
            message, style = f"warning: {message}", "yellow"
        if self.console is _stdout and not _stdout.is_terminal:
            message = time.strftime("%H:%M:%S ") + message
        text = Text(printable(message, self.console.encoding), style)
        text.highlight_regex("(?s)⟦.*?⟧", "green")
        return text


def printable(text: str, encoding: str | None = None) -> str:
    """Users' and models' text must not steer the terminal."""
    encoding = encoding or _stdout.encoding
    return text.translate(_CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)


def level_of(verbose: bool, quiet: bool) -> int:
    return logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO


def configure_logging(level: int = logging.INFO, to_stderr: bool = False) -> None:
    handler = _Handler()
    handler.to_stderr = to_stderr
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)


def track(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Iterate with a progress bar in a terminal, and otherwise log the progress every half minute."""
    total = len(items) if isinstance(items, Sized) else total
    if _stdout.is_terminal and logger.isEnabledFor(logging.INFO):
        columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=_stdout, transient=True, refresh_per_second=2) as progress:
            yield from progress.track(items, total)
        return
    start = last_logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_logged >= _PROGRESS_SECONDS and done != total:
            left = f"/{total}, about {(now - start) / done * (total - done):.0f} s left" if total else ""
            logger.info(f"{label}: {done}{left}")
            last_logged = now


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Call a command, and turn an expected failure or a signal into one message and its exit code."""
    configure_logging()
    try:
        with raise_on_signals():
            return command() or 0
    except (Exception, Interrupted) as error:
        expected = as_job_error(error)
        if not expected:
            raise
        logger.log(logging.ERROR if 0 < expected.exit_code <= EXIT_CHECK else logging.INFO, str(expected))
        return expected.exit_code
