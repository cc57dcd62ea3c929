"""`strop live`, killed half way through the write of its second update."""

import os
import signal
import sys

from jobs.live import served
from jobs.live.__main__ import main
from jobs.live.patch import Patch

apply, calls = Patch.apply, []


def apply_half(patch):
    calls.append(None)
    if len(calls) == 2:
        del patch.pieces[len(patch.pieces) // 2 :]
        apply(patch)
        os.kill(os.getpid(), signal.SIGKILL)
    apply(patch)


if __name__ == "__main__":
    Patch.apply = apply_half
    if sys.argv[1] == "unwatched":
        served._WATCHDOG = ""
    main(sys.argv[2:])
