"""A job's wall time and peak memory, measured from outside. Linux only."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path


def measure(arguments: Sequence[str]) -> tuple[float, int]:
    """Seconds, and the most anonymous bytes of the job's own process. Mapped files can be paged out."""
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "jobs", *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.01)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"strop {' '.join(arguments)} failed:\n{log.read()[-2000:]}")
    return time.monotonic() - start, peak
