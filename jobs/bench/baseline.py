"""`--baseline`: finding the cells that became slower than in an earlier run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs.bench.settings import RESULTS
from shared.data.decoding import read_text
from shared.errors import InputError

_SPEEDS = ("prefill_tokens_per_second", "decode_tokens_per_second")
_CONDITIONS = ("model", "hardware", "sinks", "window", "graphs", "prefill_chunk")
_NOISE = 0.05  # beyond the spread of the samples themselves


@dataclass(frozen=True)
class Baseline:
    path: Path
    slowest: dict[tuple[Any, ...], dict[str, float]]  # each cell's slowest sample
    conditions: dict[str, Any]

    def regressions(self, results: list[dict[str, Any]]) -> list[list[Any]]:
        """Cells whose fastest sample is clearly below the earlier run's slowest, or that no longer fit."""
        found = []
        for result in results:
            for speed, before in self.slowest.get(_cell(result), {}).items():
                now = max(result["samples"][speed]) if result["status"] == "ok" else 0.0
                if now < (1 - _NOISE) * before:
                    found.append([*_cell(result), speed, before, now])
        return found

    def shared_cells(self, results: list[dict[str, Any]]) -> int:
        return sum(_cell(result) in self.slowest for result in results)


def _cell(result: dict[str, Any]) -> tuple[Any, ...]:
    return result["variant"], result["prefix_length"], result["batch_size"]


def read_baseline(name: str) -> Baseline:
    path = Path(name).expanduser().resolve()
    path = path / RESULTS if path.is_dir() else path
    try:
        results = [json.loads(line) for line in read_text(path).splitlines() if line.strip()]
        timed = [result for result in results if result["status"] == "ok"]
        slowest = {_cell(each): {speed: float(min(each["samples"][speed])) for speed in _SPEEDS} for each in timed}
        return Baseline(path, slowest, {key: results[0][key] for key in _CONDITIONS})
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"--baseline: {path} is not a bench run's results ({error!r}). Name such a run.") from error
