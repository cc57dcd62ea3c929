"""`make JOB NAME=value ...`: turns Make's variables into flags, and runs the job here, in Docker or on Kubernetes."""

import os
import sys
from collections.abc import Callable, Collection

from pydantic import ValidationError

from jobs import settings_class
from shared.config.parsing import check_not_empty, locate_config, parse_settings
from shared.config.settings import ENV_PREFIX, JobSettings, flag
from shared.engines.install import has_gpu, install
from shared.engines.settings import API_KEY_VARIABLE, EngineSettings
from shared.errors import InputError, did_you_mean
from shared.logs import exit_code_of
from tools import compose, kubernetes
from tools.submission import ROOT, Submission

_GIVEN = "MAKE_GIVEN_"
# The variables that say where a job runs, by runner.
_PLACEMENT = {"local": (), "docker": ("GPU", "IMAGE"), "k8s": ("GPU", "IMAGE", "NAMESPACE", "QUEUE")}
# With the Secret and its key that stand for each on Kubernetes.
SECRETS = {"HF_TOKEN": "strop-hub --from-file=token", API_KEY_VARIABLE: "strop-engine --from-file=key"}
# Launchers of ranks, GNU screen and Azure Pipelines set these, and are known by another variable of theirs.
_SET_TOGETHER_WITH = {"RANK": "WORLD_SIZE", "NODE_RANK": "WORLD_SIZE", "WINDOW": "STY", "SYSTEM": "TF_BUILD"}


def check_environment(job: str, kind: type[JobSettings], given: Collection[str]) -> None:
    """Refuse a setting that stands before `make`, as in `DATA=x make sft`. It would be ignored."""
    for name in map(str.upper, [*kind.model_fields, "config"]):
        if (
            name in os.environ
            and name not in (*given, "VERBOSE", "QUIET")
            and not _is_another_programs(name, job, kind)
        ):
            raise misplaced(name)


def misplaced(name: str) -> InputError:
    return InputError(
        f"{name} is set in the environment, and Make takes settings only after its target: `make TARGET {name}=VALUE`. "
        f"If it is meant for another program, use `env -u {name} make ...`."
    )


def _is_another_programs(name: str, job: str, kind: type[JobSettings]) -> bool:
    """Whether a variable is not meant for the job: a plain word, such as DEVICE, whose value the setting refuses."""
    if _SET_TOGETHER_WITH.get(name, "") in os.environ:
        return True
    if "_" in name or not os.environ[name].strip():
        return False
    try:
        if name == "CONFIG":
            locate_config(os.environ[name], ROOT / "jobs" / job / "recipes")
        else:
            kind.model_validate({name.lower(): os.environ[name]})
    except ValidationError as error:
        return any(problem["loc"][:1] == (name.lower(),) for problem in error.errors())
    except InputError:
        return True
    return False


def install_engine(settings: JobSettings) -> None:
    engine = settings.engine_to_start() if isinstance(settings, EngineSettings) else None
    if engine:
        install(engine, has_gpu() and settings.device != "cpu")


def launch(job: str, variables: dict[str, str]) -> None:
    kind, given = settings_class(job), {name.upper() for name in variables}
    check_not_empty("RUNNER", variables.get("RUNNER"))
    runner = variables.pop("RUNNER", "") or os.environ.get("RUNNER") or "local"
    if runner not in _PLACEMENT:
        raise InputError(f"RUNNER is {runner!r}. Choose from {', '.join(_PLACEMENT)}.")
    for secret in sorted(variables.keys() & SECRETS):
        if runner == "k8s":
            raise InputError(
                f"{secret} does not reach a Kubernetes Job from Make's line. Leave it out, and store it once with "
                f"`kubectl create secret generic {SECRETS[secret]}=FILE`, in the Job's namespace."
            )
        os.environ[secret] = variables.pop(secret)
    if variables.pop("HELP", ""):
        parse_settings(job, kind, ["--help"])
    for name, value in variables.items():
        check_not_empty(name, value)
    check_environment(job, kind, given)
    for name in _PLACEMENT[runner]:
        if name in os.environ and name not in given and (runner, name) != ("docker", "IMAGE"):  # Compose reads that
            raise misplaced(name)
    placement = {name: variables.pop(name) for name in _PLACEMENT[runner] if name in variables}

    fields = [*kind.model_fields, "config"]
    inherited = {name: os.environ.get(ENV_PREFIX + name.upper()) for name in fields if runner != "local"}
    values = {name: value for name, value in inherited.items() if value}
    for name, value in variables.items():
        field = name.lower().replace("-", "_")
        if name in _PLACEMENT["k8s"]:
            raise InputError(f"{name} has no meaning with RUNNER={runner}. See docs/deployment.md.")
        if field not in fields:
            hint = did_you_mean(name.upper(), [*map(str.upper, fields), "RUNNER", *_PLACEMENT["k8s"]])
            raise InputError(f"{job} has no setting {name}.{hint} `make {job} HELP=1` lists them.")
        values[field] = value
    values = {name: values[name] for name in fields if name in values}
    flags = [f"{flag(name)}={value}" for name, value in values.items()]
    if runner == "local":
        if issubclass(kind, EngineSettings):
            install_engine(parse_settings(job, kind, flags))
        os.execv(sys.executable, [sys.executable, "-m", "jobs", job, *flags])
    # A mistake shows here, and not after an image was pulled and a GPU waited for.
    submission = Submission(job, values, placement, parse_settings(job, kind, flags))
    (compose.run if runner == "docker" else kubernetes.submit)(submission)


def with_make_variables(action: Callable[[str, dict[str, str]], None]) -> int:
    names = sorted(name for name in os.environ if name.startswith(_GIVEN))
    variables = {name.removeprefix(_GIVEN): os.environ.pop(name) for name in names}
    return exit_code_of(lambda: action(sys.argv[1], variables))


if __name__ == "__main__":
    sys.exit(with_make_variables(launch))
