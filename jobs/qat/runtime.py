"""llama.cpp as a program: finding it, calling it, and saying which builds run a file."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jobs.qat.gguf import rotation
from jobs.qat.gguf.container import Gguf, Spec
from jobs.qat.gguf.conversion import write_converted
from jobs.qat.gguf.types import PQ2_0, Q2_0, TQ2_0
from jobs.qat.settings import MODELFILE, OUTPUT, QatSettings
from shared.engines.gguf.vocabulary import TEMPLATE
from shared.engines.llama_cpp import VERSION, compiling_llama_cpp, find_llama_cpp
from shared.engines.processes import supervised_process
from shared.errors import OutsideError

Interpreter = Path | str  # the Python that has llama.cpp, or the reason why there is none


class LlamaCppError(Exception):
    pass


def compatibility(specs: dict[str, Spec], keys: Collection[str]) -> str:
    """Which builds run a file with these tensors and metadata keys."""
    kinds = {spec.type for spec in specs.values()}
    if PQ2_0 in kinds:
        note = "PQ2_0 runs only in the PrismML fork of llama.cpp; --convert --format q2_0 gives a mainline copy."
        is_tied = rotation.PREFIX + "tied_output" in keys
        return f"{note} That fork's build b10709 rejects a tied, rotated embedding." if is_tied else note
    if rotation.PREFIX + "version" in keys:
        return (
            f"This file needs llama.cpp {rotation.FIRST_BUILD} or later (llama-cpp-python {VERSION}). "
            "Older builds ignore its rotation without a warning and emit garbage."
        )
    if Q2_0 in kinds:
        return (
            "This file needs a llama.cpp that knows Q2_0, as llama-cpp-python does from 0.3.36. Older ones refuse it."
        )
    if TQ2_0 in kinds:
        return "Any llama.cpp that knows TQ2_0 and the architecture runs this file."
    return "Any llama.cpp or Ollama that knows the architecture runs this file."


def commands(
    folder: Path, file: Gguf, name: str, switches: dict[str, Any], system: str | None, recipe: str
) -> dict[str, str]:
    """How to run the published file in llama.cpp, and with the Modelfile `recipe` in Ollama."""
    words = ["llama-completion", "-p", "Once upon a time"]
    if TEMPLATE in file.metadata:
        words = ["llama-cli", *(["--chat-template-kwargs", json.dumps(switches)] if switches else [])]
        words += ["--system-prompt", system] if system else []
    lines = {"Run it in llama.cpp": shlex.join([*words, "-m", str(folder / OUTPUT)])}
    if recipe:
        name = re.sub(r"[^a-z0-9.]+", "-", name.rpartition("/")[2].lower())[:60].strip("-.") or "model"
        remark = "  # this chat template needs Ollama 0.30 or later" * ("\nREQUIRES " in recipe)
        create = f"ollama create {name} -f {shlex.quote(str(folder / MODELFILE))}"
        lines["Run it in Ollama"] = f"{create} && ollama run {name}{remark}"
    return lines


def is_compiled() -> bool:
    return bool(find_llama_cpp())


@contextmanager
def llama_cpp_for(settings: QatSettings) -> Iterator[Callable[[], Interpreter]]:
    """Yield a function that waits for llama.cpp. Where it is missing, it is compiled beside the block."""
    python = find_llama_cpp()
    if not settings.llama_cpp:
        yield lambda: "--no-llama-cpp was given"
    elif python:
        yield lambda: python
    elif settings.smoke and settings.is_ternary:
        yield lambda: "llama.cpp is not compiled yet, which a real run does"
    else:
        with compiling_llama_cpp() as wait:
            yield wait


def call_worker(python: Path, task: str, model: Path, request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Run a task of llama_cpp_worker.py, and return its reply."""
    (folder / "request.json").write_text(json.dumps(request | {"threads": torch.get_num_threads()}))
    command = [str(python), "-P", str(Path(__file__).with_name("llama_cpp_worker.py")), task, str(model), str(folder)]
    with supervised_process(command, os.environ, folder / "log") as worker:
        exit_code = worker.process.wait()
    log = (folder / "log").read_text(errors="replace")
    is_full = exit_code and not shutil.disk_usage(folder).free  # then the log could not say so
    if exit_code == -9 or is_full or re.search("No space left on device|iostream error", log):
        raise OutsideError("llama.cpp ran out of memory or disk space. Give the job more, and it resumes.")
    if exit_code:
        lines = log.splitlines()
        errors = [line for line in lines if re.search("error|assert|failed to", line, re.IGNORECASE)]
        cause = (errors or lines[-1:] or [f"exit code {exit_code}"])[0].strip()
        raise LlamaCppError(f"llama.cpp does not {task} the file: {cause}")
    return dict(json.loads((folder / "reply.json").read_bytes()))


def run_in_llama_cpp(python: Path, file: Gguf, request: dict[str, Any], scratch: Path) -> tuple[Tensor, dict[str, Any]]:
    """Return the kept logits [tokens, vocabulary] of `request["rows"]`, by default all, and the worker's reply."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder, path = Path(name), file.path
        if any(packed.type == PQ2_0 for packed in file.tensors.values()):
            path = folder / "twin.gguf"  # mainline lacks PQ2_0, and Q2_0 holds the same values
            write_converted(file, Q2_0, path)
        reply = call_worker(python, "run", path, {"kept": list(map(len, request["rows"]))} | request, folder)
        return torch.from_numpy(np.load(folder / "logits.npy")), reply
