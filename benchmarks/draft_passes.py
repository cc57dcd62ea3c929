"""Where a round's time goes in llama.cpp: the target's pass and the drafter's, by the number of tokens in them.

Usage: python -m benchmarks.draft_passes TARGET.gguf DRAFTER.gguf, where llama-cpp-python is. It uses one thread.
"""

import statistics
import sys
import time
from collections import defaultdict

import llama_cpp
from gguf import GGMLQuantizationType

from jobs.draft.llama_cpp_worker import Context, Drafter

PROMPT, SIZES, REPEATS = list(range(100, 228)), (1, 2, 3, 4, 8), 15


def main(target_file: str, drafter_file: str) -> None:
    llama_cpp.llama_backend_init()
    options, seconds = [1, 0, 256, GGMLQuantizationType.F16.value, max(SIZES)], defaultdict(list)
    target = Context(target_file, options)
    drafter = Drafter(drafter_file, options, target)
    for tap in drafter.taps:
        llama_cpp.llama_set_embeddings_layer_inp(target.context, tap, True)
    target.run(PROMPT, 0, 1)
    drafter.read_states(len(PROMPT), 0)
    for size in SIZES * REPEATS:
        began = time.perf_counter()
        if size > 1:
            drafter.draft([*PROMPT, 1], size - 1)
        drafted = time.perf_counter()
        target.run(PROMPT[:size], len(PROMPT), size)
        verified = time.perf_counter()
        drafter.read_states(size, len(PROMPT))
        seconds[size].append((verified - drafted, drafted - began + time.perf_counter() - verified))
        for each in (target, drafter):
            each.forget_from(len(PROMPT))
    for size, samples in seconds.items():
        verifying, drafting = (1000 * statistics.median(each) for each in zip(*samples, strict=True))
        print(f"{size} tokens: the target takes {verifying:.0f} ms, and the drafter {drafting * (size > 1):.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
