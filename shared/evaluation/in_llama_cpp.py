"""A GGUF file as a tokenizer and a runtime. Its template, its ids and its stops all come from the file."""

import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

from shared.data.rows import Row
from shared.data.template import Template, TemplateOptions
from shared.errors import InputError, OutsideError
from shared.evaluation.local import Encoded, LocalModel
from shared.files import temporary_folder

_TEMPLATE = "tokenizer.chat_template"


class LlamaCppRuntime:
    name = "llama.cpp"

    def __init__(self, worker: "subprocess.Popen[str]", path: Path, scratch: Path) -> None:
        self._worker, self._path, self._scratch = worker, path, scratch

    def call(self, task: str, **arguments: Any) -> Iterator[Any]:
        """Yield the values of a task of llama_cpp_worker.py. Exhaust them before the next call."""
        assert self._worker.stdin and self._worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps({"task": task, **arguments}), file=self._worker.stdin, flush=True)
        while line := self._worker.stdout.readline():
            if line == "null\n":
                return
            yield json.loads(line)
        if self._worker.wait() == -9:
            raise OutsideError("llama.cpp ran out of memory. Give the job more, or lower --batch-size.")
        lines = (self._scratch / "log").read_text(errors="replace").splitlines()
        cause = next((line for line in lines if re.search("(?i)error|assert|failed to", line)), "".join(lines[-1:]))
        raise InputError(
            f"llama.cpp does not run {self._path}: {cause.strip():.300}. Copy the file again; if it is PQ2_0, "
            "convert it with `strop qat --convert --format q2_0`."
        )

    def generate(self, prompts: list[list[int]], room: int, stop_ids: list[int]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        for step in self.call("generate", prompts=prompts, room=room, stop_ids=stop_ids, temperature=0):
            for sequence, token in step:
                answers[sequence].append(token)
        return answers

    def stream(self, prompt: list[int], room: int, stop_ids: list[int], temperature: float) -> Iterator[int]:
        steps = self.call("generate", prompts=[prompt], room=room, stop_ids=stop_ids, temperature=temperature)
        return (token for [(_, token)] in steps)

    def score(self, rows: list[Encoded], kept: list[int]) -> list[tuple[float, Tensor]]:
        (prompts, answers), file = zip(*rows, strict=True), self._scratch / "logprobs.npy"
        [losses] = self.call("score", prompts=prompts, answers=answers, kept=kept, file=str(file))
        return list(zip(losses, torch.from_numpy(np.load(file)).split(kept), strict=True))


class GgufTokenizer:
    def __init__(self, runtime: LlamaCppRuntime, described: dict[str, Any], options: TemplateOptions) -> None:
        self._runtime, self._pieces = runtime, [piece.encode("latin-1") for piece in described["pieces"]]
        self._bos = [described["bos"]] * described["adds_bos"]
        metadata = described["metadata"]
        templates = {
            key.removeprefix(_TEMPLATE).lstrip(".") or "default": source
            for key, source in metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATE}.")
        }
        # A template is rendered by a tokenizer, which needs to know only the special tokens for that.
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        backend.add_special_tokens([self.decode([token]) for token in described["specials"]])
        ends = {f"{end}_token": self.decode([described[end]]) for end in ("bos", "eos") if described[end] >= 0}
        renderer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends)
        renderer.chat_template = templates if len(templates) > 1 else templates.get("default")
        self.template = Template(renderer, options)

    def encode(self, text: str, is_start: bool = True) -> list[int]:
        """As llama-server does, with one BOS where the file asks for it."""
        [ids] = self._runtime.call("tokenize", text=text)
        return [*self._bos, *ids] if is_start and ids[:1] != self._bos else ids

    def prompt(self, row: Row) -> list[int]:
        return self.encode(self.template.prompt(row.messages or [], row.tools, row.template_kwargs))

    def turn(self, row: Row) -> Encoded:
        return self.pair(*self.template.last_turn(row.messages or [], row.tools, row.template_kwargs))

    def pair(self, prompt: str, answer: str) -> Encoded:
        ids, joint = self.encode(prompt), self.encode(prompt + answer)
        return Encoded(ids, joint[len(ids) :] if joint[: len(ids)] == ids else self.encode(answer, is_start=False))

    def decode(self, ids: list[int]) -> str:
        return b"".join(self._pieces[token] for token in ids).decode(errors="replace")


@contextmanager
def in_llama_cpp(
    python: Path, path: Path, options: TemplateOptions, on_gpu: bool = False
) -> Iterator[tuple[LocalModel, bool]]:
    """Yield the file as a model, and whether llama.cpp runs it on a GPU. `python` is one that has llama.cpp."""
    script, threads = Path(__file__).with_name("llama_cpp_worker.py"), torch.get_num_threads()
    command = list(map(str, [python, "-P", script, path, threads, -1 if on_gpu else 0]))
    with temporary_folder() as scratch, (scratch / "log").open("wb") as log:
        # It ends when its stdin closes, so it does not outlive a job that is killed.
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        worker = subprocess.Popen(command, **pipes, text=True, start_new_session=True)
        try:
            runtime = LlamaCppRuntime(worker, path, scratch)
            [described] = runtime.call("describe")
            if described["metadata"].get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
                raise InputError(f"{path} has no tokenizer, so it takes no text. Make it from a model that has one.")
            tokenizer, stops = GgufTokenizer(runtime, described, options), described["stop_ids"]
            model = LocalModel(str(path), tokenizer, stops, described["context"], lambda: nullcontext(runtime))
            model.weight_bytes = path.stat().st_size
            yield model, on_gpu and described["has_gpu"]
        finally:
            worker.kill()
            worker.communicate()
