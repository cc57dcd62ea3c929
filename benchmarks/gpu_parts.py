"""The parts of benchmarks/gpu.py. Each takes an empty folder and whether to be tiny, and returns its figures."""

import importlib.util
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from jobs.__main__ import main
from jobs.bench.plan import Plan
from jobs.bench.settings import BenchSettings
from jobs.bench.timing import time_cell
from jobs.qat.training import blocks
from jobs.sft.loss import make_task
from jobs.sft.settings import SftSettings
from shared.config.settings import flag
from shared.data.examples import Example
from shared.model.devices import choose_compute
from shared.model.tiny import save_tiny_model
from shared.training.loop import Trainer

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}
QWEN35_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}
_TINY = QWEN3_8B | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
# The makers' dense bf16 figures, by a part of the device's name.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "MI300X": 1307}
_WARM_UP_STEPS, _TIMED_STEPS, _RANK = 3, 8, 32

Figures = dict[str, Any]


def _clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def _rows(count: int, shortest: int, longest: int) -> list[Example]:
    """A quarter of each is the prompt. The ids are those of the tiny tokenizer."""
    draw = random.Random(0)
    rows = (draw.choices(range(3, 512), k=draw.randint(shortest, longest)) for _ in range(count))
    return [Example.of(ids[: len(ids) // 4], ids[len(ids) // 4 :]) for ids in rows]


def _write_rows(folder: Path, rows: list[Example]) -> Path:
    records = ({"prompt": row.prompt, "answer": row.ids[len(row.prompt) :]} for row in rows)
    (folder / "rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "rows.jsonl"


def _run_job(job: str, out: Path, **settings: Any) -> Figures:
    """The job's report. One whose checks fail on random weights has still taken its time."""
    if main([job, f"--out={out}", *(f"{flag(name)}={value}" for name, value in settings.items())]) not in (0, 3):
        raise RuntimeError(f"{job} did not run; see above")
    return json.loads((out / "report.json").read_text())


def _memory(peak: int, job: str, folder: Path, **settings: Any) -> Figures:
    """The peak of live tensors, beside the dry run's figure, which also counts the GPU's context."""
    estimate = _run_job(job, folder / "dry", dry_run=True, **settings)["metrics"]["memory_bytes"]
    return {"peak_memory_bytes": peak, "estimated_memory_bytes": estimate}


def _random_8b(folder: Path, tiny: bool) -> Any:
    """On the GPU. The folder gets its config alone."""
    config = transformers.AutoConfig.for_model(**(_TINY if tiny else QWEN3_8B))
    config.save_pretrained(folder / "model")
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _lora_problem(folder: Path, tiny: bool) -> tuple[Any, list[Example], int]:
    """The peft model, the rows of all steps, and the rows of one."""
    import peft

    size = 2 if tiny else 32
    rows = _rows(size * (_WARM_UP_STEPS + _TIMED_STEPS), *((8, 32) if tiny else (256, 2048)))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    return peft.get_peft_model(_random_8b(folder, tiny), lora), rows, size


def _training_speed(model: Any, rows: list[Example], seconds: float) -> Figures:
    """Model FLOPs are those that LoRA cannot do without: 4 for a frozen weight, 6 for a trained one, and attention."""
    config, layers = model.config, model.get_decoder().layers
    per_token = sum(each.numel() * (6 if each.requires_grad else 4) for each in layers.parameters())
    per_pair = 6 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    per_target = 4 * config.vocab_size * config.hidden_size
    flops = sum(len(row.ids) * (per_token + per_pair * len(row.ids)) + row.trained_tokens * per_target for row in rows)
    tflops = flops / seconds / 1e12
    peak = next((each for name, each in _PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()), None)
    speed = {"tokens_per_second": sum(len(row.ids) for row in rows) / seconds, "model_tflops": tflops}
    return speed | {"model_flops_utilisation": peak and tflops / peak}


def sft(folder: Path, tiny: bool, tuned: bool = True) -> Figures:
    """LoRA on 8B by sft's own loop."""
    adapted, rows, size = _lora_problem(folder, tiny)
    given: dict[str, Any] = {"lora_rank": _RANK, "batch_size": size, "batch_tokens": 3072, "max_length": 2048}
    memory = _memory(0, "sft", folder, model=folder / "model", data=_write_rows(folder, rows), **given)
    settings, compute, model = SftSettings(**given), choose_compute("cuda", "bf16", tuned), adapted.get_base_model()
    trainer = Trainer(make_task(model, settings, compute), settings, compute)
    steps, times = [rows[start : start + size] for start in range(0, len(rows), size)], [_clock()]
    for number, (step, following) in enumerate(zip(steps, [*steps[1:], []], strict=True), 1):
        trainer.step(step, 1e-4, following)
        if number in (_WARM_UP_STEPS, len(steps)):
            times.append(_clock())
    memory["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
    speed = _training_speed(model, rows[_WARM_UP_STEPS * size :], times[2] - times[1])
    return speed | memory | {"warm_up_seconds": times[1] - times[0]}


def stock_trainer(folder: Path, tiny: bool) -> Figures:
    """The same steps by transformers' Trainer, one row a pass, so that it has no padding."""
    adapted, rows, size = _lora_problem(folder, tiny)
    times = []

    class StepClock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if state.global_step in (_WARM_UP_STEPS, _WARM_UP_STEPS + _TIMED_STEPS):
                times.append(_clock())

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": size, "num_train_epochs": 1}
    others = {"save_strategy": "no", "report_to": "none", "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(str(folder), bf16=True, optim="adamw_torch_fused", **options, **others)
    arguments._n_gpu = 1  # or it would spread over all that it sees
    data = [{"input_ids": row.ids, "labels": [-100] * len(row.prompt) + row.ids[len(row.prompt) :]} for row in rows]
    transformers.Trainer(adapted, arguments, train_dataset=data, callbacks=[StepClock()]).train()
    speed = _training_speed(adapted.get_base_model(), rows[_WARM_UP_STEPS * size :], times[1] - times[0])
    return speed | {"peak_memory_bytes": torch.cuda.max_memory_allocated()}


def qat(folder: Path, tiny: bool) -> Figures:
    """The whole job on four layers of 27B, with an eighth of the vocabulary. Without llama.cpp, it is ternary."""
    sizes: dict[str, Any] = _TINY if tiny else QWEN35_27B | {"num_hidden_layers": 4, "vocab_size": 32768}
    model = save_tiny_model(folder / "model", **sizes, initializer_range=0.02, dtype="bfloat16")
    length = 32 if tiny else 1024
    settings: dict[str, Any] = {"model": model, "data": _write_rows(folder, _rows(200, length, length))}
    settings |= {"batch_tokens": 8 * length, "block_tokens": (16 if tiny else 128) * length}
    settings |= {"sensitivity_tokens": (8 if tiny else 32) * length, "built_in_share": 0, "other_rows": 0, "samples": 0}
    settings |= (
        {"bits": 6 if tiny else 5} if importlib.util.find_spec("llama_cpp") else {"layers": "all", "llama_cpp": False}
    )
    layers, train_block = [], blocks._train_block

    def timed(*arguments: Any) -> Any:
        start, result = _clock(), train_block(*arguments)
        layers.append(_clock() - start)
        return result

    with patch.object(blocks, "_train_block", timed):
        report = _run_job("qat", folder / "run", **settings)
    figures = {"seconds_a_layer": statistics.fmean(layers), "layer_seconds": layers, "status": report["status"]}
    figures |= {"job_seconds": report["metrics"]["seconds"], "bits": report["settings"]["bits"] or "ternary"}
    figures["job_tuned"] = report["metrics"]["tuned"]
    return figures | _memory(torch.cuda.max_memory_allocated(), "qat", folder, **settings)


def bench(folder: Path, tiny: bool) -> Figures:
    """Prefill and decoding of 8B at 32k tokens: stock transformers, the dense cache, and a random plan of Q25."""
    model, prefix, batch, steps = _random_8b(folder, tiny).eval(), *((160, 1, 4) if tiny else (32768, 8, 64))
    given: dict[str, Any] = {"prefix_lengths": prefix, "batch_sizes": batch, "decode_steps": steps, "repeats": 2}
    given["prefill_chunk"] = 4096
    memory = _memory(0, "bench", folder, model=folder / "model", **given)
    choose_compute("cuda", "bf16")
    scores = torch.rand(model.config.num_hidden_layers, model.config.num_key_value_heads)
    plans = {"dense": Plan.dense(model.config, 4, 256), "q25": Plan.dense(model.config, 4, 256).keeping(0.25, scores)}
    ids = torch.randint(model.config.vocab_size, (batch, prefix + steps), device=model.device)
    settings = BenchSettings.model_validate(given | {"prefix_lengths": [prefix], "batch_sizes": [batch]})
    results = {each["variant"]: each for each in time_cell(model, plans, ids, settings)}
    memory["peak_memory_bytes"] = results["dense"].get("peak_memory_bytes")
    return {"decode_speedup_vs_dense": results["q25"].get("decode_speedup_vs_dense"), **memory, **results}


PARTS: dict[str, Callable[[Path, bool], Figures]] = {
    "sft": sft,
    "sft-plain": partial(sft, tuned=False),
    "trainer": stock_trainer,
    "qat": qat,
    "bench": bench,
}
