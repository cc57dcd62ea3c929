"""RUNNER=k8s: one Job from the overlay's manifests, under a name of its own."""

import secrets
import subprocess
import time
from typing import Any

import yaml

from shared import console
from shared.config_file import locate_config
from shared.errors import OutsideError
from shared.settings import flag
from tools.submission import ROOT, Submission, program

_OVERLAYS = ROOT / "k8s" / "overlays"
_COMPONENT = "app.kubernetes.io/component"


def _kubectl(*arguments: str, manifest: Any = None) -> str:
    text = yaml.safe_dump(manifest) if manifest else ""
    process = subprocess.run([program("kubectl"), *arguments], input=text, capture_output=True, text=True, check=False)
    if process.returncode:
        raise OutsideError(f"kubectl failed: {process.stderr.strip()}")
    if process.stderr.strip():
        console.warn(process.stderr.strip())
    return process.stdout


def manifests(submission: Submission, name: str) -> dict[str, Any]:
    """The volume claim, the Job and its ConfigMap, by kind."""
    overlay = _OVERLAYS / submission.gpu(sorted(path.name for path in _OVERLAYS.iterdir()))
    rendered = yaml.safe_load_all(_kubectl("kustomize", str(overlay)))
    found = {it["kind"]: it for it in rendered if it["metadata"]["labels"][_COMPONENT] in (submission.job, "storage")}
    job, settings, values = found["Job"], found["ConfigMap"], dict(submission.values)
    pod = job["spec"]["template"]["spec"]
    job["metadata"]["name"] = settings["metadata"]["name"] = name
    next(volume for volume in pod["volumes"] if volume["name"] == "settings")["configMap"]["name"] = name
    if config := values.pop("config", None):
        content = locate_config(config, ROOT / "jobs" / submission.job / "recipes").read_bytes()
        # Through the parser and back, because a ConfigMap holds only UTF-8.
        settings["data"]["settings.yaml"] = yaml.serialize_all(yaml.compose_all(content), allow_unicode=True)
    container = pod["containers"][0]
    # Kubernetes would expand $(NAME) in an argument; $$ stands for a plain dollar sign.
    container["args"] += [f"{flag(field)}={value.replace('$', '$$')}" for field, value in values.items()]
    limits = container["resources"]["limits"]
    gpus = max(getattr(submission.settings, name, 1) for name in ("gpus", "tp"))
    limits.update({resource: gpus for resource in limits if resource.endswith("/gpu")})
    container["image"] = submission.placement.get("IMAGE", container["image"])
    return found


def submit(submission: Submission) -> None:
    name = f"strop-{submission.job}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"
    found = manifests(submission, name)
    where = [f"--namespace={submission.placement['NAMESPACE']}"] if "NAMESPACE" in submission.placement else []
    # A claim that exists may have been sized or classed by hand, so it is left alone.
    claim = found["PersistentVolumeClaim"]
    if not _kubectl(*where, "get", "--ignore-not-found", "--output=name", "--filename=-", manifest=claim):
        _kubectl(*where, "create", "--filename=-", manifest=claim)
    _kubectl(*where, "create", "--filename=-", manifest=found["ConfigMap"])
    try:
        uid = _kubectl(*where, "create", "--filename=-", "--output=jsonpath={.metadata.uid}", manifest=found["Job"])
    except OutsideError:
        _kubectl(*where, "delete", "configmap", name)
        raise
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}  # deleting the Job then deletes both
    _kubectl(*where, "patch", "configmap", name, "--patch", yaml.safe_dump({"metadata": {"ownerReferences": [owner]}}))
    out = submission.values.get("out", f"runs/{submission.job}/{name}-{uid}")
    console.say(f"Submitted {name}. It writes to {out} on the claim {claim['metadata']['name']}.")
    console.say(f"Follow it with: {' '.join(['kubectl', *where])} logs --follow job/{name}")
