import sys
from collections.abc import Sequence

from jobs.sft.settings import SftSettings
from shared.entry import run_job


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("sft", SftSettings, "jobs.sft.job", argv)


if __name__ == "__main__":
    sys.exit(main())
