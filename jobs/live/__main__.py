import sys
from collections.abc import Sequence

from jobs.live.settings import LiveSettings
from shared.entry import run_job


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("live", LiveSettings, "jobs.live.job", argv)


if __name__ == "__main__":
    sys.exit(main())
