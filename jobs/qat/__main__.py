import sys
from collections.abc import Sequence

from jobs.qat.settings import QatSettings
from shared.entry import run_job


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("qat", QatSettings, "jobs.qat.job", argv)


if __name__ == "__main__":
    sys.exit(main())
