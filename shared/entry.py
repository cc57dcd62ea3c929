"""What every job's `__main__` does: parse the settings, then import and run the job, and map failures to exit codes."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from shared import console, signals
from shared.cluster.settings import ClusterSettings, flags_from_torchrun
from shared.errors import EXIT_CHECK, ending_of
from shared.flags import parse_settings
from shared.settings import JobSettings
from shared.threads import configure_threads


def run_job(job: str, kind: type[JobSettings], module: str, argv: Sequence[str] | None = None) -> int:
    """`module` has the job's `run(settings)`, which returns the exit code."""
    configure_threads()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with signals.raising():
            return _run(job, kind, module, sys.argv[1:] if argv is None else argv)
    except (Exception, signals.Interrupted) as error:
        if not (ending := ending_of(error)):
            raise
        (console.error if 0 < ending.exit_code <= EXIT_CHECK else console.say)(ending.message)
        return ending.exit_code


def _run(job: str, kind: type[JobSettings], module: str, argv: Sequence[str]) -> int:
    if (placement := flags_from_torchrun() if issubclass(kind, ClusterSettings) else []) is None:
        return 0
    settings = parse_settings(job, kind, [*argv, *placement])
    if placement and settings.device == "auto":
        from shared.engines.install import has_gpu

        # torchrun counts processes, whether or not there are GPUs.
        settings = settings.model_copy(update={"device": "auto" if has_gpu() else "cpu"})

    def run() -> int:
        job_module = importlib.import_module(module)
        # Importing torch and transformers makes a million lasting objects, which each collection would walk.
        gc.collect()
        gc.freeze()
        return int(job_module.run(settings))

    if isinstance(settings, ClusterSettings) and settings.nodes > 1 and not settings.dry_run:
        from shared.cluster.nodes import run_on_node

        return run_on_node(settings, module, run)
    return run()
