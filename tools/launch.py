"""`make JOB NAME=value ...`: turns Make's variables into flags, and runs the job here, in Docker or on Kubernetes."""

import os
import sys
from collections.abc import Callable

from shared import console
from shared.engines.install import has_gpu, install
from shared.engines.settings import API_KEY_VARIABLE, EngineSettings
from shared.errors import InputError, JobError, did_you_mean
from shared.flags import parse_settings
from shared.settings import ENV_PREFIX, flag
from tools import compose, kubernetes
from tools.submission import Submission, settings_class

_GIVEN = "MAKE_GIVEN_"
# The variables that say where a job runs, by runner.
_PLACEMENT = {"local": (), "docker": ("GPU", "IMAGE"), "k8s": ("GPU", "IMAGE", "NAMESPACE", "QUEUE")}


def launch(job: str, variables: dict[str, str]) -> None:
    runner = variables.pop("RUNNER", "") or os.environ.get("RUNNER") or "local"
    if runner not in _PLACEMENT:
        raise InputError(f"RUNNER is {runner!r}. Choose from {', '.join(_PLACEMENT)}.")
    placement = {name: value for name in _PLACEMENT[runner] if (value := variables.pop(name, ""))}
    for secret in variables.keys() & {"HF_TOKEN", API_KEY_VARIABLE}:
        os.environ[secret] = variables.pop(secret)
    kind = settings_class(job)
    if variables.pop("HELP", ""):
        parse_settings(job, kind, ["--help"])

    fields = [*kind.model_fields, "config"]
    values = {name: os.environ.get(ENV_PREFIX + name.upper(), "") for name in fields if runner != "local"}
    for name, value in variables.items():
        field = name.lower().replace("-", "_")
        if name in _PLACEMENT["k8s"]:
            raise InputError(f"{name} has no meaning with RUNNER={runner}. See docs/deployment.md.")
        if field not in fields:
            hint = did_you_mean(name.upper(), [*map(str.upper, fields), "RUNNER", *_PLACEMENT["k8s"]])
            raise InputError(f"{job} has no setting {name}.{hint} `make {job} HELP=1` lists them.")
        values[field] = value
    values = {name: value for name, value in values.items() if value}
    flags = [f"{flag(name)}={value}" for name, value in values.items()]
    if runner == "local":
        if issubclass(kind, EngineSettings):
            settings = parse_settings(job, kind, flags)
            if engine := settings.engine_to_start():
                install(engine, has_gpu() and settings.device != "cpu")
        os.execv(sys.executable, [sys.executable, "-m", "jobs", job, *flags])
    # A mistake shows here, and not after an image was pulled and a GPU waited for.
    submission = Submission(job, values, placement, parse_settings(job, kind, flags))
    (compose.run if runner == "docker" else kubernetes.submit)(submission)


def with_make_variables(action: Callable[[str, dict[str, str]], None]) -> int:
    names = sorted(name for name in os.environ if name.startswith(_GIVEN))
    try:
        action(sys.argv[1], {name.removeprefix(_GIVEN): os.environ.pop(name) for name in names})
    except JobError as error:
        console.error(str(error))
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(with_make_variables(launch))
