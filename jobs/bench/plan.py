"""Which KV heads keep the whole context, and the files that say so: plan files and DuoAttention's patterns."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from torch import Tensor

from jobs.bench.model import native_windows
from shared.errors import InputError
from shared.files import file_digests, read_text, write_json

_PATTERN = "full_attention_heads.tsv"


@dataclass(frozen=True, eq=False)
class Plan:
    """A local head's query i sees key j when j <= i, and j < sinks or i - j < window."""

    is_global: Tensor  # [layers, KV heads]
    sinks: int
    window: int
    native: Mapping[int, int] = field(default_factory=dict)  # as `native_windows` gives; none of these is global

    @classmethod
    def dense(cls, config: Any, sinks: int, window: int) -> "Plan":
        """The model as it is."""
        heads = torch.ones(config.num_hidden_layers, config.num_key_value_heads, dtype=torch.bool)
        plan = cls(heads, sinks, window, native_windows(config))
        return plan.with_heads(heads[plan.layers])

    @property
    def layers(self) -> list[int]:
        """Those with full attention, which are the ones that a plan changes."""
        return [layer for layer in range(len(self.is_global)) if layer not in self.native]

    @property
    def is_dense(self) -> bool:
        return bool(self.is_global[self.layers].all())

    @property
    def windowed_layers(self) -> list[int]:
        return [layer for layer in self.layers if not self.is_global[layer].all()]

    def with_heads(self, flags: Tensor) -> "Plan":
        """`flags` is [`layers`, KV heads], or [`layers`, 1] for whole layers."""
        is_global = torch.zeros_like(self.is_global)
        is_global[self.layers] = flags
        return replace(self, is_global=is_global)

    def keeping(self, share: float, scores: Tensor, whole_layers: bool = False) -> "Plan":
        """Keep the best `share` of the heads global, by `scores` [layers, KV heads]. Ties go to the earlier head."""
        scores = scores[self.layers].sum(1, keepdim=True) if whole_layers else scores[self.layers]
        local = math.floor(round((1 - share) * scores.numel(), 6) + 0.5)
        rank = scores.flatten().argsort(descending=True, stable=True).argsort()
        return self.with_heads(rank.view_as(scores) < scores.numel() - local)

    def shuffled(self, seed: int, whole_layers: bool = False) -> "Plan":
        flags = self.is_global[self.layers, : 1 if whole_layers else None]
        order = torch.randperm(flags.numel(), generator=torch.Generator().manual_seed(seed))
        return self.with_heads(flags.flatten()[order].view_as(flags))

    def ring(self, layer: int, capacity: int) -> tuple[int, int]:
        """The sinks and the window of a layer's local heads, in a row of `capacity` tokens."""
        return (0, min(self.native[layer], capacity)) if layer in self.native else (self.sinks, self.window)

    def slots(self, capacity: int) -> int:
        """The keys that all heads together cache for a row of `capacity` tokens."""
        local = (
            count * sum(self.ring(layer, capacity)) for layer, count in enumerate((~self.is_global).sum(1).tolist())
        )
        return int(self.is_global.sum()) * capacity + sum(local)

    def kv_bytes(self, batch: int, capacity: int, head_dim: int, dtype: torch.dtype) -> int:
        return 2 * batch * head_dim * dtype.itemsize * self.slots(capacity)

    def write(self, path: Path, share: float) -> Path:
        heads = [row.nonzero()[:, 0].tolist() for row in self.is_global]
        sizes = {"share": share, "sinks": self.sinks, "window": self.window, "kv_heads": self.is_global.shape[1]}
        write_json(path, {"format": 1, **sizes, "global_heads": heads})
        return path


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give the numbers of the global heads, not true or false for each")
    return value


class _PlanFile(BaseModel):
    format: Literal[1]
    share: float | None = Field(None, ge=0, le=1)
    sinks: int = Field(ge=0)
    window: int = Field(ge=1)
    kv_heads: int
    global_heads: list[list[Annotated[int, BeforeValidator(_no_flag), Field(ge=0)]]]


class _PatternConfig(BaseModel):
    sink_size: int = Field(ge=0)
    recent_size: int = Field(ge=1)


@dataclass(frozen=True)
class Ranking:
    """What `--plan` gives. A plan file also fixes the share."""

    scores: Tensor  # [layers, KV heads]
    sinks: int
    window: int
    share: float | None


def _plan_files(name: str | Path) -> list[Path]:
    """A DuoAttention pattern and its config, or one plan file."""
    path = Path(name).expanduser().resolve()
    folder = path.parent if path.name == _PATTERN else path
    if (folder / _PATTERN).is_file():
        return [folder / _PATTERN, folder / "config.json"]
    return [path / "plan.json" if path.is_dir() else path]


def plan_digests(name: str) -> dict[str, str]:
    return file_digests(file for file in _plan_files(name) if file.is_file())


def read_ranking(name: str | Path, config: Any) -> Ranking:
    path, *pattern_config = _plan_files(name)
    if pattern_config:
        sizes = _parse(_PatternConfig, *pattern_config)
        rows = _pattern_rows(path)
        for row in rows or [[]]:
            _check_shape(name, len(rows), len(row), config)
        return Ranking(torch.tensor(rows).clamp(0, 1), sizes.sink_size, sizes.recent_size, None)
    stored = _parse(_PlanFile, path)
    _check_shape(name, len(stored.global_heads), stored.kv_heads, config)
    if any(head >= stored.kv_heads for heads in stored.global_heads for head in heads):
        raise InputError(f"{path} names a head beyond {stored.kv_heads - 1}. Heads count from 0 within their layer.")
    if any(len(heads) == stored.kv_heads > len(set(heads)) and max(heads) <= 1 for heads in stored.global_heads):
        raise InputError(f"{path} has a 0 or 1 for each head. In global_heads, list the numbers of the global ones.")
    flags = torch.tensor([[float(head in heads) for head in range(stored.kv_heads)] for heads in stored.global_heads])
    # The stored share gives the plan its name, unless heads were added or removed since.
    share, dense = stored.share, Plan.dense(config, 0, 1)
    planned = flags[dense.layers]
    if share is None or dense.keeping(share, flags).is_global.sum() != planned.sum():
        share = int(planned.sum()) / max(1, planned.numel())
    return Ranking(flags, stored.sinks, stored.window, share)


def _parse(kind: Any, path: Path) -> Any:
    try:
        return kind.model_validate(json.loads(read_text(path)))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        message = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{path}: {where}: {message}. Mend it, or write the plan again.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Name a plan file or a DuoAttention folder.") from error


def _pattern_rows(path: Path) -> list[list[float]]:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            rows.append([float(cell.strip('"')) for cell in line.split()])
            if not all(map(math.isfinite, rows[-1])):
                raise ValueError("a score is not finite")
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}. Give one number a KV head, between tabs.") from error
    return [row for row in rows if row]


def _check_shape(name: str | Path, layers: int, heads: int, config: Any) -> None:
    if (layers, heads) != (config.num_hidden_layers, config.num_key_value_heads):
        raise InputError(
            f"The plan {name} has {layers} layers of {heads} KV heads, and the model has {config.num_hidden_layers} "
            f"of {config.num_key_value_heads}. Use a plan that was made for this model."
        )
