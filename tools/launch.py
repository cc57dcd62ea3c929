"""`make TARGET NAME=value ...`: turns Make's variables into flags, and runs a job here, in Docker or on Kubernetes."""

import os
import sys
from collections.abc import Collection

from pydantic import ValidationError

from jobs import job_names, settings_class
from jobs.pipeline_steps import PipelineSettings
from shared.config.parsing import check_not_empty, locate_config, parse_settings
from shared.config.settings import ENV_PREFIX, JobSettings
from shared.engines.install import has_gpu, install
from shared.engines.settings import API_KEY_VARIABLE
from shared.errors import InputError, OutsideError, did_you_mean
from shared.logs import exit_code_of
from tools import claim, compose, kubernetes
from tools.submission import ROOT, Submission, Values, flags

_GIVEN = "MAKE_GIVEN_"
# The variables that say where a job runs, by runner.
_CLUSTER = ("OVERLAY", "GPU", "IMAGE", "NAMESPACE")
_PLACEMENT = {
    "local": (),
    "docker": ("GPU", *compose.READ_BY_COMPOSE),
    "k8s": (*_CLUSTER, "QUEUE", "RENDER", "WAIT"),
}
# The targets that are no job, with their variables.
_COMMANDS = {
    "upload": (claim.upload, ("FROM", "TO", "OVERWRITE", "RUNNER", *_CLUSTER)),
    "fetch": (claim.fetch, ("RUN", "TO", "OVERWRITE", "RUNNER", *_CLUSTER)),
    "image": (compose.build_image, ("GPU", "IMAGE", "PUSH", "BASE_IMAGE", "PIP_NO_INDEX")),
}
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
    for engine in settings.engines_to_start():
        install(engine, has_gpu() and settings.device != "cpu")


def _check_placement(names: Collection[str], given: Collection[str], for_compose: bool) -> None:
    for name in names:
        if (
            name in os.environ
            and name not in (*given, "RUNNER")
            and not (for_compose and name in compose.READ_BY_COMPOSE)
        ):
            raise misplaced(name)


def values_of(job: str, variables: dict[str, str], runner: str = "local") -> Values:
    """The settings that the variables give. In a pipeline, QAT_LAYERS=7,8 is the layers of the step qat."""
    fields = [*_kind(job).model_fields, "config"]
    steps = [(step, [*settings_class(step).model_fields, "config"]) for step in job_names() if job == "pipeline"]
    of_steps = {f"{step}_{name}".upper(): f"{step}.{name}" for step, names in steps for name in names}
    for name in sorted(os.environ.keys() & of_steps.keys() - variables.keys()):
        raise misplaced(name)
    inherited = {name: os.environ.get(ENV_PREFIX + name.upper()) for name in fields if runner != "local"}
    values: Values = {name: value for name, value in inherited.items() if value}
    placing = {name for names in _PLACEMENT.values() for name in names}
    for name, value in variables.items():
        field = name.lower().replace("-", "_")
        if name in placing:
            raise InputError(f"{name} has no meaning with RUNNER={runner}. See docs/deployment.md.")
        if name in of_steps or field == "set":
            values["set"] = (*values.get("set", ()), value if field == "set" else f"{of_steps[name]}={value}")
        elif field in fields:
            values[field] = value
        if name not in of_steps and field not in fields:
            hint = did_you_mean(name.upper(), [*map(str.upper, fields), *of_steps, "RUNNER", *sorted(placing)])
            raise InputError(f"{job} has no setting {name}.{hint} `make {job} HELP=1` lists them.")
    return {name: values[name] for name in fields if name in values}


def _kind(job: str) -> type[JobSettings]:
    return PipelineSettings if job == "pipeline" else settings_class(job)


def launch(job: str, variables: dict[str, str]) -> None:
    given = {name.upper() for name in variables}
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
        parse_settings(job, _kind(job), ["--help"])
    for name, value in variables.items():
        check_not_empty(name, value)
    check_environment(job, _kind(job), given)
    _check_placement(_PLACEMENT[runner], given, runner == "docker")
    placement = {name: variables.pop(name) for name in _PLACEMENT[runner] if name in variables}
    submission, environment = Submission(job, values_of(job, variables, runner), placement), dict(os.environ)
    if runner == "local":
        for settings in submission.parsed:
            install_engine(settings)
        os.execve(sys.executable, [sys.executable, "-m", "jobs", job, *flags(submission.values)], environment)
    # These parse the settings, so a mistake shows here, and not after an image was pulled and a GPU waited for.
    (compose.run if runner == "docker" else kubernetes.submit)(submission)


def run_command(target: str, variables: dict[str, str]) -> None:
    action, known = _COMMANDS[target]
    for name, value in variables.items():
        if name not in known:
            raise InputError(f"{target} takes no {name}.{did_you_mean(name, known)} It takes {', '.join(known)}.")
        check_not_empty(name, value)
    _check_placement(known, variables, target == "image")
    try:
        action(variables)
    except (TimeoutError, EOFError) as error:
        raise OutsideError(f"{error}.") from None


if __name__ == "__main__":
    names = sorted(name for name in os.environ if name.startswith(_GIVEN))
    given = {name.removeprefix(_GIVEN): os.environ.pop(name) for name in names}
    sys.exit(exit_code_of(lambda: (run_command if sys.argv[1] in _COMMANDS else launch)(sys.argv[1], given)))
