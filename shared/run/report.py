"""A job's result: its metrics and checks, as report.json, report.html and a terminal summary."""

import logging
import math
import platform
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import jinja2
from rich import filesize

from shared.files import write_json, write_text
from shared.logs import logger
from shared.run.plots import Map, Plot

REPORT_FORMAT = 1
_PACKAGES = ("strop", "torch", "transformers", "llama-cpp-python")


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str  # what was measured, or why nothing was
    value: float | None = None
    limit: float | None = None

    @classmethod
    def at_most(cls, name: str, value: float, limit: float, detail: str) -> "Check":
        """A check that passes if the value is finite and within the limit."""
        return cls(name, "passed" if math.isfinite(value) and value <= limit else "failed", detail, value, limit)

    @classmethod
    def at_least(cls, name: str, value: float, limit: float, detail: str) -> "Check":
        return cls(name, "passed" if value >= limit else "failed", detail, value, limit)

    @classmethod
    def that(cls, name: str, holds: bool, detail: str) -> "Check":
        return cls(name, "passed" if holds else "failed", detail)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Any]]

    def as_text(self) -> str:
        """For the terminal. It is never wrapped or cut, so that it reads the same in a log."""
        lines = [self.columns, *([show(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n  ".join([self.title, *("  ".join(map(str.rjust, line, widths)) for line in lines)])


def with_unit(value: Any, unit: str) -> str:
    """A share has the unit `%`, and a difference of shares `points`."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "not a number"
    special = {"%": f"{value:.1%}", "points": f"{100 * value:+.1f} points", "x": f"{value:.2f}x"}
    return human_bytes(value) if unit == "bytes" else special.get(unit) or f"{show(value, 3)} {unit}".strip()


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: str
    references: dict[str, float]  # what it is to be compared with, such as `before`
    detail: str = ""

    @property
    def shown(self) -> str:
        return with_unit(self.value, self.unit)

    @property
    def beside(self) -> str:
        unit = self.unit if self.unit in ("%", "points", "x", "bytes") else ""
        return ", ".join(f"{name}: {with_unit(value, unit)}" for name, value in self.references.items())

    def __str__(self) -> str:
        return self.shown + (f" ({self.beside})" if self.references else "")


@dataclass
class Report:
    metrics: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plots: list[Plot | Map] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # to pages beside this one, by title
    subject: str = ""  # how the verdict begins, such as "Fine-tuning MODEL on DATA"
    headline: str = ""  # a sentence that comes before all else
    overview: Table | None = None  # follows the verdict
    figures: list[Figure] = field(default_factory=list)  # the first is in the verdict
    commands: dict[str, str] = field(default_factory=dict)  # to run next, by their purpose

    def add_figure(
        self, label: str, metric: str, unit: str = "", references: Mapping[str, str] = {}, detail: str = ""
    ) -> None:
        """Show a metric beside those that `references` name. What has not been measured is left out."""
        known = {name: self.metrics[key] for name, key in references.items() if self.metrics.get(key) is not None}
        if self.metrics.get(metric) is not None:
            self.figures.append(Figure(label, self.metrics[metric], unit, known, detail))

    def verdict(self, status: str) -> str:
        counts = Counter(check.status for check in self.checks)
        failed = ", ".join(check.name for check in self.checks if check.status == "failed")
        outcome = f"passed {counts['passed']} check{'s' * (counts['passed'] > 1)}" if counts["passed"] else "is done"
        if failed:
            outcome = f"failed the check{'s' * (counts['failed'] > 1)} {failed}"
        elif status == "dry-run":
            outcome = "can start, says this dry run"
        lead = "".join(f": the {figure.label} is {figure}" for figure in self.figures[:1] if status != "dry-run")
        return f"{self.headline} {self.subject} {outcome}{lead}.".lstrip()

    @property
    def unchecked(self) -> str:
        """A line that names the skipped checks, or nothing."""
        names: dict[str, list[str]] = {}
        for check in self.checks:
            if check.status == "skipped":
                names.setdefault(check.detail, []).append(check.name)
        listed = "; ".join(f"{', '.join(skipped)} ({reason})" for reason, skipped in names.items())
        return listed and f"Not checked: {listed}"

    @property
    def closing_lines(self) -> list[str]:
        """What the terminal's summary ends with."""
        return [*self.notes, *(f"{purpose}:\n  {command}" for purpose, command in self.commands.items())]

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


def show(value: Any, digits: int = 4) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 10**digits - 0.5 else f"{value:.{digits}g}"
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def human_bytes(count: float) -> str:
    return filesize.decimal(int(count), precision=2 if count >= 1e9 else 1)


def json_safe(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by null."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def environment() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def write_report(folder: Path, report: Report, heading: dict[str, Any]) -> None:
    """Write report.html and then report.json, which marks the run as finished."""
    document = {
        "format": REPORT_FORMAT,
        **heading,
        "verdict": report.verdict(heading["status"]),
        "figures": [asdict(figure) for figure in report.figures],
        "commands": report.commands,
        "metrics": report.metrics,
        "checks": [asdict(check) for check in report.checks],
        "notes": report.closing_lines,
        "tables": [asdict(table) for table in [report.overview, *report.tables] if table],
    }
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    pages.filters["show"] = show
    page = pages.get_template("report.html.jinja").render(document, report=report)
    write_text(folder / "report.html", page)
    write_json(folder / "report.json", json_safe(document))


def print_summary(report: Report) -> None:
    if report.headline:
        logger.info(report.headline, extra={"style": "bold"})
    if report.unchecked:
        logger.warning(report.unchecked, extra={"style": "bold yellow"})
    if report.overview:
        logger.info(report.overview.as_text())
    width = max((len(figure.label) for figure in report.figures), default=0)
    for figure in report.figures:
        logger.info(f"  {figure.label:<{width}}  {figure}" + (f"; {figure.detail}" if figure.detail else ""))
    for check in report.checks:
        figures = "" if check.limit is None else f" ({show(check.value)}, limit {show(check.limit)})"
        style = {"passed": "green", "failed": "bold red", "skipped": "yellow"}[check.status]
        level = logging.WARNING if check.status == "failed" else logging.INFO
        logger.log(level, f"  {check.status:<8}{check.name}: {check.detail}{figures}", extra={"style": style})
    for line in report.closing_lines:
        logger.info(line)
