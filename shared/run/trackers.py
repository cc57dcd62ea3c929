"""Sending a run's metrics to accelerate's trackers.

Each tracker is a process that follows metrics.jsonl, so that neither its failure nor its hanging reaches the run.
"""

import importlib.util
import json
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shared.logs import logger
from shared.redaction import redacted

FOLDER = "trackers"
_PROJECT, _POLL_SECONDS, _LAST_SECONDS = "strop", 1, 90
# accelerate would join the job's ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def installed(names: Sequence[str]) -> list[str]:
    found = [name for name in dict.fromkeys(names) if importlib.util.find_spec(name)]
    for name in sorted({*names} - {*found}):
        logger.warning(f"--report-to {name}: it is not installed, so the run goes without. Use `pip install {name}`.")
    return found


@contextmanager
def tracking(names: Sequence[str], folder: Path, run_name: str) -> Iterator[Callable[..., None]]:
    """Track the run in `folder`. Yields a function that sends its last metrics, and waits for the trackers to end."""
    environment = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    processes = {}
    for name in names:
        command = [sys.executable, "-P", "-m", __name__, name, str(folder.absolute()), run_name]
        processes[name] = subprocess.Popen(command, **pipes, env=environment, start_new_session=True)

    def finish(metrics: dict[str, Any], seconds: float = _LAST_SECONDS) -> None:
        while processes:
            name, process = processes.popitem()
            try:
                problem = process.communicate(json.dumps(metrics), seconds)[0].strip()
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                problem = f"it did not end within {seconds:g} s"
            if process.returncode:
                logger.warning(
                    f"--report-to {name} failed: {redacted(problem) or 'it crashed'}. metrics.jsonl is whole."
                )

    try:
        yield finish
    finally:
        finish({}, seconds=10)


def _numbers(values: dict[str, Any], prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items() if type(value) in (int, float)}


def _follow(name: str, folder: Path, run_name: str) -> None:
    """Log each line of metrics.jsonl, and at last the metrics that stdin brings."""
    with (folder / "metrics.jsonl").open(encoding="utf-8") as log:
        import accelerate
        import yaml

        accelerate.PartialState(cpu=True)
        own = folder / FOLDER
        os.environ.setdefault("MLFLOW_TRACKING_URI", f"sqlite:///{own / 'mlflow.db'}")
        arguments: dict[str, dict[str, Any]] = {
            "tensorboard": {"run_name": "tensorboard", "logging_dir": own},
            "wandb": {
                "run_name": os.getenv("WANDB_PROJECT", _PROJECT),
                "name": run_name,
                "dir": os.getenv("WANDB_DIR", own),
            },
            "mlflow": {"experiment_name": _PROJECT, "run_name": run_name},
        }
        tracker = accelerate.tracking.LOGGER_TYPE_TO_CLASS[name](**arguments[name])
        tracker.start()
        settings = yaml.safe_load((folder / "settings.yaml").read_bytes())
        tracker.store_init_configuration(
            {key: x if isinstance(x, int | float) else str(x) for key, x in settings.items()}
        )
        line, has_ended = "", False
        while not has_ended:
            has_ended = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
            while (line := line + log.readline()).endswith("\n"):
                with suppress(json.JSONDecodeError):
                    entry = json.loads(line)
                    # wandb has one rising step for all, and each stage counts its own.
                    tracker.log(_numbers(entry, entry["stage"]), None if name == "wandb" else entry["step"])
                line = ""
    tracker.log(_numbers(json.loads(sys.stdin.read() or "{}"), "report"), None if name == "wandb" else 0)
    tracker.finish()


if __name__ == "__main__":
    to_job = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _follow(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
    except Exception as error:
        print(f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}", file=to_job, flush=True)
        sys.exit(1)
