"""Run jobs one after another, each on the output before it."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jobs.pipeline_steps import PipelineSettings, Step, plan
from shared.errors import EXIT_CHECK, InputError, JobError, handle_signals
from shared.files import read_json_or_empty, sha256, temporary_folder, write_json
from shared.logs import configure_logging, level_of, logger
from shared.run.record import RECORD, status_of

_FROM_EARLIER_STEPS: Sequence[str] = ("model", "against", "split_from", "student")
_OVERWRITING = "overwriting.json"  # the digests of the reports that an unfinished --overwrite began with


def _is_only_too_large(folder: Path) -> bool:
    checks = read_json_or_empty(folder / "report.json")["checks"]
    return all(check["name"].startswith("fits_") for check in checks if check["status"] == "failed")


def _run(step: Step, values: dict[str, str], is_dry: bool = False, is_shown: bool = True) -> None:
    """Run a job in a process of its own, which frees the GPU when it ends. Its failure ends the pipeline."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", "jobs", step.job, *step.flags(**values)]
    streams: Any = {"stdin": subprocess.DEVNULL, "stdout": None if is_shown else subprocess.PIPE}
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **streams, text=True)
    with handle_signals(process.send_signal):  # the job saves its state before it ends
        output, code = process.communicate()[0], process.returncode
    if code == EXIT_CHECK and not is_shown and _is_only_too_large(Path(values["out"])):
        logger.warning(f"By its rough estimate, {step.name} does not fit here. --dry-run shows the figures.")
    elif code:
        print(output or "", end="", flush=True)
        code = 1 if code == -signal.SIGKILL else 128 - code if code < 0 else code
        where = f"in the dry run of {step.name}, before any work" if is_dry else f"at {step.name}"
        raise JobError(f"The pipeline stopped {where}. The same command skips the steps that have finished.", code)


def _check_in_dry_runs(settings: PipelineSettings, steps: list[Step]) -> None:
    """Try each step that has not passed. What an earlier one has yet to make is stood in for by its config."""
    with temporary_folder() as scratch:
        stand_ins: dict[str, str] = {}
        for step in steps:
            if status_of(step.folder) == "passed" and not settings.overwrite:
                continue
            logger.info(f"Checking {step.name} in a dry run", extra={"style": "bold"})
            given = {name: step.values[name] for name in _FROM_EARLIER_STEPS if name in step.values}
            values: dict[str, str] = {name: stand_ins.get(value, value) for name, value in given.items()}
            values |= {"dry_run": "1", "for_gpu": str(settings.for_gpu), "out": str(scratch / step.name)}
            stand_ins[str(step.folder)] = values["out"]
            if step.job == "sft":
                values["config_to"] = str(scratch / f"{step.name}-model")
            if step.output:
                stand_ins[step.output] = values.get("config_to") or values.get("model") or settings.model
            if values.get("student") == step.values.get("student"):  # no config stands in for a file to refine
                _run(step, values, is_dry=True, is_shown=settings.dry_run)


def _report_digest(folder: Path) -> str | None:
    return sha256(folder / "report.json") if (folder / "report.json").exists() else None


def _overwriting(step: Step, steps: list[Step], out: Path) -> dict[str, str]:
    """The flags with which --overwrite runs each step anew once, however often the pipeline is interrupted."""
    before = read_json_or_empty(out / _OVERWRITING)
    if not before:
        out.mkdir(parents=True, exist_ok=True)
        before = {each.name: _report_digest(each.folder) for each in steps}
        write_json(out / _OVERWRITING, before)
    return {"overwrite": "1", "keep_passed": str(before.get(step.name) != _report_digest(step.folder))}


def main(argv: Sequence[str]) -> int:
    settings, steps = plan(argv)
    configure_logging(level_of(settings.verbose, settings.quiet))
    out = Path(settings.out).expanduser()
    earlier = read_json_or_empty(out / "report.json")
    has_page = any((out / name).exists() for name in ("report.json", "report.html", RECORD))
    if has_page and earlier.get("job") != "pipeline":
        raise InputError(f"{out} holds a report that is not a pipeline's, and would lose it. Name another --out.")
    _check_in_dry_runs(settings, steps)
    if settings.dry_run:
        logger.info(f"All steps are ready: {', '.join(step.name for step in steps)}.", extra={"style": "bold"})
        return 0

    for number, step in enumerate(steps, 1):
        logger.info(f"Step {number} of {len(steps)}: {step.name}", extra={"style": "bold"})
        before = _report_digest(step.folder)
        try:
            _run(step, _overwriting(step, steps, out) if settings.overwrite else {})
        finally:
            if _report_digest(step.folder) != before:  # the page would speak for a run that has changed
                earlier = {}
                for name in ("report.html", "report.json"):
                    (out / name).unlink(missing_ok=True)

    from jobs.pipeline_page import write_page  # it loads torch, to time the models

    write_page(settings, steps, earlier)
    (out / _OVERWRITING).unlink(missing_ok=True)
    return 0
