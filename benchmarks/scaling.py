"""Time and memory of each job as its data grows tenfold.

Usage: python -m benchmarks.scaling [JOB ...]. The model is the tiny one of --smoke and the steps are fixed, so what
grows is what depends on the data: reading, de-duplicating, tokenising and storing it.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.peak import measure
from jobs import job_names
from shared.data.sources import SAMPLES

SIZES = (300, 3_000, 30_000)
# draft answers every row that it takes, so only its first stage can be given them all.
FLAGS = {"draft": ["--stages=prepare", f"--rows={SIZES[-1]}"], "bench": ["--heal-steps=0"]}


def write_rows(path: Path, count: int) -> None:
    words, draw = (SAMPLES / "prose.txt").read_text().split(), random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            row = {"prompt": " ".join(draw.choices(words, k=20)), "answer": " ".join(draw.choices(words, k=60))}
            file.write(json.dumps(row) + "\n")


def main() -> None:
    print("| job | " + " | ".join(f"{size:,} rows" for size in SIZES) + " |\n" + "|---" * (len(SIZES) + 1) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            write_rows(Path(folder, f"{size}.jsonl"), size)
        for job in sys.argv[1:] or job_names():
            common = [job, "--smoke", *FLAGS.get(job, [])]
            runs = [
                measure([*common, f"--data={folder}/{size}.jsonl", f"--out={folder}/{job}{size}"]) for size in SIZES
            ]
            cells = (f"{seconds:.0f} s, {peak / 1e6:.0f} MB" for seconds, peak in runs)
            print(f"| `{job}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
