"""A run in progress: its checkpoint folder, its log of metrics, and its end."""

import json
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shared.errors import EXIT_CHECK
from shared.files import CARD, apply_umask, remove, sha256, write_text
from shared.logs import logger
from shared.run import trackers
from shared.run.folder import claim
from shared.run.identity import RunSpec
from shared.run.latest import link_latest
from shared.run.model_card import model_card
from shared.run.outputs import own_folder, publish, replace_run
from shared.run.report import Report, environment, json_safe, print_summary, show, write_report


@dataclass
class Run:
    spec: RunSpec[Any]
    hardware: str
    folder: Path
    writes_log: bool = True  # of several ranks, only the first does
    replaces: Path | None = None  # the run whose place this one takes if it passes
    end_tracking: Callable[[dict[str, Any]], None] = lambda _: None
    _started: float = field(default_factory=time.monotonic)

    @property
    def final_folder(self) -> Path:
        """Where the run lies once it has passed."""
        return self.replaces or self.folder

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def cache(self) -> Path:
        """The folder for large files that can be made again. It is removed when the run ends."""
        return self.checkpoint / "cache"

    def log_file(self, name: str) -> Path:
        """The path of a log that another program appends to."""
        if not (self.folder / name).exists():
            (self.cache / name).touch()
            publish(self.folder, name, self.cache / name)
        return self.folder / name

    def log(self, stage: str, step: int, **values: Any) -> None:
        if not self.writes_log:
            return
        logger.debug(f"{stage} {step}: " + ", ".join(f"{name} {show(value)}" for name, value in values.items()))
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(json_safe({"stage": stage, "step": step, **values})) + "\n")

    def history(self, stage: str | None = None) -> list[dict[str, Any]]:
        """The entries of metrics.jsonl. A step that was repeated after a resume counts once."""
        entries = {}
        with suppress(FileNotFoundError), (self.folder / "metrics.jsonl").open(encoding="utf-8") as file:
            for line in file:
                with suppress(ValueError):  # a kill can cut the last line short
                    entry = json.loads(line)
                    entries[entry["stage"], entry["step"]] = entry
        return [entry for entry in entries.values() if stage in (None, entry["stage"])]

    def curve(self, stage: str, name: str) -> list[tuple[float, float]]:
        return [(entry["step"], entry[name]) for entry in self.history(stage) if entry.get(name) is not None]

    def _tidy_log(self) -> None:
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(entry) + "\n" for entry in self.history()))

    def _add_model_card(self, report: Report, name: str, candidate: Path) -> None:
        """Within a model's folder, and beside qat's file."""
        if name == "model.gguf":
            write_text(self.checkpoint / CARD, model_card(self.spec, report, name))
            publish(self.folder, CARD, self.checkpoint / CARD)
        elif any(candidate.glob("*config.json")):
            write_text(candidate / CARD, model_card(self.spec, report, name))

    def finish(self, report: Report, outputs: dict[str, Path], sound: Collection[str] = ()) -> int:
        """Give the outputs their final names if the checks passed, write the report, and return the exit code.

        `sound` names the outputs that no failed check concerns.
        """
        published, settings = {}, self.spec.settings
        report.subject = report.subject or settings.SUBJECT.format(model=settings.model_name, data=settings.data_name)
        if outputs:
            apply_umask(self.checkpoint)
        for name, candidate in outputs.items():
            if report.passed or name in sound:
                if candidate != self.folder / name:
                    self._add_model_card(report, name, candidate)
                    publish(self.folder, name, candidate)
                published[name] = sha256(self.folder / name)
            else:
                report.notes.append(f"A check failed, so there is no {name}. The rejected file is {candidate}.")
        if self.replaces and not report.passed:
            report.notes.append(f"A check failed, so the earlier run in {self.replaces} stays as it is.")
        report.metrics["seconds"] = round(time.monotonic() - self._started, 1)
        status = "dry-run" if self.spec.settings.dry_run else "passed" if report.passed else "failed"
        heading = {
            "job": self.spec.job,
            "status": status,
            "settings": self.spec.settings.recorded(),
            "environment": {"hardware": self.hardware} | environment(),
            "inputs": self.spec.digests_by_path(),
            "outputs": published,
        }
        self.end_tracking(json_safe(report.metrics))
        self._tidy_log()
        write_report(self.folder, report, heading)
        shutil.rmtree(self.cache, ignore_errors=True)
        if self.replaces and report.passed:
            replace_run(self.replaces)
            self.folder, self.replaces = self.replaces, None
        link_latest(self.spec.job, self.folder)
        print_summary(report)
        files = ", ".join(str(self.folder / name) for name in (*published, "report.html"))
        log = logger.info if report.passed else logger.warning
        log(f"{self.spec.job} {status}: {files}", extra={"style": "bold"})
        return 0 if report.passed else EXIT_CHECK


@contextmanager
def open_run(spec: RunSpec[Any], hardware: str, outputs: Collection[str]) -> Iterator[Run]:
    """Claim the run folder, in which the job will put these outputs."""
    with claim(spec, outputs) as (folder, final):
        run = Run(spec, hardware, folder, replaces=final if final != folder else None)
        if not spec.settings.dry_run:
            # A kill leaves half-written files behind: our own, and those of safetensors.
            for path in [*run.checkpoint.rglob("*.partial"), *run.checkpoint.rglob(".tmp*")]:
                remove(path)
            run.cache.mkdir(parents=True, exist_ok=True)
        run._tidy_log()
        names = trackers.installed(spec.settings.report_to)
        if not names or spec.settings.dry_run:
            yield run
            return
        own_folder(folder, trackers.FOLDER)
        with trackers.tracking(names, folder, f"{spec.job}-{final.resolve().name}") as run.end_tracking:
            yield run


def finish_dry_run(spec: RunSpec[Any], hardware: str, report: Report) -> int:
    """Show a dry run's report, and write it only if --out was given."""
    if not spec.settings.out:
        print_summary(report)
        return 0 if report.passed else EXIT_CHECK
    with open_run(spec, hardware, ()) as run:
        return run.finish(report, {})
