"""RUNNER=k8s: submit one Job, and with WAIT follow it to its end."""

import shlex
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import yaml

from shared.errors import InputError, Interrupted, JobError, OutsideError
from shared.files import temporary_folder
from shared.logs import configure_logging, logger
from tools.claim import apply_site, missing_on_claim
from tools.kubectl import Kubectl
from tools.manifests import Manifests, exists_here, for_submission, make_command, not_uploaded, site_settings
from tools.submission import Submission, is_on, program

_FIRST_NODE = "batch.kubernetes.io/job-completion-index"
_UNREACHABLE_SECONDS = 300
_KILLED = 137


def submit(submission: Submission) -> None:
    renders, waits = (is_on(submission.placement, name) for name in ("RENDER", "WAIT"))
    if renders and waits:
        raise InputError("RENDER submits nothing to WAIT for. Leave one out.")
    configure_logging(to_stderr=renders)
    with temporary_folder() as folder:
        if "OVERLAY" in submission.placement and "config" not in submission.values:
            (folder / "overlay.yaml").write_text(site_settings(submission.job, submission.placement), "utf-8")
            submission = replace(submission, values=submission.values | {"config": str(folder / "overlay.yaml")})
        found = for_submission(submission)
    if renders:
        print(yaml.safe_dump_all([*found.site, *_in_order(found)], allow_unicode=True), end="")
        return
    kubectl, name = found.kubectl, found.own["Job"]["metadata"]["name"]
    earlier = kubectl.get("job", name)
    if earlier and not _outcome(earlier):
        logger.info(f"This command is running already, as {name}.")
    else:
        _check_claim(submission, found, apply_site(found))
        _create(found)
        logger.info(f"Submitted {name}.")
    logs = [f"--selector=job-name={name},{_FIRST_NODE}=0", "--tail=-1"] if submission.nodes > 1 else [f"job/{name}"]
    logger.info(f"Follow it with: {shlex.join(kubectl.words('logs', '--follow', *logs))}")
    if waits:
        try:
            _wait(kubectl, name)
        except Interrupted as stop:
            delete = shlex.join(kubectl.words("delete", "job", name))
            raise JobError(
                f"The Job goes on. The same command follows it, and `{delete}` ends it.", stop.exit_code
            ) from None
    if not submission.settings.dry_run:
        out = submission.settings.out or f"runs/{submission.job}/latest"
        logger.info(f"Fetch its result with: {make_command('fetch', submission.placement, RUN=out)}")


def _check_claim(submission: Submission, found: Manifests, claim: Any) -> None:
    """A pod looks at a shared volume, and for inputs that exist here and may not have been uploaded."""
    is_shared = "ReadWriteMany" in claim["spec"]["accessModes"]
    if submission.nodes > 1 and not is_shared:
        raise InputError(
            f"The nodes share their run folder, and the claim {found.claim} is not ReadWriteMany. "
            "Replace it with one that is, as k8s/site shows, or submit to another NAMESPACE."
        )
    made_by_steps = f"{submission.settings.out}/" if submission.job == "pipeline" else ()
    local = {
        value: name for name, value in submission.inputs() if exists_here(value) and not value.startswith(made_by_steps)
    }
    for value in missing_on_claim(found, list(local)) if is_shared or local else ():
        raise not_uploaded(submission, local[value], value)


def _in_order(found: Manifests) -> list[Any]:
    """The Job comes last, so that no pod ever runs without the others."""
    return [found.own[kind] for kind in ("NetworkPolicy", "ConfigMap", "Job") if kind in found.own]


def _create(found: Manifests) -> None:
    """A Job of the same command that has ended gives way. Its run folder stays."""
    kubectl, (*parts, job) = found.kubectl, _in_order(found)
    name, kinds = job["metadata"]["name"], [part["kind"] for part in parts]
    kubectl("delete", ",".join(["Job", *kinds]), name, "--ignore-not-found")
    try:
        for part in parts:
            kubectl("create", manifest=part)
        uid = kubectl("create", "--output=jsonpath={.metadata.uid}", manifest=job)
    except OutsideError:
        with suppress(OutsideError):
            kubectl("delete", ",".join(kinds), name, "--ignore-not-found")
        raise
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}  # deleting the Job then deletes all
    for kind in kinds:
        kubectl("patch", kind, name, "--patch", yaml.safe_dump({"metadata": {"ownerReferences": [owner]}}))


def _outcome(job: Any) -> Any:
    """The condition with which a Job has ended, or None."""
    conditions = job["status"].get("conditions", ())
    return next(
        (each for each in conditions if each["type"] in ("Complete", "Failed") and each["status"] == "True"), None
    )


def _wait(kubectl: Kubectl, name: str) -> None:
    """Show the log of each pod of node 0 in turn. Raises with the job's exit code unless that is 0."""
    shown: dict[str, float] = {}  # until when each pod's log was followed
    said, reached = "", time.monotonic()
    while True:
        try:
            job = kubectl.get("job", name)
            if not job:
                raise JobError(f"{name} has been deleted. The same command resumes its run.")
            pods = kubectl.items("pods", f"--selector=batch.kubernetes.io/controller-uid={job['metadata']['uid']}")
            for pod in (pod for pod in pods if pod["metadata"]["labels"].get(_FIRST_NODE, "0") == "0"):
                _show_log(kubectl, pod, shown)
            if outcome := _outcome(job):
                return _end(outcome, pods)
            pending = [kubectl.why_pending(pod) for pod in pods if pod["status"]["phase"] == "Pending"]
            reason = pending[0] if pending else "" if pods else kubectl.last_warning(name) or "admission"
            if reason not in ("", said):
                logger.info(f"{name} waits for: {reason}")
            said, reached = reason, time.monotonic()
        except OutsideError:
            if time.monotonic() - reached > _UNREACHABLE_SECONDS:
                raise
        time.sleep(1)


def _show_log(kubectl: Kubectl, pod: Any, shown: dict[str, float]) -> None:
    """Follow it, and take it up again where an idle connection was cut."""
    name, phase = pod["metadata"]["name"], pod["status"]["phase"]
    if phase == "Running" or (phase != "Pending" and name not in shown):
        since = [f"--since={int(time.monotonic() - shown[name]) + 1}s"] if name in shown else []
        words = kubectl.words("logs", "--follow", "--container=job", *since, name)
        subprocess.run([program("kubectl"), *words[1:]], stdin=subprocess.DEVNULL, check=False)
        shown[name] = time.monotonic()
        time.sleep(2 if phase == "Running" else 0)  # the pod's status lags behind its log


def _end(outcome: Any, pods: list[Any]) -> None:
    if outcome["type"] == "Complete":
        return
    statuses = [each for pod in pods for each in pod["status"].get("containerStatuses", ()) if each["name"] == "job"]
    ends = [each["state"]["terminated"] for each in statuses if each["state"].get("terminated", {}).get("exitCode")]
    if any(end.get("reason") == "OOMKilled" for end in ends):
        limit = next(each for each in pods[-1]["spec"]["containers"] if each["name"] == "job")["resources"]["limits"]
        raise JobError(
            f"The pod was killed for memory, at its limit of {limit.get('memory')}. Raise that in your OVERLAY; "
            "DRY_RUN=1 estimates the need. The same settings then resume the run.",
            _KILLED,
        )
    codes = [end["exitCode"] for end in ends]
    code = next((code for code in codes if code in (2, 3)), codes[-1] if codes else 1)  # those two end every node
    raise JobError(f"The Job failed with exit code {code}: {outcome.get('message')}", code)
