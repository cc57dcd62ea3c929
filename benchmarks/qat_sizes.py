"""KL against bytes, as llama.cpp runs each file: qat, llama-quantize with an importance matrix, and AutoRound.

Usage: python -m benchmarks.qat_sizes GSM8K WIKITEXT FOLDER [MODEL...]. It needs llama-imatrix and llama-quantize on the
path. Files that FOLDER has already are not made again.
"""

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.qat_text import write_rows
from jobs.qat.models import Teacher
from jobs.qat.plan import make_plan
from jobs.qat.settings import QatSettings
from jobs.qat.start import write_start
from shared.model.devices import choose_compute
from shared.model.loading import open_model
from shared.model.weights import open_weights

# For each model: qat's sizes, llama-quantize's formats, and AutoRound's.
CONTESTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (["91.7MB"], ["IQ4_NL", "Q3_K_M", "Q4_K_M", "Q5_K_M"], ["Q4_0"]),
    "ibm-granite/granite-4.0-350m": (
        ["181MB", "208MB", "237MB"],
        ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"],
        ["Q3_K_M"],
    ),
}


def _run(*command: str | Path | int) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def _files(model: str, text: Path, folder: Path) -> Iterator[tuple[str, str, Path]]:
    """Make each contestant's files, and yield the tool, the file's name and its path."""
    sizes, formats, schemes = CONTESTS[model]
    threads, base, imatrix = torch.get_num_threads(), folder / "base.gguf", folder / "imatrix.gguf"
    if not imatrix.exists():
        source = open_model(model)
        weights, plan = open_weights(source), make_plan(QatSettings(format="f32"), source)
        write_start(plan, Teacher(source, weights, plan.layout, choose_compute("cpu", "fp32")), base)
        texts = (json.loads(line)["text"] for line in (text / "calibration.jsonl").read_text().splitlines())
        (folder / "calibration.txt").write_text("\n".join(texts))
        _run("llama-imatrix", "-m", base, "-f", folder / "calibration.txt", "-o", imatrix, "--no-ppl", "-t", threads)
    for name in formats:
        if not (folder / f"{name}.gguf").exists():
            _run("llama-quantize", "--imatrix", imatrix, base, folder / f"{name}.gguf", name, threads)
        yield "llama-quantize", name, folder / f"{name}.gguf"
    for name in schemes:
        out = folder / f"autoround-{name}"
        if not any(out.rglob("*.gguf")):
            _run(sys.executable, "-m", "benchmarks.qat_autoround", model, name, text / "calibration.jsonl", out)
        yield "AutoRound", name, next(out.rglob("*.gguf"))
    data = "--data", text / "calibration.jsonl", "--eval-data", text / "held-out.jsonl", "--built-in-share", 0
    for size in sizes:
        if not (folder / size / "model.gguf").exists():
            _run(sys.executable, "-m", "jobs.qat", "--model", model, "--size", size, *data, "--out", folder / size)
        yield "qat", size, folder / size / "model.gguf"


def _kl_by_kind(path: Path, rows: list[tuple[str, list[int], Tensor]]) -> dict[str, float]:
    """The mean KL from transformers' log-probabilities to llama.cpp's. Empty if llama.cpp refuses the file."""
    from llama_cpp import Llama

    threads, kls = torch.get_num_threads(), dict[str, list[float]]()
    try:
        llama = Llama(str(path), n_ctx=1024, logits_all=True, verbose=False, n_threads_batch=threads)
    except ValueError:
        return {}
    with closing(llama):
        for kind, ids, wanted in rows:
            llama.reset()
            llama.eval(ids)
            logprobs = torch.from_numpy(llama.scores[: len(ids)]).log_softmax(-1)
            kls.setdefault(kind, []).extend((wanted.softmax(-1) * (wanted - logprobs)).sum(-1).tolist())
    return {kind: statistics.fmean(each) for kind, each in kls.items()}


@torch.no_grad()
def _measure(model: str, held_out: dict[str, list[str]], text: Path, folder: Path) -> list[dict[str, Any]]:
    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model).float()
    rows: list[tuple[str, list[int], Tensor]] = []
    results = []
    for tool, name, path in _files(model, text, folder):
        saved = folder / f"{tool}-{name}.json"
        if not saved.exists():
            ids = [(kind, tokenizer.encode(each)) for kind, texts in held_out.items() for each in texts]
            rows = rows or [(kind, row, network(torch.tensor([row])).logits[0].log_softmax(-1)) for kind, row in ids]
            kinds = _kl_by_kind(path, rows)
            kl = statistics.fmean(kinds.values()) if kinds else None
            saved.write_text(json.dumps({"tool": tool, "name": name, "bytes": path.stat().st_size, "kl": kl} | kinds))
        results.append(json.loads(saved.read_text()))
        print(model, results[-1], flush=True)
    return results


def _plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(4.6 * len(results), 3.6), layout="constrained")
    for axes, (model, files) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for tool, colour in {"llama-quantize": "tab:gray", "AutoRound": "tab:orange", "qat": "tab:blue"}.items():
            own = [each for each in files if each["tool"] == tool and each["kl"]]
            points = sorted((each["bytes"] / 1e6, each["kl"], each["name"]) for each in own)
            if points:
                axes.plot(*list(zip(*points, strict=True))[:2], marker="o", color=colour, label=tool)
            for x, y, name in points if tool != "qat" else ():
                axes.annotate(name, (x, y), (4, 4), textcoords="offset points", fontsize=7, color=colour)
        axes.set(title=model.partition("/")[2], xlabel="file size, MB", ylabel="KL in llama.cpp", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelleft=False)
        axes.set_yticks([tick for tick in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if tick <= axes.get_ylim()[1]])
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main(gsm8k: str, wikitext: str, folder: Path, models: list[str]) -> None:
    if not shutil.which("llama-quantize"):
        sys.exit("This needs llama.cpp's programs on the path, as from `micromamba install -c conda-forge llama.cpp`.")
    held_out, results = write_rows(gsm8k, wikitext, folder), {}
    for model in models or CONTESTS:
        own = folder / model.partition("/")[2]
        own.mkdir(exist_ok=True)
        results[model] = _measure(model, held_out, folder, own)
    _plot(results, folder / "qat.png")
    print(f"The plot is {folder / 'qat.png'}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
