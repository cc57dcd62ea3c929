import sys
from collections.abc import Sequence

from jobs.bench.settings import BenchSettings
from shared.entry import run_job


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("bench", BenchSettings, "jobs.bench.job", argv)


if __name__ == "__main__":
    sys.exit(main())
