"""The volume claim: creating it, checking it before a Job waits for a GPU, and copying files to it and from it."""

import copy
import json
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from shared.errors import EXIT_CHECK, InputError, JobError, OutsideError
from shared.files import read_json_or_empty, sha256
from shared.logs import logger, track
from shared.run.latest import link_latest
from tools import file_stream
from tools.kubectl import Kubectl
from tools.manifests import COMPONENT, WORKSPACE, Manifests, render, upload_target, without_gpu
from tools.submission import is_on, program

_BIND_SECONDS, _ANSWER_SECONDS, _START_SECONDS, _LIFE_SECONDS = 20, 30, 1800, 12 * 3600
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def apply_site(found: Manifests) -> Any:
    """Apply what submissions share, and return the claim. One that exists may have been sized by hand, and stays."""
    kubectl = found.kubectl
    claims = [each for each in found.site if each["kind"] == "PersistentVolumeClaim"]
    if others := [each for each in found.site if each not in claims]:
        Kubectl()("apply", manifest={"apiVersion": "v1", "kind": "List", "items": others})  # each has its namespace
    for claim in claims:
        if not kubectl.get("persistentvolumeclaim", claim["metadata"]["name"]):
            kubectl("create", manifest=claim)
            if "ReadWriteMany" in claim["spec"]["accessModes"] and not claim["spec"].get("storageClassName"):
                _require_bound(kubectl, claim["metadata"]["name"])
    return _held(found)


def _held(found: Manifests) -> Any:
    held = found.kubectl.get("persistentvolumeclaim", found.claim)
    if not held:
        raise InputError(f"There is no claim {found.claim}. Give the OVERLAY or NAMESPACE in which the Jobs run.")
    return held


def _require_bound(kubectl: Kubectl, name: str) -> None:
    """Take a new claim away again if no volume comes for it, because its class cannot be changed."""
    deadline = time.monotonic() + _BIND_SECONDS
    while kubectl.get("persistentvolumeclaim", name)["status"]["phase"] != "Bound":
        if time.monotonic() > deadline:
            kubectl("delete", "persistentvolumeclaim", name, "--wait=false")
            raise InputError(
                f"The claim {name} must be ReadWriteMany, and the default storage class gives no such volume. Set "
                "storageClassName to that of a shared file system in your OVERLAY, as k8s/site shows."
            )
        time.sleep(1)


def _copy_pod(found: Manifests) -> Any:
    """An idle pod with the Job's image, identity and volumes, and without its GPU, secrets and sidecars."""
    found = copy.deepcopy(found)
    without_gpu(found)
    job, pod = found.own["Job"], found.pod
    kept = [volume["name"] for volume in pod["volumes"] if volume["name"] not in ("settings", "shm")]
    container = {
        name: found.container[name] for name in ("name", "image", "securityContext") if name in found.container
    }
    container |= {
        "command": ["sleep", str(_LIFE_SECONDS)],
        "workingDir": WORKSPACE,
        "volumeMounts": [mount for mount in found.container["volumeMounts"] if mount["name"] in kept],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
    }
    pod |= {"containers": [container], "initContainers": [], "subdomain": ""}
    pod |= {"volumes": [volume for volume in pod["volumes"] if volume["name"] in kept]}
    pod |= {"activeDeadlineSeconds": _LIFE_SECONDS, "terminationGracePeriodSeconds": 1}
    metadata = job["spec"]["template"]["metadata"] | {"name": f"strop-copy-{secrets.token_hex(4)}"}
    metadata["labels"][COMPONENT] = "copy"
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


@contextmanager
def _in_pod(found: Manifests, seconds: float) -> Iterator[list[str]]:
    """Yield the command that runs file_stream.py on the claim. Raises TimeoutError if the pod does not start."""
    kubectl, manifest = found.kubectl, _copy_pod(found)
    name, deadline, said = manifest["metadata"]["name"], time.monotonic() + seconds, ""
    try:
        kubectl("create", manifest=manifest)
        while (pod := kubectl.get("pod", name)) and pod["status"]["phase"] == "Pending":
            reason = kubectl.why_pending(pod)
            if any(word in json.dumps(pod["status"]) for word in _NO_IMAGE):
                raise InputError(
                    f"The cluster cannot pull the image: {reason}. Push it, and name it in OVERLAY or IMAGE."
                )
            if time.monotonic() > deadline:
                raise TimeoutError(f"A pod on the claim {found.claim} is still waiting for: {reason}")
            if reason != said:
                logger.info(f"The pod {name} waits for: {(said := reason)}")
            time.sleep(0.5)
        source = Path(file_stream.__file__).read_text()
        yield [program("kubectl"), *kubectl.words("exec", "--stdin", name, "--", "python3", "-c", source)[1:]]
    finally:
        with suppress(OutsideError):
            kubectl("delete", "pod", name, "--ignore-not-found", "--wait=false")


def _check_ended(process: Any, message: bytes) -> None:
    said = message.decode(errors="replace").partition("command terminated")[0].strip().rstrip(".")
    if process.returncode == file_stream.EXIT_UNWRITABLE:
        raise InputError(
            f"The Jobs' user may not use the claim: {said}. fsGroup skips shared volumes, so give that user its root "
            "in the storage class or on the server, or set the OVERLAY's runAsUser to its owner."
        )
    if process.returncode:
        raise (InputError if process.returncode == file_stream.EXIT_REFUSED else OutsideError)(f"On the claim: {said}.")


def missing_on_claim(found: Manifests, paths: list[str]) -> list[str]:
    """Refuse a claim that the Job's user cannot write to, and return those of the paths that it lacks."""
    try:
        with _in_pod(found, _ANSWER_SECONDS) as command:
            process = subprocess.run([*command, "check", *paths], input=b"", capture_output=True, check=False)
    except TimeoutError as error:
        logger.warning(f"{error}. So it is not checked that the Job can write there and finds its inputs.")
        return []
    _check_ended(process, process.stderr)
    return list(json.loads(process.stdout))


def _on_claim(name: str, path: str) -> str:
    relative = PurePosixPath(WORKSPACE, path)
    if path.startswith("~") or ".." in relative.parts or not relative.is_relative_to(WORKSPACE):
        raise InputError(f"{name}={path} is not on the claim. Give a path such as data/NAME or runs/JOB/latest.")
    return str(relative.relative_to(WORKSPACE))


def upload(variables: dict[str, str]) -> None:
    if "FROM" not in variables:
        raise InputError("Name a file or a folder, as in `make upload FROM=chats.jsonl`.")
    source, given = Path(variables["FROM"]).expanduser(), variables.get("TO", "")
    target = _on_claim("TO", (given + source.name * given.endswith("/")) or str(upload_target(source)))
    mode = "overwrite" if is_on(variables, "OVERWRITE") else "keep"
    try:
        chunks, count = file_stream.stream(source, (".git",))
    except file_stream.RefusedError as error:
        raise InputError(f"{error}.") from None
    found = render("sft", variables)
    apply_site(found)
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with (
        _in_pod(found, _START_SECONDS) as command,
        subprocess.Popen([*command, "receive", target, mode], **pipes) as pod,
    ):
        assert pod.stdin
        with suppress(BrokenPipeError):  # the pod says why
            pod.stdin.writelines(track(chunks, "Uploading, in MiB", count))
        written, message = pod.communicate()
    _check_ended(pod, message)
    logger.info(f"{source} is on the claim {found.claim} as {written.decode().strip()}. Give a Job that path.")


def _check_digests(folder: Path) -> None:
    outputs = [(path.parent, read_json_or_empty(path).get("outputs", {})) for path in folder.rglob("report.json")]
    for run, digests in outputs:
        for name, digest in digests.items():
            if not (run / name).exists() or sha256(run / name) != digest:
                problem = f"{(run / name).relative_to(folder)} on the claim is not the one that its report.json checked"
                raise JobError(f"{problem}, so nothing was fetched. Run the job again.", EXIT_CHECK)
    if outputs:
        logger.info(f"Outputs that match their report's digest: {sum(len(digests) for _, digests in outputs)}")
    else:
        logger.warning("There is no report.json in it, so only the copy is checked, and not that a job has passed it.")


def fetch(variables: dict[str, str]) -> None:
    if "RUN" not in variables:
        raise InputError("Name a run on the claim, as in `make fetch RUN=runs/qat/latest`.")
    found, source = render("sft", variables), _on_claim("RUN", variables["RUN"])
    target = Path(variables["TO"]).expanduser() if "TO" in variables else None
    overwrite = is_on(variables, "OVERWRITE")
    _held(found)
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        _in_pod(found, _START_SECONDS) as command,
        subprocess.Popen([*command, "send", source, "checkpoint", ".lock"], **pipes) as pod,
    ):
        assert pod.stdout and pod.stderr
        try:
            target = file_stream.receive(
                pod.stdout,
                target,
                overwrite,
                lambda chunks, size: track(chunks, "Fetching, in MiB", size),
                _check_digests,
            )
        except file_stream.RefusedError as error:
            raise InputError(f"{error}.") from None
        except EOFError as error:
            pod.stdout.close()
            message = pod.stderr.read()
            pod.wait()
            _check_ended(pod, message)
            raise OutsideError(f"{error}. Repeat the command.") from None
    link_latest(target.absolute().parent.name, target)
    logger.info(f"{source} of the claim {found.claim} is now in {target}.")
