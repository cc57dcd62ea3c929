"""A real Kubernetes control plane on loopback. It has no kubelet, so tests and kubelet.py play that part."""

import json
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.helpers import wait_for
from tests.integration.programs import run

NODES = {
    "cpu": ({}, None),
    "nvidia": ({"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}, "nvidia.com/gpu"),
    "amd": ({"feature.node.kubernetes.io/amd-gpu": "true"}, "amd.com/gpu"),
}


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _node(name, labels, gpu):
    resources = {"cpu": "512", "memory": "4Ti", "pods": "100"} | ({gpu: "64"} if gpu else {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": gpu, "value": "present", "effect": "NoSchedule"}] if gpu else []},
        "status": {"capacity": resources, "allocatable": resources},
    }


@contextmanager
def control_plane(programs, folder):
    """Yields the path of its kubeconfig."""
    (client, peer, port), token, config = _free_ports(3), secrets.token_hex(16), folder / "kubeconfig"
    etcd, server, key = f"http://127.0.0.1:{client}", f"https://127.0.0.1:{port}", folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    kubectl = [programs / "kubectl", f"--kubeconfig={config}"]
    run(*kubectl, "config", "set-cluster", "t", f"--server={server}", f"--certificate-authority={folder}/apiserver.crt")
    run(*kubectl, "config", "set-credentials", "t", f"--token={token}")
    run(*kubectl, "config", "set-context", "t", "--cluster=t", "--user=t")
    run(*kubectl, "config", "use-context", "t")

    with ExitStack() as stack:

        def start(name, **options):
            flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([programs / name, *flags], stdout=log, stderr=log))
            stack.callback(process.kill)

        urls = {"listen_client_urls": etcd, "advertise_client_urls": etcd}
        start("etcd", data_dir=folder / "etcd", listen_peer_urls=f"http://127.0.0.1:{peer}", **urls)
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer=server,
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        wait_for(lambda: subprocess.run([*kubectl, "get", "--raw=/readyz"], capture_output=True).returncode == 0)
        common = {"kubeconfig": config, "leader_elect": "false", "secure_port": 0}
        start(
            "kube-controller-manager",
            controllers="job,serviceaccount,garbagecollector,persistentvolume-binder",
            **common,
        )
        start("kube-scheduler", **common)
        for name, (labels, gpu) in NODES.items():
            run(*kubectl, "create", "--filename=-", stdin=json.dumps(_node(name, labels, gpu)))
        run(*kubectl, "taint", "nodes", "--all", "node.kubernetes.io/not-ready-")
        yield config


class Namespace:
    """A new namespace under a Pod Security level, with a volume for the claim to bind to."""

    def __init__(self, programs, config, level, storage_class=""):
        self.name, self._kubectl = f"test-{secrets.token_hex(4)}", [programs / "kubectl", f"--kubeconfig={config}"]
        self.environment = {"KUBECONFIG": str(config), "PATH": f"{programs}:/usr/bin:/bin"}
        self.kubectl("create", "namespace", self.name)
        self.kubectl(
            "label", "namespace", self.name, *(f"pod-security.kubernetes.io/{at}={level}" for at in ("enforce", "warn"))
        )
        spec = {
            "capacity": {"storage": "1Ti"},
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "csi": {"driver": "none.example", "volumeHandle": self.name},
            "claimRef": {"namespace": self.name, "name": "strop"},
        }
        self.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": self.name}, "spec": spec})
        wait_for(lambda: self.items("serviceaccounts"))

    def kubectl(self, *arguments, **options):
        return run(*self._kubectl, f"--namespace={self.name}", *arguments, **options)

    def create(self, manifest):
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest))

    def items(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def job_pods(self):
        return [pod for pod in self.items("pods") if "job-name" in pod["metadata"]["labels"]]

    def placed_pods(self, count):
        """The pods that wait on a node for a kubelet, once there are this many."""

        def placed():
            pods = [pod for pod in self.job_pods() if pod["status"]["phase"] == "Pending" and "nodeName" in pod["spec"]]
            return len(pods) == count and pods

        return wait_for(placed)

    def end(self, pod, exit_code, reason="Error"):
        """Report, as a kubelet would, that the pod's container has exited."""
        container = {"name": "job", "image": "strop", "imageID": "", "ready": False, "restartCount": 0}
        status = {
            "phase": "Failed",
            "containerStatuses": [container | {"state": {"terminated": {"exitCode": exit_code, "reason": reason}}}],
        }
        self.kubectl(
            "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status})
        )
