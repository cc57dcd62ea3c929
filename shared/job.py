"""The life cycle of every job: find its run, choose the device, open the model, claim the folder, and report.

A job calls `start_job`, refuses bad input, and only then calls `open_run`, so a mistake leaves no run folder behind.
"""

import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic

import torch

from shared.config.settings import JobSettings, SplitSettings
from shared.data.rows import RowCounts
from shared.data.sources import Source, data_digests, find_input, find_source_or_sample
from shared.data.split import Split, index_rows, split_digests
from shared.data.store import RowStore
from shared.errors import InputError
from shared.files import temporary_folder
from shared.model.attention import check_linear_attention
from shared.model.devices import Compute, choose_compute
from shared.model.loading import ModelSource, model_digests, model_for
from shared.model.needs import check_needs
from shared.model.tuning import tuning_outcomes
from shared.run.folder import check_writable
from shared.run.identity import Inputs, RunSpec, Settings, find_run
from shared.run.report import Report, Table
from shared.run.run import Run, finish_dry_run, open_run
from shared.training.distributed import barrier, is_main_rank, join_ranks, on_main_rank, world_size
from shared.training.settings import DistributedSettings

_READ_BY_EVERY_RANK = ("model", "student", "adapter")
_FOLDER_SECONDS = 90  # a network file system may remember for a minute that a file was not there


@dataclass
class JobBase(Generic[Settings]):
    spec: RunSpec[Settings]
    compute: Compute
    scratch: Path  # a temporary folder
    stack: ExitStack  # what is entered here lasts until the job ends
    row_counts: dict[str, RowCounts] = field(default_factory=dict)  # by flag, for the report
    _run: Run | None = None

    @property
    def settings(self) -> Settings:
        """With the defaults that a resumed run began with."""
        return self.spec.settings

    def read_rows(self, label: str, source: Source, columns: dict[str, str] | None = None) -> RowStore:
        """Index a source's rows, by default with --columns. The report lists their counts under `label`."""
        store = index_rows(source, self.settings.columns if columns is None else columns, self.spec)
        self.row_counts[label] = store.counts
        return store

    def read_data(self, sample: str) -> Split:
        """Index --data, or else the built-in `sample`, and --eval-data if it is given."""
        data = self.read_rows("--data", find_source_or_sample(self.spec, "data", sample))
        if not self.settings.eval_data:
            return Split(data, None, self.spec)
        return Split(data, self.read_rows("--eval-data", find_input(self.spec, "eval_data")), self.spec)

    def open_run(self, outputs: Collection[str]) -> Run:
        """Claim the run folder, in which the job will put these outputs. Other ranks wait here for the main one."""

        def claim() -> str:
            self._run = self.stack.enter_context(open_run(self.spec, str(self.compute), outputs))
            return str(self._run.folder.absolute())

        folder = Path(on_main_rank(claim))
        self._run = self._run or Run(self.spec, str(self.compute), folder, writes_log=False)
        if world_size() > 1:
            _check_nodes(self.spec, self._run)
        return self._run

    def finish(self, report: Report, outputs: dict[str, Path] | None = None, sound: Collection[str] = ()) -> int:
        """Write the report, publish the outputs as `Run.finish` does, and return the exit code. Also for a dry run."""
        report.metrics |= self.row_counts.get("--data", RowCounts()).metrics()
        for label, counts in self.row_counts.items():
            columns = ["fate", "reason", "rows", "first"]
            report.tables.append(Table(f"Rows of {label} that were dropped or cut", columns, counts.losses()))
        if outcomes := tuning_outcomes():
            report.metrics["tuned"] = outcomes
        if dropped := [name for name, is_kept in outcomes.items() if not is_kept]:
            report.notes.append(f"These tuned paths failed here, and the plain ones were taken: {', '.join(dropped)}.")
        if self.settings.dry_run and "memory_bytes" in report.metrics:
            check_needs(report, self.settings, self.compute)
        if not self._run:
            return finish_dry_run(self.spec, str(self.compute), report)
        return self._run.finish(report, outputs or {}, sound)


@dataclass
class Job(JobBase[Settings]):
    source: ModelSource = field(kw_only=True)  # --model: its config, tokenizer and folder, with no weights loaded


def _data_inputs(given: JobSettings) -> Inputs:
    inputs: Inputs = {"data": data_digests, "eval_data": partial(data_digests, held_out=True)}
    return {**inputs, "split_from": split_digests} if isinstance(given, SplitSettings) else inputs


@contextmanager
def start_job_without_model(name: str, given: Settings, inputs: Inputs) -> Iterator[JobBase[Settings]]:
    """As `start_job`, in one process, for a job that opens its models itself."""
    with ExitStack() as stack:
        spec = _find_run_on_main_rank(name, given, {**_data_inputs(given), **inputs})
        compute = choose_compute(given.device, spec.settings.dtype, spec.settings.compile)
        yield JobBase(spec, compute, stack.enter_context(temporary_folder()), stack)


@contextmanager
def start_job(
    name: str, given: Settings, inputs: Inputs, device: str | None = None, **model_options: Any
) -> Iterator[Job[Settings]]:
    """Join the ranks, find an earlier attempt of the run, choose the device, and open --model.

    `inputs` maps each setting that names files, beside --model, --data and --eval-data, to a function that digests
    them. A run resumes only if the digests match. `model_options` go to `model_for`.
    """
    with ExitStack() as stack:
        # This comes first, because transformers saves on rank 0 alone once the ranks have joined.
        smoke_model = stack.enter_context(model_for(given, **model_options)) if given.smoke else None
        device = device or given.device
        if isinstance(given, DistributedSettings) and given.ranks > 1 and not given.dry_run:
            device = join_ranks(device)
        common = _data_inputs(given)
        if not given.dry_run:
            common = {"model": (lambda _: {"smoke": "random"}) if given.smoke else model_digests, **common}
        spec = _find_run_on_main_rank(name, given, {**common, **inputs})
        compute = choose_compute(device, spec.settings.dtype, spec.settings.compile)
        if world_size() > 1:  # `auto` could differ between nodes
            dtype = "bf16" if compute.dtype == torch.bfloat16 else "fp32"
            compute = choose_compute(device, on_main_rank(lambda: dtype), spec.settings.compile)
        pinned = spec.settings.model_copy(update={"model": spec.pinned("model")})
        source = smoke_model or stack.enter_context(model_for(pinned, **model_options))
        if source.revision and not smoke_model:
            spec.commits["model"] = source.revision  # the hub may move on before the run is recorded
        check_linear_attention(source.config)
        yield Job(spec, compute, stack.enter_context(temporary_folder()), stack, source=source)


def _find_run_on_main_rank(name: str, given: Settings, inputs: Inputs) -> RunSpec[Settings]:
    """The other ranks need not see the data, and get the earlier attempt's defaults from the main one."""
    on_main_rank(lambda: check_writable(name, given))
    spec = find_run(name, given, inputs) if is_main_rank() else RunSpec(name, given, [], inputs)
    defaults = on_main_rank(lambda: {setting: getattr(spec.settings, setting) for setting in spec.defaults})
    spec.settings = spec.settings.model_copy(update=defaults)
    spec.built_in.values = on_main_rank(lambda: spec.built_in.values)
    spec.commits = on_main_rank(lambda: spec.commits)
    return spec


def _check_nodes(spec: RunSpec[Any], run: Run) -> None:
    """Refuse a node that does not see the run folder, or that has other weights than node 0."""
    node, names = spec.settings.node_rank, [name for name in _READ_BY_EVERY_RANK if name in spec.inputs]
    marker = run.cache / on_main_rank(lambda: f"seen-{secrets.token_hex(8)}")
    if is_main_rank():
        marker.touch()
    wanted = on_main_rank(lambda: [list(spec.digests(name).values()) for name in names])
    deadline = time.monotonic() + min(_FOLDER_SECONDS, 60 * spec.settings.wait_minutes)
    while not marker.exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"Node {node} does not see {run.folder}. Put --out on storage that every node has mounted at that path."
            )
        time.sleep(0.5)
    for name, digests in zip(names, wanted, strict=True):
        if node and list(spec.digests(name).values()) != digests:
            raise InputError(f"The --{name} of node {node} is not node 0's. Copy it there.")
    barrier()
