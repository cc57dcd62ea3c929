"""From an overlay to the objects of one submission. Nothing here touches a cluster."""

import glob
import hashlib
import json
import os
import posixpath
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from jobs import job_names
from jobs.pipeline_steps import plan
from shared.config.parsing import locate_config
from shared.errors import InputError, OutsideError
from tools.kubectl import Kubectl
from tools.submission import ROOT, Submission, choose_gpu, flags

WORKSPACE = "/workspace"  # the images' working folder, where the claim is mounted
NAME, COMPONENT, JOB_NAME = "app.kubernetes.io/name", "app.kubernetes.io/component", "batch.kubernetes.io/job-name"
_OVERLAYS = ROOT / "k8s" / "overlays"
_ABOUT_GPUS = re.compile(r"gpu|accelerator|nvidia\.com/|amd\.com/")
_DRY_RUN_REQUESTS = {"cpu": "1", "memory": "4Gi"}


@dataclass(frozen=True)
class Manifests:
    site: list[Any]  # what submissions share: the claim, and all that the overlay adds
    own: dict[str, Any]  # by kind: the Job, its ConfigMap, and for several nodes its NetworkPolicy

    @property
    def pod(self) -> Any:
        return self.own["Job"]["spec"]["template"]["spec"]

    @property
    def container(self) -> Any:
        return _named(self.pod["containers"], "job")

    @property
    def claim(self) -> str:
        return str(_named(self.pod["volumes"], "workspace")["persistentVolumeClaim"]["claimName"])

    @property
    def kubectl(self) -> Kubectl:
        return Kubectl(self.own["Job"]["metadata"].get("namespace"))


def _named(items: list[Any], name: str) -> Any:
    found = next((each for each in items if each["name"] == name), None)
    if found is None:
        raise InputError(f"The overlay removes the Job's `{name}`. Patch it, as k8s/site does, and keep its name.")
    return found


def _overlay(placement: dict[str, str]) -> Path:
    if "OVERLAY" not in placement:
        return _OVERLAYS / choose_gpu(placement, sorted(path.name for path in _OVERLAYS.iterdir()))
    if "GPU" in placement:
        raise InputError("OVERLAY chooses the GPU, by the overlay that it builds on. Leave out GPU.")
    folder = Path(placement["OVERLAY"]).expanduser().resolve()
    if not any(folder.glob("[Kk]ustomization*")):
        raise InputError(f"OVERLAY={placement['OVERLAY']} is no folder with a kustomization.yaml. Copy k8s/site.")
    return folder


def render(job: str, placement: dict[str, str], several_nodes: bool = False) -> Manifests:
    """The overlay's objects for one job, with NAMESPACE and IMAGE applied."""
    parts = {"resources": [_overlay(placement)], "components": [ROOT / "k8s/nodes"] * several_nodes}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        top: Any = {key: [os.path.relpath(path, folder) for path in paths] for key, paths in parts.items()}
        top |= {"namespace": placement["NAMESPACE"]} if "NAMESPACE" in placement else {}
        (folder / "kustomization.yaml").write_text(yaml.safe_dump(top))
        try:
            # YAML 1.1 would turn a date in a label or a ConfigMap into an object.
            objects = json.loads(json.dumps(list(yaml.safe_load_all(Kubectl()("kustomize", name))), default=str))
        except OutsideError as error:
            raise InputError(f"kustomize cannot build {parts['resources'][0]}. {error}") from None
    site, own = [], {}
    for each in objects:
        labels = each["metadata"].get("labels", {})
        if labels.get(COMPONENT) not in (*job_names(), "pipeline") or NAME not in labels:
            site.append(each)
        elif labels[COMPONENT] == job and each["kind"] in ("Job", "ConfigMap", "NetworkPolicy"):
            own[each["kind"]] = each
        elif labels[COMPONENT] == job:
            site.append(each)
    if not {"Job", "ConfigMap"} <= own.keys():
        raise InputError(f"The overlay has no Job for {job}. List one of {_OVERLAYS} among its resources.")
    found = Manifests(site, own)
    added_here = [each for each in (*site, *own.values()) if each["kind"] in ("Service", "NetworkPolicy")]
    for each in added_here if found.kubectl.namespace else ():
        each["metadata"].setdefault("namespace", found.kubectl.namespace)
    found.container["image"] = placement.get("IMAGE", found.container["image"])
    return found


def without_gpu(found: Manifests) -> None:
    """Let the pod run on any node. It prefers one where the claim is mounted, or where GPU Jobs could mount it."""
    found.pod.pop("resourceClaims", None)
    found.container["resources"].pop("claims", None)
    for amounts in found.container["resources"].values():
        for name in list(filter(_ABOUT_GPUS.search, amounts)):
            del amounts[name]
    selector, affinity = found.pod.get("nodeSelector", {}), found.pod.setdefault("affinity", {})
    terms = [
        {"key": key, "operator": "In", "values": [selector.pop(key)]}
        for key in list(filter(_ABOUT_GPUS.search, selector))
    ]
    nodes, preferred = affinity.setdefault("nodeAffinity", {}), "preferredDuringSchedulingIgnoredDuringExecution"
    for term in nodes.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ()):
        if _ABOUT_GPUS.search(json.dumps(term)):
            nodes.setdefault(preferred, []).append({"weight": 50, "preference": term})
            nodes.pop("requiredDuringSchedulingIgnoredDuringExecution", None)
    nodes.setdefault(preferred, []).extend([{"weight": 50, "preference": {"matchExpressions": terms}}] * bool(terms))
    beside = {"labelSelector": {"matchLabels": {NAME: "strop"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity.setdefault("podAffinity", {}).setdefault(preferred, []).append({"weight": 100, "podAffinityTerm": beside})


def _is_within(path: str, mounts: list[str]) -> bool:
    inside = PurePosixPath(posixpath.normpath(posixpath.join(WORKSPACE, path)))
    return not path.startswith("~") and any(map(inside.is_relative_to, mounts))


def exists_here(value: str) -> bool:
    path = Path(value).expanduser()
    return path.exists() or bool(glob.glob(str(path), recursive=True))


def _check_paths(submission: Submission, found: Manifests) -> None:
    """Refuse an OUT on the pod's own disk, and an input that lies on this machine alone."""
    kinds = {volume["name"]: set(volume) for volume in found.pod["volumes"]}
    mounts = {mount["mountPath"]: kinds.get(mount["name"], set()) for mount in found.container["volumeMounts"]}
    claims, out = [path for path in mounts if "persistentVolumeClaim" in mounts[path]], submission.settings.out
    if out and not _is_within(out, claims):
        raise InputError(
            f"OUT={out} is not on the claim, so the result would vanish with the pod. "
            f"Give a path within {' or '.join(claims)}, such as OUT=runs/NAME."
        )
    filled = [path for path in mounts if "emptyDir" not in mounts[path]]
    for name, value in submission.inputs():
        in_pod = filled if value.startswith("/") else [f"{WORKSPACE}/{each}" for each in ("data", "runs")]
        if not _is_within(value, in_pod) and (value.startswith(("~", "..", "/home/", "/Users/")) or exists_here(value)):
            raise not_uploaded(submission, name, value)
    for step in plan(flags(submission.values))[1] if submission.job == "pipeline" else ():
        config = step.values.get("config", "")
        if config and exists_here(config) and not _is_within(config, [f"{WORKSPACE}/data"]):
            raise not_uploaded(submission, f"{step.name}_config", config)


def not_uploaded(submission: Submission, name: str, value: str) -> InputError:
    source = Path(re.sub(r"/[^/]*[*?].*", "", value)) if "/" in value else Path(value)
    there = upload_target(source) / Path(value).relative_to(source)
    return InputError(
        f"{name.upper()}={value} is a path on this machine, which the Job cannot see. Copy it to the claim with\n"
        f"  {make_command('upload', submission.placement, FROM=str(source))}\nand give {name.upper()}={there}."
    )


def upload_target(source: Path) -> Path:
    """Where `make upload` puts a file or folder by default: in data/, or where it is within data/ or runs/."""
    path = Path(os.path.normpath(source.expanduser()))
    return path if path.parts[:1] in (("data",), ("runs",)) else Path("data", path.absolute().resolve().name)


def make_command(target: str, placement: dict[str, str], **more: str) -> str:
    variables = more | {name: placement[name] for name in ("OVERLAY", "GPU", "IMAGE", "NAMESPACE") if name in placement}
    return shlex.join(["make", target, *map("=".join, variables.items())])


def _scale(found: Manifests, gpus: int) -> None:
    """The manifests give what one GPU's process may take."""
    shm = [volume["emptyDir"] for volume in found.pod["volumes"] if volume["name"] == "shm"]
    for amounts in (*(found.container["resources"].get(kind, {}) for kind in ("requests", "limits")), *shm):
        for name, amount in amounts.items():
            scaled = re.sub(r"^[\d.]+", lambda number: f"{float(number[0]) * gpus:.12g}", str(amount))
            amounts[name] = max(gpus, int(amount)) if _ABOUT_GPUS.search(name) else scaled


def _for_dry_run(found: Manifests) -> None:
    """Keep the limits, which the estimate is checked against."""
    found.container["resources"]["requests"] = dict(_DRY_RUN_REQUESTS)
    has_gpu = bool(_ABOUT_GPUS.search(json.dumps(found.container["resources"])))
    found.container["args"] += [f"--for-gpu={int(has_gpu)}", "--device=cpu"]
    without_gpu(found)


def _for_nodes(found: Manifests, nodes: int) -> None:
    job = found.own["Job"]["spec"]
    if "completions" not in job:
        raise InputError("A pipeline is one pod. For NODES, submit that step as a Job of its own.")
    attempts = (job["backoffLimit"] + 1) // job["completions"]
    job |= {"completions": nodes, "parallelism": nodes, "backoffLimit": attempts * nodes - 1}
    found.container["args"] = [each for each in found.container["args"] if not each.startswith("--nodes=")]
    found.container["args"].append(f"--nodes={nodes}")


def _rename(found: Manifests) -> None:
    """The same command gets the same name, so that it cannot run twice at once."""
    digest = hashlib.sha256(json.dumps(found.own, sort_keys=True).encode()).hexdigest()
    name = f"{found.own['Job']['metadata']['name']}-{digest[:8]}"
    for each in found.own.values():
        each["metadata"]["name"] = name
    _named(found.pod["volumes"], "settings")["configMap"]["name"] = name
    if policy := found.own.get("NetworkPolicy"):
        for selector in (policy["spec"]["podSelector"], policy["spec"]["ingress"][0]["from"][0]["podSelector"]):
            selector["matchLabels"][JOB_NAME] = name


def site_settings(job: str, placement: dict[str, str]) -> str:
    """What the overlay has put in the job's ConfigMap."""
    return str(render(job, placement).own["ConfigMap"]["data"]["settings.yaml"])


def for_submission(submission: Submission) -> Manifests:
    if submission.values.keys() & {"leader", "node_rank"}:
        raise InputError("Kubernetes gives each pod its LEADER and NODE_RANK. Leave them out.")
    found, values = render(submission.job, submission.placement, submission.nodes > 1), dict(submission.values)
    _check_paths(submission, found)
    if config := values.pop("config", None):
        content = locate_config(str(config), ROOT / "jobs" / submission.job / "recipes").read_bytes()
        # Through the parser and back, because a ConfigMap holds only UTF-8.
        text = yaml.serialize_all(yaml.compose_all(content), allow_unicode=True)
        found.own["ConfigMap"]["data"]["settings.yaml"] = text
    # Kubernetes would expand $(NAME) in an argument; $$ stands for a plain dollar sign.
    found.container["args"] += [each.replace("$", "$$") for each in flags(values)]
    _scale(found, submission.most("gpus", "tp"))
    if submission.nodes > 1:
        _for_nodes(found, submission.nodes)
    if submission.settings.dry_run:
        _for_dry_run(found)
    if "QUEUE" in submission.placement:
        found.own["Job"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = submission.placement["QUEUE"]
    _rename(found)
    return found
