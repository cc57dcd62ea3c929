"""RUNNER=docker: the job as `docker compose run`, with the files that it names mounted; and `make image`."""

import glob
import os
import subprocess
from pathlib import Path

from shared.config.settings import flag
from shared.errors import InputError, OutsideError
from tools.submission import INPUTS, ROOT, Submission, choose_gpu, is_on, pairs, program

_OVERRIDES = {"nvidia": [], "amd": ["docker-compose.rocm.yml"], "none": ["docker-compose.cpu.yml"]}
_FOLDERS = ("DATA_DIR", "MODEL_CACHE")
READ_BY_COMPOSE = ("IMAGE", *_FOLDERS, "CUDA_VISIBLE_DEVICES", "BASE_IMAGE", "PIP_NO_INDEX")


def _compose(placement: dict[str, str]) -> list[str]:
    files = ["docker-compose.yml", *_OVERRIDES[choose_gpu(placement, list(_OVERRIDES))]]
    return [program("docker"), "compose", *(f"--file={ROOT / file}" for file in files)]


def _environment(placement: dict[str, str]) -> dict[str, str]:
    environment = os.environ | {name: placement[name] for name in READ_BY_COMPOSE if name in placement}
    for name in filter(environment.get, _FOLDERS):
        folder = Path(environment[name]).expanduser().resolve()  # Compose takes a bare name for a volume's
        if not folder.is_dir():
            raise InputError(f"{name} is {environment[name]}, which is no folder. Name one that exists.")
        environment[name] = str(folder)
    return environment


def command(submission: Submission) -> list[str]:
    if submission.nodes > 1:
        raise InputError("Compose keeps a job on one machine. For NODES, use RUNNER=k8s, or no RUNNER on each node.")
    compose, flags, mounts = _compose(submission.placement), [], {}
    paths = submission.settings.model_dump(include={"out", *INPUTS}, exclude_unset=True, exclude_none=True)
    for name, value in pairs(submission.values | paths):
        path = Path(value).expanduser()
        # The service mounts these two, at the same relative paths.
        mounted = path.parts[:1] in (("runs",), ("data",)) and path.resolve().is_relative_to(ROOT / path.parts[0])
        if name == "out" and not (mounted and path.parts[0] == "runs"):
            path.mkdir(parents=True, exist_ok=True)  # Docker would make it root's
            value = str(path.resolve())
            mounts[value] = "rw"
        elif name in ("config", *INPUTS) and not mounted and (path.exists() or glob.glob(str(path), recursive=True)):
            value = str(path.resolve())
            mounts.setdefault(str(next(at for at in (Path(value), *Path(value).parents) if at.exists())), "ro")
            # The files of a model in the hub's cache are links into a folder beside it.
            for link in filter(Path.is_symlink, path.glob("*") if path.is_dir() else ()):
                mounts.setdefault(str(link.resolve().parent), "ro")
        flags.append(f"{flag(name)}={value}")
    for folder in mounts:
        if ":" in folder:
            raise InputError(f"Docker cannot mount {folder}, whose name has a colon. Rename it, or move it to data/.")
    volumes = [f"--volume={folder}:{folder}:{mode}" for folder, mode in mounts.items()]
    return [*compose, "run", "--rm", *volumes, submission.job, *flags]


def run(submission: Submission) -> None:
    environment, words = _environment(submission.placement), command(submission)
    os.execve(words[0], words, environment)


def build_image(variables: dict[str, str]) -> None:
    environment, pushes = _environment(variables), is_on(variables, "PUSH")
    if pushes and not environment.get("IMAGE"):
        raise InputError("PUSH needs a name to push to. Add IMAGE=REPOSITORY/strop:TAG.")
    commands = [[*_compose(variables), "build", "qat"]]  # all services share one image
    commands += [[program("docker"), "push", environment["IMAGE"]]] if pushes else []
    for words in commands:
        if subprocess.run(words, env=environment, check=False).returncode:
            raise OutsideError(f"docker {words[1]} failed. Its own message is above.")
