import sys
from collections.abc import Sequence

from jobs.draft.settings import DraftSettings
from shared.entry import run_job


def main(argv: Sequence[str] | None = None) -> int:
    return run_job("draft", DraftSettings, "jobs.draft.job", argv)


if __name__ == "__main__":
    sys.exit(main())
