"""`strop JOB ...`: finds the job or the command, nothing more."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from jobs import job_names, settings_class
from shared import cli
from shared.errors import EXIT_INPUT, did_you_mean

COMMANDS = ("pipeline", "chat")


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in job_names():
        return cli.main(settings_class(name), arguments)
    if name in COMMANDS:
        return cli.run_command(partial(importlib.import_module(f"jobs.{name}").main, arguments))
    names = [*job_names(), *COMMANDS]
    if name == "--version":
        print(f"strop {version('strop')}")
    elif name in ("-h", "--help"):
        print("usage: strop JOB [--SETTING VALUE ...]\n")
        for job in names:
            print(f"  {job:<10}{importlib.import_module(f'jobs.{job}').__doc__}")
        print("\n`strop JOB --help` lists a job's settings.")
    else:
        print(f"error: There is no job {name!r}.{did_you_mean(name, names)} See `strop --help`.", file=sys.stderr)
        return EXIT_INPUT
    return 0


if __name__ == "__main__":
    sys.exit(main())
