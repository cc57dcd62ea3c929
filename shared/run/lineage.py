"""What a run folder tells of the model in it: where that lies, what it was made from, and how it was prompted."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shared.errors import InputError
from shared.files import read_json_or_empty
from shared.run.migrations import open_stored_run
from shared.run.record import RECORD, StoredRun

_MODELS = ("model", "model.gguf")
_OUTPUTS = (*_MODELS, "adapter")


class Prompting(NamedTuple):
    system: str | None = None
    tools: list[Any] | None = None
    switches: dict[str, Any] = {}
    labels: list[str] = []


def model_of_run(name: str) -> str:
    """The path of the model that a run or a pipeline has made. Any other name stays as it is."""
    folder = Path(name).expanduser()
    report = read_json_or_empty(folder / "report.json") if folder.is_dir() else {}
    if (folder / "config.json").exists() or not ((folder / RECORD).exists() or report.get("job") == "pipeline"):
        return name
    models = [output for output in report.get("outputs", ()) if Path(output).name in _MODELS]
    models = models or [output for output in report.get("outputs", ()) if Path(output).name in _OUTPUTS]
    if not models:
        states = {None: "has not finished", "failed": "has failed", "dry-run": "is a dry run"}
        state = states.get(report.get("status"), f"is of {report.get('job')}, which writes none")
        raise InputError(f"{name} has no model: its run {state}. Name a passed run of sft, qat or live.")
    return str(folder / models[-1])


def runs_behind(name: str) -> Iterator[StoredRun]:
    """Yield the run that made a model, then the run that made its --model, and so on while they are at hand."""
    seen = set()
    path = Path(model_of_run(name)).expanduser().absolute()
    while path.name in _OUTPUTS and path not in seen and (path.parent / RECORD).exists():
        seen.add(path)
        run = open_stored_run(path.parent)
        assert run
        yield run
        # The report has the path without links, such as `latest`, which may since have moved on.
        read = map(Path, read_json_or_empty(run.folder / "report.json").get("inputs", ()))
        given = Path(run.record.settings["model"]).expanduser().absolute()
        path = next((file.parent for file in read if file.name == "config.json"), given)
        if not path.exists():  # the steps of a pipeline may have moved together
            path = run.folder.parent / path.parent.name / path.name


def prompting_of(name: str) -> Prompting:
    """The system prompt, the tools, the template's switches and the labels that a model was trained with."""
    found: dict[str, Any] = {}
    for run in runs_behind(name):
        settings, of_rows = run.record.settings, run.record.built_in
        own = {"system": of_rows.get("system") or settings.get("system"), "tools": of_rows.get("tools")}
        own |= {"switches": json.loads(settings.get("chat_template_kwargs") or "{}"), "labels": of_rows.get("labels")}
        found = {key: value for key, value in own.items() if value} | found
        if run.record.job == "sft" and settings["data"]:  # it has taught its own way of asking
            break
    return Prompting(**found)
