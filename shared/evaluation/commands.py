"""The commands that a report offers for its model."""

import shlex
from pathlib import Path

from shared.config.settings import JobSettings, flag

_ABOUT_ROWS = ("data", "eval_data", "columns", "prompt_format", "system", "chat_template_kwargs", "metric")


def job_command(job: str, model: Path, run: Path, settings: JobSettings, *more: str) -> str:
    """Another job on a run's model, with that run's data and held-out rows."""
    words = ["strop", job, "--model", str(model), *more, *["--trust-remote-code"] * settings.trust_remote_code]
    for name in _ABOUT_ROWS:
        value = getattr(settings, name, None)
        value = ",".join(f"{role}={column}" for role, column in value.items()) if isinstance(value, dict) else value
        for item in filter(None, value if isinstance(value, tuple) else [value]):
            words += [flag(name), item]
    return shlex.join(words + ["--split-from", str(run)] * bool(settings.data and not settings.eval_data))


def next_commands(run: Path, settings: JobSettings, is_scored: bool, *outputs: str) -> dict[str, str]:
    """`outputs` are what a hub repository gets: one folder, or several files."""
    commands = {"Try it by hand": shlex.join(["strop", "chat", str(run)])}
    if is_scored:
        commands["Keep each answer"] = job_command("eval", run, run, settings, "--against", settings.model)
    files = [str(run / outputs[0]), "."] if len(outputs) == 1 else [str(run), ".", *(f"--include={x}" for x in outputs)]
    return commands | {"Publish it": shlex.join(["hf", "upload", "--private", "OWNER/NAME", *files])}
