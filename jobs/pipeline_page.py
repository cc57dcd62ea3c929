"""The page of a finished pipeline: each artefact's accuracy, bytes and speed, and all steps' figures and checks."""

import json
import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from jobs.pipeline_steps import PipelineSettings, Step
from shared.data.rows import Row, UnusableRowError
from shared.data.template import TemplateOptions
from shared.engines.llama_cpp import find_llama_cpp
from shared.errors import JobError
from shared.evaluation.opening import open_any_model
from shared.logs import logger
from shared.model.devices import choose_compute
from shared.run.report import Check, Figure, Report, Table, environment, human_bytes, print_summary, write_report

_TIMED_TOKENS = 48
_PROMPT = Row("", [{"role": "user", "content": "Tell me about the history of the bicycle."}])

Reports = dict[str, dict[str, Any]]  # by step


def _measure(name: str, settings: PipelineSettings) -> dict[str, Any]:
    """A model's bytes, and its speed in decoding one answer, the prompt aside."""
    known = {"bytes": Path(name).stat().st_size} if name.endswith(".gguf") else {}
    if known and not find_llama_cpp():
        return known
    compute = choose_compute(settings.device, settings.dtype, tuned=False)
    try:
        with ExitStack() as stack:
            model = open_any_model(name, compute, TemplateOptions(), settings.trust_remote_code, stack)
            runtime, prompt = stack.enter_context(model.loaded()).runtime, model.tokenizer.prompt(_PROMPT)
            times = [time.perf_counter() for _ in runtime.stream(prompt, _TIMED_TOKENS, [], 0)][_TIMED_TOKENS // 4 :]
            speed = (len(times) - 1) / (times[-1] - times[0])
            return {"bytes": model.weight_bytes, "tokens_per_second": speed, "runs_in": runtime.name}
    except (JobError, UnusableRowError) as error:
        logger.warning(f"{name} is not timed: {error}")
        return known


def _accuracies(settings: PipelineSettings, steps: list[Step], reports: Reports) -> dict[str, dict[str, Any]]:
    """By model. Figures on the rows that the first training step scored come first, and of those an eval step's."""

    def rows_of(step: Step) -> list[Any]:
        given, metric = reports[step.name]["settings"], reports[step.name]["metrics"].get("metric")
        is_held_out = step.job != "eval" or bool(given["split_from"] or given["eval_data"])
        return [given["eval_data"] or given["data"], metric, is_held_out]

    scored = [step for step in steps if "rows_scored" in reports[step.name]["metrics"]]
    common = next((rows_of(step) for step in scored if step.job != "eval"), None)
    found: dict[str, dict[str, Any]] = {}
    for step in sorted(scored, key=lambda step: (rows_of(step) != common, step.job != "eval")):
        metrics, model = reports[step.name]["metrics"], step.values.get("model", settings.model)
        models = {"": model, "_against": step.values.get("against")} if step.job == "eval" else {}
        for suffix, name in (models or {"_before": model, "_after": step.output}).items():
            if f"accuracy_interval{suffix}" in metrics and name not in found:
                found[name] = {key: metrics[key + suffix] for key in ("accuracy", "accuracy_interval")}
                found[name]["rows"] = metrics["rows_scored"]
    return found


def _artefacts(
    settings: PipelineSettings, steps: list[Step], reports: Reports, earlier: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """`earlier` has what was timed for the page before, if no step has changed since."""
    models = {"original": settings.model} | {f"{x.name}/{Path(x.output).name}": x.output for x in steps if x.output}
    if settings.smoke:  # each step has a random model of its own
        del models["original"]
    accuracies = _accuracies(settings, steps, reports)
    artefacts = {}
    for title, name in models.items():
        artefacts[title] = (earlier.get(title) or _measure(name, settings)) | accuracies.get(name, {})
    for step in steps:
        if "drafter" in reports[step.name]["outputs"]:
            size = sum(file.stat().st_size for file in step.folder.glob("drafter/*.safetensors"))
            speed = reports[step.name]["metrics"].get("drafter_tokens_per_second")
            artefacts[f"{step.name}/drafter"] = {"bytes": size, "tokens_per_second": speed, "runs_in": "draft"}
    return artefacts


def _row(title: str, artefact: dict[str, Any]) -> list[Any]:
    accuracy, size, speed = map(artefact.get, ("accuracy", "bytes", "tokens_per_second"))
    scored = ["", "", None]
    if accuracy is not None:
        scored = [f"{accuracy:.1%}", "{:.0%} to {:.0%}".format(*artefact["accuracy_interval"]), artefact["rows"]]
    return [title, *scored, size and human_bytes(size), speed and round(speed, 1), artefact.get("runs_in")]


def write_page(settings: PipelineSettings, steps: list[Step], earlier: dict[str, Any]) -> None:
    out = Path(settings.out).expanduser()
    reports = {step.name: json.loads((step.folder / "report.json").read_bytes()) for step in steps}
    artefacts = _artefacts(settings, steps, reports, earlier.get("metrics", {}).get("artefacts", {}))
    report = Report({"artefacts": artefacts}, links={name: f"{name}/report.html" for name in reports})
    report.subject = f"Running {', '.join(reports)} on {settings.model_name} and {settings.data_name}"
    columns = ["artefact", "accuracy", "95% interval", "rows", "bytes", "tokens/s", "runs in"]
    report.overview = Table("Artefacts", columns, [_row(*each) for each in artefacts.items()])
    figures = [(name, Figure(**figure)) for name, each in reports.items() for figure in each.get("figures", ())]
    rows = [[name, figure.label, figure.shown, figure.beside] for name, figure in figures]
    report.tables.append(Table("Each step's figures", ["step", "figure", "value", "beside"], rows))
    for name, each in reports.items():
        report.checks += [Check(**check | {"name": f"{name}: {check['name']}"}) for check in each["checks"]]
    report.notes.append("Speed is that of decoding one answer on this machine.")
    if any(step.job in ("draft", "bench") for step in steps):
        report.notes.append("draft and bench start from unquantised weights, so their gains do not add to qat's.")
    made = [step for step in steps if step.output]
    if made:
        report.commands = {"Try it by hand": shlex.join(["strop", "chat", str(out)])}
        report.commands = reports[made[-1].name].get("commands", {}) | report.commands
    outputs = {
        f"{name}/{output}": digest for name, each in reports.items() for output, digest in each["outputs"].items()
    }
    write_report(out, report, {"job": "pipeline", "status": "passed", "outputs": outputs, "environment": environment()})
    print_summary(replace(report, checks=[]))  # each step has shown its own
    logger.info(f"pipeline finished: {out / 'report.html'}", extra={"style": "bold"})
