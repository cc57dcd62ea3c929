"""Decoding one prompt at a time in SGLang, vLLM or llama.cpp: plainly, by prompt lookup, or with a drafter."""

import json
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gguf import GGMLQuantizationType

from jobs.draft.replies import read_reply
from jobs.draft.settings import DraftSettings
from shared.engines.client import Client, connect
from shared.engines.server import start_engine
from shared.errors import OutsideError
from shared.job import Job
from shared.model.devices import available_memory
from shared.model.loading import ModelSource
from shared.model.weights import sglang_untying

TITLES = {"sglang": "SGLang", "vllm": "vLLM", "llama.cpp": "llama.cpp"}
_SERVER_BYTES = {"cpu": 4e9, "cuda": 6e9}  # beside its weights: graphs, a small cache and its own processes


class Method(NamedTuple):
    kind: Literal["plain", "lookup", "drafter"]
    size: int = 0  # draft tokens
    match: int = 0  # the tokens that llama.cpp's lookup matches

    def __str__(self) -> str:
        name = {"plain": "plain decoding", "lookup": "prompt lookup", "drafter": "the drafter"}[self.kind]
        return name + f", {self.size} draft tokens" * bool(self.size) + f" after {self.match}" * bool(self.match)


PLAIN = Method("plain")


@dataclass(frozen=True)
class Served:
    answer: list[int]
    rounds: int  # passes of the target after the prompt's
    seconds: float
    # Where an engine tells: each round's anchor by its position, its draft tokens, and their logits.
    drafts: list[tuple[int, list[int], list[float]]] = field(default_factory=list)


Decoders = dict[Method, Callable[[list[int], int], Served]]  # each takes a prompt and the most tokens to write


class EngineError(Exception):
    """llama.cpp does not run these files."""


def speculation_flags(engine: str, method: Method, drafter: Path) -> list[str]:
    """SGLang counts the whole block, and the others the draft tokens."""
    if method == PLAIN:
        return []
    if engine == "vllm":
        lookup = {"method": "ngram", "prompt_lookup_max": 4, "prompt_lookup_min": 2}
        config = lookup if method.kind == "lookup" else {"method": "dflash", "model": str(drafter)}
        return ["--speculative-config", json.dumps(config | {"num_speculative_tokens": method.size})]
    if engine == "sglang":
        algorithm = ["NGRAM"] if method.kind == "lookup" else ["DFLASH", "--speculative-draft-model-path", str(drafter)]
        return ["--speculative-algorithm", *algorithm, "--speculative-num-draft-tokens", str(method.size + 1)]
    if method.kind == "lookup":
        sizes = ["--spec-ngram-simple-size-n", str(method.match), "--spec-ngram-simple-size-m", str(method.size)]
        return ["--spec-type", "ngram-simple", *sizes]
    return ["-md", str(drafter), "--spec-type", "draft-dflash", "--spec-draft-n-max", str(method.size)]


def target_flags(engine: str, source: ModelSource, settings: DraftSettings) -> list[str]:
    spread = ["--tp-size" if engine == "sglang" else "--tensor-parallel-size", str(settings.tp)] * (settings.tp > 1)
    return spread + (sglang_untying(source, settings.trust_remote_code) if engine == "sglang" else [])


def command(
    engine: str, method: Method, target: str, drafter: Path, source: ModelSource, settings: DraftSettings
) -> str:
    """What a user runs. `target` and `drafter` are GGUF files for llama.cpp."""
    if engine == "llama.cpp":
        return shlex.join(["llama-server", "-m", target, *speculation_flags(engine, method, drafter)])
    words = [engine, "serve", *["--model-path"] * (engine == "sglang"), target, "--host", "127.0.0.1"]
    words += ["--trust-remote-code"] * settings.trust_remote_code
    return shlex.join([*words, *target_flags(engine, source, settings), *speculation_flags(engine, method, drafter)])


def _ask_sglang(client: Client, stop_ids: list[int], prompt: list[int], room: int) -> Served:
    sampling = {"temperature": 0, "repetition_penalty": 1.0, "max_new_tokens": room, "stop_token_ids": stop_ids}
    began = time.perf_counter()
    reply = client.post("/generate", {"input_ids": prompt, "sampling_params": sampling})
    seconds, answer = time.perf_counter() - began, _until_stop(read_reply(reply, client.url).ids, stop_ids)
    return Served(answer, reply["meta_info"].get("spec_verify_ct", len(answer) - 1), seconds)


def _vllm_drafts(client: Client) -> int:
    counts = re.findall(r"^vllm:spec_decode_num_drafts_total\S* (\S+)$", client.get("/metrics"), re.MULTILINE)
    return round(sum(map(float, counts)))


def _ask_vllm(client: Client, stop_ids: list[int], prompt: list[int], room: int) -> Served:
    request = {"prompt": prompt, "temperature": 0, "repetition_penalty": 1.0, "max_tokens": room}
    before, began = _vllm_drafts(client), time.perf_counter()
    reply = client.post("/v1/completions", request | {"stop_token_ids": stop_ids, "return_token_ids": True})
    seconds = time.perf_counter() - began
    return Served(_until_stop(read_reply(reply, client.url).ids, stop_ids), _vllm_drafts(client) - before, seconds)


def _until_stop(ids: list[int], stop_ids: list[int]) -> list[int]:
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in stop_ids), None)]


def in_servers(
    engine: str,
    methods: list[Method],
    drafter: Path,
    context: int,
    weight_bytes: float,
    job: Job[DraftSettings],
    log: Path,
) -> Iterator[Decoders]:
    """Yield the methods in groups that run at the same time. Each method is a server, so a large target's are single.

    Plain decoding, if it is among them, comes first, and stays up beside the others where there is room.
    """
    settings, device = job.settings, job.compute.device
    room = available_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
    at_once = min(
        len(methods), max(1, int(0.9 * room // (1.2 * weight_bytes / settings.tp + _SERVER_BYTES[device.type])))
    )
    # Without a cache of prefixes, a prompt costs each method the same.
    if engine == "vllm":
        flags = ["--no-enable-prefix-caching", "--max-num-seqs", "4", "--max-model-len", str(context)]
        if device.type == "cuda":
            share = 0.9 * room / at_once / torch.cuda.get_device_properties(device).total_memory
            flags += ["--gpu-memory-utilization", f"{share:.3f}"]
    else:
        flags = ["--disable-radix-cache", "--max-running-requests", "4", "--max-total-tokens", str(4 * context)]
    flags += ["--dtype", "float32"] * (settings.dtype == "fp32") + target_flags(engine, job.source, settings)

    def start(method: Method, stack: ExitStack) -> Decoders:
        own = settings.model_copy(update={"engine_args": settings.serve_args})
        arguments = flags + speculation_flags(engine, method, drafter)
        server = stack.enter_context(start_engine(engine, job.source, str(device), own, log, arguments))
        ask = _ask_vllm if engine == "vllm" else _ask_sglang
        return {method: partial(ask, connect(settings, server.url, server.key_file), job.source.stop_ids)}

    with ExitStack() as lasting:
        plain = start(PLAIN, lasting) if PLAIN in methods and at_once > 1 else {}
        others, size = [method for method in methods if method not in plain], at_once - len(plain)
        for first in range(0, len(others), size):
            with ExitStack() as stack:
                started = [start(method, stack) for method in others[first : first + size]]
                yield plain | {method: ask for each in started for method, ask in each.items()}


@contextmanager
def in_llama_cpp(
    python: Path,
    files: list[Path],
    methods: list[Method],
    context: int,
    is_exact: bool,
    job: Job[DraftSettings],
    log: Path,
) -> Iterator[tuple[Decoders, bool]]:
    """Yield all methods on the target's and the drafter's `files`, and whether they run on a GPU."""
    on_gpu = job.compute.device.type == "cuda" and job.settings.serve_on != "cpu"
    cache_type = GGMLQuantizationType.F32 if is_exact else GGMLQuantizationType.F16
    options = torch.get_num_threads(), -on_gpu, context, cache_type.value, max(method.size for method in methods)
    words = list(map(str, [python, "-P", Path(__file__).with_name("llama_cpp_worker.py"), *files, *options]))
    with log.open("wb") as errors:
        # It ends when its stdin closes, so it does not outlive a job that is killed.
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        worker: Any = subprocess.Popen(words, **pipes, text=True, start_new_session=True)

    def reply() -> Any:
        if line := worker.stdout.readline():
            return json.loads(line)
        if worker.wait() == -9:
            raise OutsideError("llama.cpp ran out of memory. Give the job more, or a smaller --target-gguf.")
        lines = log.read_text(errors="replace").splitlines()
        cause = next((line for line in lines if re.search("(?i)error|assert|failed to", line)), "".join(lines[-1:]))
        raise EngineError(f"{cause.strip():.200}")

    def ask(method: Method, prompt: list[int], room: int) -> Served:
        request = {"method": method.kind, "size": method.size, "match": method.match, "prompt": prompt, "room": room}
        with suppress(BrokenPipeError):
            print(json.dumps(request | {"stop_ids": job.source.stop_ids}), file=worker.stdin, flush=True)
        return Served(**reply())

    try:
        yield {method: partial(ask, method) for method in methods}, reply()["has_gpu"] and on_gpu
    finally:
        worker.kill()
        worker.communicate()
