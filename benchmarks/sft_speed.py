"""sft against TRL and the stock Trainer: the same token ids, fp32 master weights, the same compute precision.

Usage: python -m benchmarks.sft_speed DATA. `make benchmark-sft` installs TRL and calls it.
Each run is a process of its own, contestants take turns, and all time only their training steps.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.sft_peers import BATCH, LR, PEERS, RANK
from jobs.sft.data import prepare_examples
from jobs.sft.settings import SftSettings
from shared.data.examples import Example
from shared.job import start_job

MODEL, TRL = "HuggingFaceTB/SmolLM2-135M", ["trl-1x8", "trl-packed"]
# For each mode: its model, sft's flags, and its peers. Padded batches are slower on a CPU; --peers trl-8x1 shows it.
MODES = {
    "full": (MODEL, [], [*TRL, "trainer-1x8"]),
    "lora": (MODEL, [f"--lora-rank={RANK}"], TRL),
    "qlora": (MODEL, [f"--lora-rank={RANK}", "--load-in=4bit"], TRL),
    "dpo": (MODEL, ["--loss=dpo"], TRL[:1]),
    "granite": ("ibm-granite/granite-4.0-350m", [], TRL),
}


def write_rows(path: Path, rows: list[Example], as_pairs: bool) -> None:
    """A pair has another row's answer as its rejected one."""
    records = [{"prompt": row.prompt, "answer": row.ids[len(row.prompt) :]} for row in rows]
    if as_pairs:
        pairs = zip(records[::2], records[1::2], strict=False)
        records = [{"prompt": x["prompt"], "chosen": x["answer"], "rejected": other["answer"]} for x, other in pairs]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def measure(mode: str, name: str, dtype: str, folder: Path) -> tuple[float, int, int]:
    """Trained tokens a second, the process's peak resident bytes, and the trained tokens."""
    (model, flags, _), rows, result = MODES[mode], folder / "train.jsonl", folder / "peer.json"
    command = ["benchmarks.sft_peers", mode, name, model, str(rows), dtype, str(result)]
    if name == "sft":
        out = folder / f"run-{len(list(folder.glob('run-*')))}"
        command = ["jobs.sft", f"--model={model}", f"--data={rows}", f"--eval-data={folder}/held-out.jsonl", *flags]
        command += [f"--batch-size={BATCH}", f"--lr={LR}", "--epochs=1", "--samples=0", f"--dtype={dtype}"]
        command += ["--eval-share=0.001", f"--out={out}"]  # so that every row is trained
        result = out / "report.json"
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # a few steps need not lower the held-out loss
        sys.exit(f"{name} failed:\n{(folder / 'log').read_text()[-2000:]}")
    metrics = json.loads(result.read_bytes())["metrics"]
    return metrics["trained_tokens_per_second"], usage.ru_maxrss * 1024, metrics["trained_tokens"]


def compare(mode: str, options: argparse.Namespace) -> None:
    model, _, peers = MODES[mode]
    settings = SftSettings(model=model, data=options.data, dtype=options.dtype, template="alpaca", max_length=512)
    results: dict[str, list[tuple[float, int, int]]] = {name: [] for name in ["sft", *(options.peers or peers)]}
    with start_job("sft", settings, inputs={}) as job:
        dtype, data = "bf16" if job.compute.dtype == torch.bfloat16 else "fp32", prepare_examples(job)
        write_rows(job.scratch / "train.jsonl", list(itertools.islice(data.train, options.rows)), mode == "dpo")
        write_rows(job.scratch / "held-out.jsonl", list(itertools.islice(data.held_out, 2)), mode == "dpo")
        for _, name in itertools.product(range(options.repeats), results):
            results[name].append(measure(mode, name, dtype, job.scratch))
    [tokens] = {tokens for runs in results.values() for *_, tokens in runs}  # all have trained the same
    speeds = {name: statistics.median(speed for speed, *_ in runs) for name, runs in results.items()}
    print(f"\n{mode}: {model}, {tokens} trained tokens, {BATCH} rows a step, on {job.compute}")
    print("| contestant | trained tokens/s (range) | sft is faster by | peak memory |\n|---|---|---|---|")
    for name, runs in results.items():
        spread, peak = f"{min(runs)[0]:.0f}-{max(runs)[0]:.0f}", max(memory for _, memory, _ in runs) / 1e9
        print(f"| {name} | {speeds[name]:.0f} ({spread}) | {speeds['sft'] / speeds[name]:.2f}x | {peak:.2f} GB |")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", choices=["auto", "bf16", "fp32"], default="auto")
    options = parser.parse_args()
    for mode in options.modes:
        compare(mode, options)


if __name__ == "__main__":
    main()
