"""The latency that eight clients see at a real engine, without training and throughout 50 of live's updates.

Usage: python -m benchmarks.live_traffic ENGINE. It exits 1 if a request fails.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from shared.data.sources import SAMPLES

CLIENTS, UPDATES, NEW_TOKENS = 8, 50, 4
MEAN_WAIT_SECONDS, QUIET_SECONDS = 6, 90  # so that two cores are not saturated by the clients alone
# Small updates, which leave the engine and the trainer a core each.
LIVE = [sys.executable, "-m", "jobs", "live", f"--data={SAMPLES / 'facts.jsonl'}", "--lr=1e-5", "--batch-size=1"]
LIVE += ["--eval-rows=1", "--kl-weight=0", "--samples=0"]


def client(url: str, key: str, number: int, done: threading.Event) -> list[tuple[float, float, bool]]:
    """Each request's start, its seconds, and whether its whole answer came. None is tried twice."""
    rng, requests = random.Random(number), []
    http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=120, trust_env=False)
    model = http.get("/v1/models").json()["data"][0]["id"]
    while not done.wait(rng.expovariate(1 / MEAN_WAIT_SECONDS)):
        prompt, began = f"{rng.randrange(1000)} years ago, the town", time.monotonic()
        request = {"model": model, "prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
        try:
            reply = http.post("/v1/completions", json=request, headers={"Connection": "close"}).raise_for_status()
            is_whole = reply.json()["usage"]["completion_tokens"] == NEW_TOKENS
        except httpx.HTTPError:
            is_whole = False
        requests.append((began, time.monotonic() - began, is_whole))
    return requests


def train(command: list[str]) -> tuple[float, float]:
    """When the first and the last update ended."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        times = [time.monotonic() for line in job.stdout or () if re.search(r"Update \d+:", line)]
    assert job.returncode == 0 and len(times) == UPDATES
    return times[0], times[-1]


def main(engine: str, folder: Path) -> int:
    live = [*LIVE, f"--share-dir={folder / 'share'}"]
    first = [*live, f"--engine={engine}", "--keep-serving", "--max-steps=1", f"--out={folder / 'first'}"]
    output = subprocess.run(first, stdout=subprocess.PIPE, text=True, check=False).stdout
    [(url, group)] = re.findall(r"serving at (\S+)\. Stop it with: kill -- -(\d+)", output)
    key, done = os.environ.get("STROP_API_KEY") or (folder / "share/api-key").read_text(), threading.Event()
    try:
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, url, key, number, done) for number in range(CLIENTS)]
            try:
                time.sleep(QUIET_SECONDS)
                spans = {"without training": (0.0, time.monotonic())}
                spans["with training"] = train(
                    [*live, f"--server={url}", f"--max-steps={UPDATES}", f"--out={folder}/run"]
                )
            finally:
                done.set()
    finally:
        os.killpg(int(group), signal.SIGTERM)
    requests = [request for each in clients for request in each.result()]
    for name, (start, end) in spans.items():
        seconds = [took for began, took, _ in requests if start <= began < end]
        median, slowest = np.percentile(seconds, [50, 99])
        print(f"{engine}, {name}: {len(seconds)} requests, median {median:.2f} s, 99th percentile {slowest:.2f} s")
    failed = sum(not is_whole for *_, is_whole in requests)
    print(f"{failed} of {len(requests)} requests failed")
    return int(failed > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1], Path(scratch)))
