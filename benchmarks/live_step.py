"""live's optimiser step, with its rounding, beside that of an earlier commit, in turns.

Usage: python -m benchmarks.live_step COMMIT. It needs git, and the project's history.
"""

import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

REPEATS = 7
# Runs in either tree: a step on random gradients of the default model, for each line that it reads.
WORKER = """
import os
if os.path.exists("shared/config/threads.py"):  # the threads as that commit's jobs have them
    from shared.config.threads import configure_threads
    configure_threads()
import inspect, sys, time, torch, transformers
from jobs.live.apollo import Apollo
from jobs.live.patch import make_patch
from jobs.live.settings import LiveSettings

settings = LiveSettings()
model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.bfloat16)
parameters = dict(model.named_parameters())
optimizer, seed = Apollo(parameters, settings), [0] * ("seed" in inspect.signature(make_patch).parameters)
gradients = [1e-3 * torch.randn_like(each) for each in parameters.values()]
for _ in sys.stdin:
    for parameter, gradient in zip(parameters.values(), gradients):
        parameter.grad = gradient.clone()
    began = time.perf_counter()
    patch = make_patch(parameters, optimizer, *seed)
    print(time.perf_counter() - began, flush=True)
"""


def step_seconds(worker: Any) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(commit: str) -> None:
    with ExitStack() as stack:
        earlier = stack.enter_context(tempfile.TemporaryDirectory())
        archive = subprocess.check_output(["git", "archive", commit, "jobs", "shared"])
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", WORKER], cwd=tree, **pipes))
            for tree in (earlier, ".")
        ]
        turns = [[step_seconds(worker) for worker in workers] for _ in range(1 + REPEATS)]
    before, now = map(statistics.median, zip(*turns[1:], strict=True))
    print(f"A step, median of {REPEATS}: {before:.3f} s at {commit}, and {now:.3f} s now, which is {before / now:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1])
