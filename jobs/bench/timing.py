"""Timing prefill and decode. In each cell, a prefix length and a batch size, the variants take turns on one batch."""

import gc
import itertools
import statistics
import time
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from jobs.bench.attention import use_split_attention
from jobs.bench.cache import SplitDecoder, storage_bytes
from jobs.bench.data import Data
from jobs.bench.model import ModelLoader, head_dim
from jobs.bench.plan import Plan
from jobs.bench.results import Result, checkpointed
from jobs.bench.settings import BenchSettings
from shared.errors import is_out_of_memory
from shared.logs import logger
from shared.model.devices import available_memory, keeping_freed_memory, return_freed_memory
from shared.model.generation import laid_out_for_decoding
from shared.run.run import Run

_TIMED = ("prefill_seconds", "prefill_tokens_per_second", "first_cached_token_ms", "decode_tokens_per_second")
_RATIOS = {
    "prefill_speedup": "prefill_tokens_per_second",
    "decode_speedup": "decode_tokens_per_second",
    "kv_share": "persistent_kv_bytes",
}


class _StockDecoder:
    """transformers as it comes: SDPA and a cache that grows."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config)

    @torch.no_grad()
    def prefill(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, past_key_values=self.cache, use_cache=True, logits_to_keep=1).logits[:, -1]

    step = prefill

    def kv_bytes(self) -> int:
        return storage_bytes(
            [each for layer in self.cache.layers if hasattr(layer, "keys") for each in (layer.keys, layer.values)]
        )


def prefill_bytes(config: Any, batch: int, tokens: int, itemsize: int) -> int:
    """About what one layer's activations take."""
    return int(itemsize * batch * tokens * (3 * config.intermediate_size + 6 * config.hidden_size))


def step_weight_bytes(model: Any, batch: int) -> float:
    """The bytes of weights that a decode step reads: the head, and the layers with their likely experts."""
    total = float(model.lm_head.weight.nbytes)
    for name, weight in model.model.layers.named_parameters():
        unused = (1 - model.config.num_experts_per_tok / len(weight)) ** batch if ".experts." in name else 0
        total += (1 - unused) * weight.nbytes
    return total


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _reset_peak(device: torch.device) -> None:
    """Free what the last run left, so that it does not count against the next."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    return_freed_memory()
    with suppress(OSError):  # only Linux has it
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return None


def _run_once(model: Any, plan: Plan | None, ids: Tensor, prefix: int, chunk_size: int | None, graph: bool) -> Result:
    """Prefill `prefix` tokens of `ids` [batch, length] and decode the rest; without a plan, by stock transformers."""
    batch, length = ids.shape
    device = ids.device
    chunks = ids[:, :prefix].split(chunk_size or prefix, 1)
    use_split_attention(model, plan is not None)
    _reset_peak(device)
    decoder = _StockDecoder(model) if plan is None else SplitDecoder(model, plan, batch, length, graph)
    if isinstance(decoder, SplitDecoder) and decoder.graph:
        # Capture empties torch's pool of GPU memory, which this fills again, as warm-up did for stock.
        decoder.prefill(chunks[0])
        decoder.seen = 0
    start = _clock(device)
    for chunk in chunks:
        decoder.prefill(chunk)
    prefilled = _clock(device)
    decoder.step(ids[:, prefix, None])
    first = _clock(device)
    for position in range(prefix + 1, length):
        decoder.step(ids[:, position, None])
    end = _clock(device)
    return {
        "prefill_seconds": prefilled - start,
        "prefill_tokens_per_second": batch * prefix / (prefilled - start),
        "first_cached_token_ms": 1000 * (first - prefilled),
        "decode_tokens_per_second": batch * (length - prefix - 1) / (end - first),
        "persistent_kv_bytes": decoder.kv_bytes(),
        "peak_memory_bytes": _peak_bytes(device),
    }


def time_cell(model: Any, plans: dict[str, Plan], ids: Tensor, settings: BenchSettings) -> list[Result]:
    """Time stock and each of `plans` on `ids` [batch, prefix + decode steps]."""
    batch, length = ids.shape
    prefix = length - settings.decode_steps
    variants = {"stock": None, **plans}
    formula = {
        name: (plan or plans["dense"]).kv_bytes(batch, length, head_dim(model.config), model.dtype)
        for name, plan in variants.items()
    }
    # Linux grants more memory than it has, and then kills the process instead of raising an error.
    room = available_memory() if ids.device.type == "cpu" else torch.inf
    room -= prefill_bytes(model.config, batch, min(length, settings.prefill_chunk or length), model.dtype.itemsize)
    runs: dict[str, list[Result]] = {name: [] for name in variants if formula[name] < room}
    for turn in range(settings.warmup + settings.repeats):
        order = deque(runs)
        order.rotate(-turn)  # each variant goes first in turn
        for name in order:
            try:
                with keeping_freed_memory(ids.device):  # as torch does on a GPU
                    timed = _run_once(model, variants[name], ids, prefix, settings.prefill_chunk, settings.graphs)
                runs[name].append(timed)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                del runs[name]

    cell = {"prefix_length": prefix, "batch_size": batch, "decode_steps": settings.decode_steps}
    results = {}
    for name in variants:
        summary = _summary(runs[name][settings.warmup :]) if name in runs else {"status": "out of memory"}
        results[name] = {"format": 1, "variant": name, **cell, **summary, "formula_kv_bytes": formula[name]}
    for name, other in itertools.product(runs, runs.keys() & {"dense", "stock"}):
        for ratio, key in _RATIOS.items():
            results[name][f"{ratio}_vs_{other}"] = results[name][key] / results[other][key]
    weights = step_weight_bytes(model, batch)
    for name in runs.keys() & plans.keys():
        results[name]["decode_limit_vs_dense"] = (weights + formula["dense"]) / (weights + formula[name])
    return list(results.values())


def _summary(runs: list[Result]) -> Result:
    samples = {key: [run[key] for run in runs] for key in _TIMED}
    medians = {key: statistics.median(values) for key, values in samples.items()}
    spreads = {f"{key}_spread": (max(values) - min(values)) / medians[key] for key, values in samples.items()}
    sizes = {key: max(run[key] or 0 for run in runs) or None for key in ("persistent_kv_bytes", "peak_memory_bytes")}
    return {"status": "ok", **medians, **sizes, **spreads, "samples": samples}


def sweep(plans: dict[str, Plan], settings: BenchSettings, models: ModelLoader, data: Data, run: Run) -> list[Result]:
    """The results of every cell. Each is logged and checkpointed as soon as it is timed."""
    conditions = {"model": data.source.name, "hardware": run.hardware, "graphs": settings.graphs}
    conditions |= {"sinks": data.dense.sinks, "window": data.dense.window, "prefill_chunk": settings.prefill_chunk}
    results: list[Result] = []

    def measure(prefix: int, batch: int) -> list[Result]:
        logger.info(f"Timing prefix {prefix} at batch {batch}")
        model = models.load()
        ids = data.batch(batch, prefix + settings.decode_steps).to(model.device)
        with laid_out_for_decoding(model):
            timed = [result | conditions for result in time_cell(model, plans, ids, settings)]
        run.log("cell", len(results), results=timed)
        return timed

    for prefix, batch in itertools.product(settings.prefix_lengths, settings.batch_sizes):
        results += checkpointed(run, f"cell-{prefix}-{batch}", partial(measure, prefix, batch))
    return results
