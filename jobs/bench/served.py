"""Plans of whole layers, which stock vLLM serves: the config that declares them, and the check `served`."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs.bench.attention import hidden_states, uncached_attention, use_split_attention
from jobs.bench.data import Data
from jobs.bench.model import ModelLoader
from jobs.bench.plan import Plan
from jobs.bench.settings import LOG, BenchSettings
from shared.engines.client import connect
from shared.engines.install import find_python, require_python
from shared.engines.server import start_engine
from shared.engines.settings import EngineSettings
from shared.errors import InputError
from shared.files import read_json_or_empty, write_json
from shared.job import Job
from shared.model.losses import token_losses
from shared.run.report import Check, Figure, Report
from shared.run.run import Run

# A windowed layer holds a chunk of prefill beside its window, so smaller chunks leave more of the cache.
_CHUNK_TOKENS = {"cpu": 512, "cuda": 2048}
_MOST_GAP = {"fp32": 2e-3, "bf16": 0.1}
_MOST_TOKENS = 4000  # of the row that is compared


def check_servable(job: Job[BenchSettings]) -> None:
    """Refuse a model whose windows vLLM or transformers would ignore, and a machine without vLLM."""
    config, settings = job.source.config, job.settings
    has_biases = getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False)
    if config.model_type not in ("llama", "mistral") or has_biases:
        raise InputError(
            "Only for Llama and Mistral without biases do both vLLM and transformers take a window for single layers, "
            f"and --model is a {config.model_type}{' with biases' * has_biases}. Leave out --granularity layer."
        )
    if settings.engines_to_start():
        require_python("vllm", job.compute.device.type == "cuda")


def declare_windows(folder: Path, plan: Plan) -> None:
    """Put the plan in config.json. A Llama becomes a Mistral, since transformers' Llama would ignore the windows."""
    kinds = ["full_attention" if is_global.all() else "sliding_attention" for is_global in plan.is_global]
    names = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    config = read_json_or_empty(folder / "config.json") | names | {"layer_types": kinds, "sliding_window": plan.window}
    write_json(folder / "config.json", config)


@torch.no_grad()
def _own_logprobs(model: Any, plan: Plan, row: list[int]) -> Tensor:
    """Of each token after the first."""
    use_split_attention(model)
    ids = torch.tensor(row, device=model.device)
    hidden = hidden_states(model, ids[None], uncached_attention(plan, model.device))[0]
    return -token_losses(hidden[:-1], model.lm_head.weight, ids[1:]).cpu()


def _flags(job: Job[BenchSettings]) -> list[str]:
    return ["--max-num-batched-tokens", str(_CHUNK_TOKENS[job.compute.device.type])]


def _in_vllm(folder: Path, row: list[int], precision: str, job: Job[BenchSettings], log: Path) -> tuple[Tensor, int]:
    """vLLM's log-probabilities of each token after the first, and the tokens that its KV cache has room for."""
    given, start = job.settings, log.stat().st_size if log.exists() else 0
    settings = EngineSettings.model_construct(engine_args=given.engine_args, trust_remote_code=given.trust_remote_code)
    flags = [*_flags(job), "--dtype", "float32" if precision == "fp32" else "bfloat16"]
    with start_engine(
        "vllm", replace(job.source, folder=folder), str(job.compute.device), settings, log, flags
    ) as server:
        request = {"prompt": row, "max_tokens": 1, "prompt_logprobs": 0}
        scores = connect(settings, server.url, server.key_file).post("/v1/completions", request)["choices"][0]
    logprobs = [each[str(token)]["logprob"] for each, token in zip(scores["prompt_logprobs"][1:], row[1:], strict=True)]
    said = re.findall(rb"KV cache size: ([\d,]+) tokens", log.read_bytes()[start:])
    return torch.tensor(logprobs), int(said[-1].replace(b",", b"")) if said else 0


def verify_served(
    report: Report,
    folders: dict[str, tuple[Plan, Path]],
    job: Job[BenchSettings],
    models: ModelLoader,
    data: Data,
    run: Run,
) -> set[str]:
    """Have vLLM serve each folder, compare it past the window, and read its KV capacity. Returns what fails."""
    if not find_python("vllm", job.compute.device.type == "cuda"):
        report.checks.append(Check("served", "skipped", "vLLM is not installed, and --smoke does without"))
        return set()
    checks = {}
    [row] = data.rows(data.held_out, 1, min(data.length - 1, _MOST_TOKENS))
    precision, log = "fp32" if job.compute.dtype == torch.float32 else "bf16", run.log_file(LOG)
    models.unload()
    _, dense_capacity = _in_vllm(job.source.folder, row[:2], precision, job, log)
    for name, (plan, folder) in folders.items():
        own = [_own_logprobs(models.load(folder), each, row) for each in (plan, data.dense)]
        models.unload()
        served, capacity = _in_vllm(folder, row, precision, job, log)
        gap, gap_to_unwindowed = ((served - each)[plan.window :].abs().mean().item() for each in own)
        report.metrics.setdefault("served", {})[name] = {
            "logprob_gap": gap,
            "logprob_gap_to_unwindowed": gap_to_unwindowed,
            "kv_capacity_tokens": capacity or None,
            "dense_kv_capacity_tokens": dense_capacity or None,
        }
        # Where the windows change little, an engine that ignored them would be within the usual limit.
        detail = f"mean gap to vLLM's log-probabilities past the window, for {name}"
        checks[name] = Check.at_most("served", gap, min(_MOST_GAP[precision], gap_to_unwindowed), detail)
        if capacity and dense_capacity:
            label, detail = f"KV capacity of {name} in vLLM", "in requests of its longest context"
            report.figures.append(Figure(label, capacity, "tokens", {"dense": dense_capacity}, detail))
    report.checks.append(max(checks.values(), key=lambda check: (check.status == "failed", check.value)))
    return {name for name, check in checks.items() if check.status == "failed"}


def serving_command(folder: Path, job: Job[BenchSettings]) -> str:
    return shlex.join(["vllm", "serve", str(folder), "--host", "127.0.0.1", *_flags(job)])
