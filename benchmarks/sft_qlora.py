"""The held-out loss of QLoRA beside LoRA's, after the same steps. Usage: python -m benchmarks.sft_qlora DATA FOLDER."""

import json
import subprocess
import sys
from pathlib import Path

_FLAGS = "--model HuggingFaceTB/SmolLM2-135M --lora-rank 16 --max-length 512 --lr 1e-3 --samples 0"
_FLAGS += " --max-steps 12 --eval-rows 16"


def main(data: str, folder: Path) -> None:
    print("| method | before | as trained | merged onto the original |\n|---|---|---|---|")
    for name, more in {"LoRA": [], "QLoRA": ["--load-in=4bit"]}.items():
        flags = [*_FLAGS.split(), *more, "--quiet", f"--data={data}", f"--out={folder / name}"]
        subprocess.run([sys.executable, "-m", "jobs.sft", *flags], check=True)
        metrics = json.loads((folder / name / "report.json").read_bytes())["metrics"]
        losses = (f"{metrics[f'eval_loss_{when}']:.3f}" for when in ("before", "trained", "after"))
        print(f"| {name} | {' | '.join(losses)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
