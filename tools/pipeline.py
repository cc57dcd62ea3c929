"""`make pipeline NAME=value ...`: turns Make's variables into the flags of `strop pipeline`."""

import os
import sys

from jobs import job_names, settings_class
from jobs.pipeline_steps import PipelineSettings, plan
from shared.config.parsing import check_not_empty
from shared.config.settings import flag
from shared.errors import InputError, did_you_mean
from tools.launch import SECRETS, check_environment, install_engine, misplaced, with_make_variables


def flags_for(given: dict[str, str]) -> list[str]:
    """QAT_LAYERS=7,8 is the layers of the step qat."""
    names = ((job, name) for job in job_names() for name in (*settings_class(job).model_fields, "config"))
    of_steps = {f"{job}_{name}".upper(): f"--set={job}.{name}" for job, name in names}
    known = of_steps | {name.upper(): flag(name) for name in (*PipelineSettings.model_fields, "config")}
    for name, value in given.items():
        if name not in known:
            raise InputError(f"pipeline has no setting {name}.{did_you_mean(name, known)} See docs/pipeline.md.")
        check_not_empty(name, value)
    for name in sorted(os.environ.keys() & of_steps.keys() - given.keys()):
        raise misplaced(name)
    check_environment("pipeline", PipelineSettings, given)
    return [f"{known[name]}={value}" for name, value in given.items()]


def launch(_: str, given: dict[str, str]) -> None:
    os.environ.update({name: given.pop(name) for name in SECRETS if name in given})
    flags, environment = ["--help"] if given.pop("HELP", "") else flags_for(given), dict(os.environ)
    for step in plan(flags)[1]:
        install_engine(step.settings())
    os.execve(sys.executable, [sys.executable, "-m", "jobs", "pipeline", *flags], environment)


if __name__ == "__main__":
    sys.exit(with_make_variables(launch))
