"""A stand-in for a kubelet. It runs a placed pod's command on this machine, in a folder that stands for the claim.

`kubectl exec` and `kubectl logs` would go to a kubelet too, so a script in kubectl's place answers those two.
"""

import re
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import yaml

_KUBECTL = """#!/bin/bash
words=("$@")
for at in "${{!words[@]}}"; do
    case "${{words[at]}}" in
        logs) cd {pods}/"${{@: -1}}" && exec tail --lines=+1 --follow --sleep-interval=0.2 --pid="$(cat pid)" log ;;
        --) cd {claim} && exec {runner} "${{words[@]:at+1}}" ;;
    esac
done
exec {kubectl} "$@"
"""
_UNITS = {"Gi": 2**30, "Mi": 2**20, "": 1}


def command_of(pod, config_map, folder):
    """The container's arguments and environment, once its variables are expanded and its ConfigMap is in `folder`."""
    [container], environment = pod["spec"]["containers"], {}
    marks = pod["metadata"]["labels"] | pod["metadata"].get("annotations", {})
    for each in container["env"]:
        match each.get("valueFrom"):
            case None:
                environment[each["name"]] = each["value"]
            case {"fieldRef": {"fieldPath": path}}:
                environment[each["name"]] = marks[path.split("'")[1]]
            case {"resourceFieldRef": {"resource": "limits.memory"}}:
                number, unit = re.fullmatch(r"(\d+)(\D*)", container["resources"]["limits"]["memory"]).groups()
                environment[each["name"]] = str(int(number) * _UNITS[unit])
    [source] = [volume["configMap"]["name"] for volume in pod["spec"]["volumes"] if volume["name"] == "settings"]
    for name, text in config_map(source)["data"].items():
        (folder / name).write_text(text)
    [mount] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "settings"]
    expanded = (re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment[m[1]] if m[1] else "$", x) for x in container["args"])
    return [each.replace(mount, str(folder)) for each in expanded], environment


class Kubelet:
    """It always starts the pods that copy files, and those of Jobs once `job_environment` is set."""

    def __init__(self, namespace, programs, config, folder):
        self.claim, self._pods, self.job_environment, self.processes = folder / "claim", folder / "pods", None, {}
        self._script, self._terminated = folder / "bin/kubectl", set()
        for each in (self.claim, self._pods, self._script.parent):
            each.mkdir()
        self._kubectl = programs / "kubectl"
        self.exec_through("")
        namespace.environment["PATH"] = f"{self._script.parent}:{sys.prefix}/bin:/usr/bin:/bin"
        known = yaml.safe_load(config.read_text())
        self._api = httpx.Client(
            base_url=f"{known['clusters'][0]['cluster']['server']}/api/v1/namespaces/{namespace.name}",
            headers={"Authorization": f"Bearer {known['users'][0]['user']['token']}"},
            verify=ssl.create_default_context(cafile=config.parent / "apiserver.crt"),
            trust_env=False,
            timeout=60,
        )

    def exec_through(self, runner):
        """Put a command before what `kubectl exec` runs."""
        self._script.write_text(
            _KUBECTL.format(pods=self._pods, claim=self.claim, kubectl=self._kubectl, runner=runner)
        )
        self._script.chmod(0o755)

    def _report(self, name, phase, state):
        container = {"name": "job", "image": "strop", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        status = {"status": {"phase": phase, "containerStatuses": [container]}}
        self._api.patch(f"/pods/{name}/status", json=status, headers={"Content-Type": "application/merge-patch+json"})

    def _start(self, pod):
        (folder := self._pods / pod["metadata"]["name"]).mkdir()
        arguments, environment = command_of(pod, lambda name: self._api.get(f"/configmaps/{name}").json(), folder)
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-P", "-m", "jobs", *arguments]
            process = subprocess.Popen(
                command, cwd=self.claim, env=environment | self.job_environment, stdout=log, stderr=log
            )
        (folder / "pid").write_text(str(process.pid))
        return process

    def _sync(self):
        for pod in self._api.get("/pods").json()["items"]:
            name, phase, is_job = (
                pod["metadata"]["name"],
                pod["status"]["phase"],
                "job-name" in pod["metadata"]["labels"],
            )
            process, is_deleted = self.processes.get(name), "deletionTimestamp" in pod["metadata"]
            if is_job and self.job_environment is None:
                continue
            if is_deleted and process and process.poll() is None:
                if name not in self._terminated:
                    process.terminate()
                self._terminated.add(name)
            elif process and phase == "Running" and (code := process.poll()) is not None:
                self._report(name, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code}})
            elif is_deleted:
                self._api.delete(f"/pods/{name}", params={"gracePeriodSeconds": 0})
            elif phase == "Pending" and "nodeName" in pod["spec"]:
                self.processes |= {name: self._start(pod)} if is_job else {}
                self._report(name, "Running", {"running": {}})

    @contextmanager
    def running(self):
        def loop():
            while not stopped.wait(0.2):
                self._sync()

        stopped, thread = threading.Event(), threading.Thread(target=loop)
        thread.start()
        try:
            yield self
        finally:
            stopped.set()
            thread.join()
            for process in self.processes.values():
                process.kill()
