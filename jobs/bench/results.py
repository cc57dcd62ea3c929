"""Results in the checkpoint, in the output files and in the report, and their comparison with --baseline."""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from jobs.bench.settings import CSV, RESULTS
from shared.errors import InputError
from shared.files import atomic, read_text, write_text
from shared.logs import logger
from shared.run.checkpoints import load_checkpoint, save_checkpoint
from shared.run.identity import path_digests
from shared.run.plots import Plot
from shared.run.report import Check, Figure, Report, Table, human_bytes
from shared.run.run import Run

_SPEEDS = {"prefill_tokens_per_second": "Prefill", "decode_tokens_per_second": "Decode"}
_CONDITIONS = ("model", "hardware", "sinks", "window", "graphs", "prefill_chunk")
_NOISE = 0.05  # beyond the spread of the samples themselves
_CELL = TypeAdapter(tuple[str, int, int])
# No speed is below NaN, so such a sample would hide every regression.
_SAMPLES = TypeAdapter(list[Annotated[float, Field(ge=0, allow_inf_nan=False)]])

Result = dict[str, Any]  # a line of results.jsonl: one variant at one prefix length and batch size


def checkpointed(run: Run, name: str, compute: Callable[[], Any], any_hardware: bool = False) -> Any:
    """Compute and save a result, unless an earlier attempt did so on the same hardware: no table mixes machines."""
    path = run.checkpoint / f"{name}.safetensors"
    _, saved = load_checkpoint(path) or ({}, {})
    if saved and (any_hardware or saved["hardware"] == run.hardware):
        return saved["result"]
    result = compute()
    save_checkpoint(path, {}, result=result, hardware=run.hardware)
    return result


def write_results(results: list[Result], folder: Path) -> dict[str, Path]:
    write_text(folder / RESULTS, "".join(json.dumps(result) + "\n" for result in results))
    # The model's name is the user's text, which a spreadsheet could take for a formula.
    columns = dict.fromkeys(key for result in results for key in result if key not in ("samples", "model"))
    with atomic(folder / CSV) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(results)
    return {name: folder / name for name in (RESULTS, CSV)}


def add_table(report: Report, title: str, columns: list[str], rows: list[list[Any]]) -> None:
    report.tables.append(Table(title, columns, rows))
    logger.info(report.tables[-1].as_text())


def quality_cost(metrics: dict[str, Any], name: str) -> str:
    """What a plan costs, in words. It is that of the healed model, if there is one."""
    variant = f"{name}-healed" if f"{name}-healed" in metrics["quality"] else name
    own, dense, accuracy = metrics["quality"][variant], metrics["quality"]["dense"], metrics["task_accuracy"]
    retrieval = f"{own['pass_keys_found']} pass keys of dense's {dense['pass_keys_found']}"
    if accuracy:
        retrieval = f"{accuracy[variant]:.0%} of the tasks against dense's {accuracy['dense']:.0%}"
    return f"{own['perplexity_change']:+.1%} perplexity, {retrieval}"


def _timing_row(result: Result, metrics: dict[str, Any]) -> list[Any]:
    def speed(phase: str) -> list[str]:
        key = f"{phase}_tokens_per_second"
        speedup = result.get(f"{phase}_speedup_vs_dense")
        return [f"{result[key]:,.1f} ±{result[f'{key}_spread'] / 2:.0%}", f"{speedup:.2f}x" if speedup else ""]

    cell = [result["prefix_length"], result["batch_size"], result["variant"]]
    if result["status"] != "ok":
        return [*cell, result["status"], *[""] * 8]
    sizes = [human_bytes(result[key]) if result[key] else "" for key in ("persistent_kv_bytes", "peak_memory_bytes")]
    limit, is_plan = result.get("decode_limit_vs_dense"), result["variant"] not in ("stock", "dense")
    decode = [result["first_cached_token_ms"], *speed("decode"), f"{limit:.2f}x" if limit else ""]
    return [*cell, *speed("prefill"), *decode, *sizes, quality_cost(metrics, result["variant"]) if is_plan else ""]


def report_timing(report: Report, results: list[Result]) -> None:
    """Add the table and the plots of speed, and check the sizes of the caches."""
    speeds = ["prefill tok/s", "vs dense", "first ms", "decode tok/s", "vs dense", "limit"]
    columns = ["prefix", "batch", "variant", *speeds, "KV", "peak", "cost"]
    rows = [_timing_row(result, report.metrics) for result in results]
    add_table(report, "Speed: medians, with half the range", columns, rows)
    timed = [result for result in results if result["status"] == "ok"]
    for key, title in _SPEEDS.items():
        for batch in sorted({each["batch_size"] for each in timed}):
            series: dict[str, list[tuple[float, float]]] = {}
            for each in timed:
                if each["batch_size"] == batch:
                    series.setdefault(each["variant"], []).append((each["prefix_length"], each[key]))
            report.plots.append(Plot(f"{title} at batch {batch}", "prefix length", "tokens/s", series))
    for name, cell in {each["variant"]: each for each in timed if "kv_share_vs_dense" in each}.items():  # the largest
        size, speed = cell["persistent_kv_bytes"], cell["decode_tokens_per_second"]
        dense = {"dense": size / cell["kv_share_vs_dense"]}, {"dense": speed / cell["decode_speedup_vs_dense"]}
        where = f"at {cell['batch_size']} x {cell['prefix_length']:,} tokens"
        if name not in ("stock", "dense"):
            report.figures.append(Figure(f"KV cache of {name}", size, "bytes", dense[0], where))
            cost = quality_cost(report.metrics, name)
            report.figures.append(Figure(f"decoding speed of {name}", speed, "tokens/s", dense[1], f"{where}; {cost}"))
    report.metrics |= {"results": len(results), "results_out_of_memory": len(results) - len(timed)}
    wrong = sum(each["persistent_kv_bytes"] != each["formula_kv_bytes"] for each in timed if each["variant"] != "stock")
    report.checks.append(Check.at_most("kv_bytes", wrong, 0, "caches whose real storage differs from the formula"))
    report.checks.append(Check.that("timed", bool(timed), f"{len(timed)} of {len(results)} results fit in memory"))


@dataclass(frozen=True)
class Baseline:
    slowest: dict[tuple[Any, ...], dict[str, float]]  # each cell's slowest sample
    conditions: dict[str, Any]

    def regressions(self, results: list[Result]) -> list[list[Any]]:
        """Cells whose fastest sample is clearly below the earlier run's slowest, or that no longer fit."""
        found = []
        for result in results:
            for speed, before in self.slowest.get(_cell(result), {}).items():
                now = max(result["samples"][speed]) if result["status"] == "ok" else 0.0
                if now < (1 - _NOISE) * before:
                    found.append([*_cell(result), speed, before, now])
        return found


def _cell(result: Result) -> tuple[Any, ...]:
    return result["variant"], result["prefix_length"], result["batch_size"]


def _results_file(name: str) -> Path:
    path = Path(name).expanduser().resolve()
    return path / RESULTS if path.is_dir() else path


def baseline_digests(name: str) -> dict[str, str]:
    return path_digests(str(_results_file(name)))


def read_baseline(name: str) -> Baseline:
    path = _results_file(name)
    slowest, conditions = {}, None
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            result = json.loads(line)
            conditions = conditions or {key: result[key] for key in _CONDITIONS}
            if result["status"] == "ok":
                cell = _CELL.validate_python(_cell(result))
                slowest[cell] = {speed: min(_SAMPLES.validate_python(result["samples"][speed])) for speed in _SPEEDS}
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
            raise InputError(
                f"--baseline: {path} is not a bench run's results (line {number}: {problem:.200}). Name such a run."
            ) from error
    if conditions is None:
        raise InputError(f"--baseline: {path} is empty. Name a finished bench run.")
    return Baseline(slowest, conditions)


def compare_with_baseline(report: Report, results: list[Result], baseline: Baseline, must_pass: bool) -> None:
    for key, before in baseline.conditions.items():
        if before != results[0][key]:
            report.notes.append(f"The baseline's {key} was {before}, and this run's is {results[0][key]}.")
    found = baseline.regressions(results)
    compared = sum(_cell(result) in baseline.slowest for result in results)
    report.metrics |= {"regressions": len(found), "compared_with_baseline": compared}
    report.notes.append(f"{len(found)} regressions in the {compared} results that the baseline has too.")
    if found:
        add_table(
            report, "Regressions", ["variant", "prefix", "batch", "figure", "slowest before", "fastest now"], found
        )
    if must_pass:
        detail = f"regressions among {compared} results" if compared else "the baseline has none of these cells"
        report.checks.append(Check.at_most("baseline", len(found) if compared else 1, 0, detail))
