"""A job's command line: parse the settings, then import and run the job, here or on several ranks."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from shared.config.parsing import parse_settings
from shared.config.settings import JobSettings
from shared.config.threads import configure_threads
from shared.logs import configure_logging, exit_code_of, level_of
from shared.training.settings import DistributedSettings, flags_from_torchrun


def main(kind: type[JobSettings], argv: Sequence[str] | None = None) -> int:
    """Run the job whose package defines the settings class `kind`, and return its exit code."""
    return run_command(partial(_start, kind, sys.argv[1:] if argv is None else argv))


def run_command(command: Callable[[], int]) -> int:
    configure_threads()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return exit_code_of(command)


def _start(kind: type[JobSettings], argv: Sequence[str]) -> int:
    package = kind.__module__.rpartition(".")[0]
    placement = flags_from_torchrun() if issubclass(kind, DistributedSettings) else []
    settings = parse_settings(package.rpartition(".")[2], kind, [*argv, *placement])
    if placement and os.environ["RANK"] != "0":
        if settings.dry_run:
            return 0
        configure_logging(logging.ERROR)
    else:
        configure_logging(level_of(settings.verbose, settings.quiet))

    run = partial(_import_and_run, package, settings)
    if not isinstance(settings, DistributedSettings) or settings.ranks == 1 or settings.dry_run:
        return run()
    from shared.training import launcher

    return launcher.run_rank(run) if placement else launcher.launch(package, settings, argv)


def _import_and_run(package: str, settings: JobSettings) -> int:
    job = importlib.import_module(f"{package}.job")
    # Importing torch and transformers makes a million lasting objects, which each collection would walk.
    gc.collect()
    gc.freeze()
    return int(job.run(settings))
