"""What every job's `__main__` does: parse the settings, then import and run the job, and map failures to exit codes."""

import errno
import importlib
import os
import sys
from collections.abc import Sequence

from shared import console, signals
from shared.errors import EXIT_OUTSIDE, JobError, is_out_of_memory
from shared.flags import parse_settings
from shared.settings import JobSettings


def run_job(job: str, kind: type[JobSettings], module: str, argv: Sequence[str] | None = None) -> int:
    """`module` has the job's `run(settings)`, which returns the exit code."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with signals.raising():
            settings = parse_settings(job, kind, sys.argv[1:] if argv is None else argv)
            return int(importlib.import_module(module).run(settings))
    except signals.Interrupted as interruption:
        console.say("Interrupted. The same command resumes from the last checkpoint.")
        return interruption.exit_code
    except JobError as error:
        (console.error if error.exit_code else console.say)(str(error))
        return error.exit_code
    except (OSError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            console.error("Out of memory. Use smaller batches or shorter rows; --dry-run estimates the need.")
        elif isinstance(error, OSError):
            mend = "Free some disk space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
            console.error(f"{error}. {mend}, and the same command resumes.")
        else:
            raise
        return EXIT_OUTSIDE
