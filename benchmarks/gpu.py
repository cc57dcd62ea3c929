"""What a GPU gives, on random weights at real widths. It needs no network.

Each part runs in a process of its own for at most ten minutes, and adds its figures to one JSON file.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import gpu_parts
from shared.files import read_json_or_empty, temporary_folder, write_json
from shared.model.tuning import tuning_outcomes

_SECONDS = 600


def _add(path: Path, part: str, figures: dict[str, Any]) -> None:
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    results = read_json_or_empty(path)
    results = (results if results.get("machine") == machine else {"machine": machine}) | {part: figures}
    stock = results.get("trainer", {}).get("tokens_per_second")
    for own in (results.get(name, {}) for name in ("sft", "sft-plain")):
        if stock and "tokens_per_second" in own:
            own["speedup_vs_trainer"] = own["tokens_per_second"] / stock
    write_json(path, results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(gpu_parts.PARTS)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/gpu.json"))
    parser.add_argument("--tiny", action="store_true", help="try the parts on tiny models; the figures mean nothing")
    parser.add_argument("--in-process", action="store_true", help="without the time limit, as for a profiler")
    options = parser.parse_args()
    if unknown := set(options.parts) - gpu_parts.PARTS.keys():
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(gpu_parts.PARTS)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    failed = False
    for part in options.parts or gpu_parts.PARTS:
        if options.in_process:
            start = time.monotonic()
            with temporary_folder() as folder:
                figures = gpu_parts.PARTS[part](folder, options.tiny)
            _add(options.out, part, figures | {"tuned": tuning_outcomes(), "part_seconds": time.monotonic() - start})
            continue
        command = [sys.executable, "-m", "benchmarks.gpu", part, f"--out={options.out}", "--in-process"]
        try:
            subprocess.run(command + ["--tiny"] * options.tiny, check=True, timeout=_SECONDS)
        except subprocess.SubprocessError as error:
            _add(options.out, part, {"error": str(error)})
            failed = True
    if not options.in_process:
        print(json.dumps(read_json_or_empty(options.out), indent=2), f"That is in {options.out}.", sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
