import json
import os
import re

import pytest

from jobs import job_names, settings_class
from shared.config.parsing import parse_settings
from tests.helpers import ROOT, make, wait_for
from tests.integration.cluster import Namespace, control_plane

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())


@pytest.fixture(scope="module")
def new_namespace(programs, tmp_path_factory):
    with control_plane(programs, tmp_path_factory.mktemp("cluster")) as config:
        yield lambda level="restricted": Namespace(programs, config, level)


@pytest.fixture
def namespace(new_namespace):
    return new_namespace()


def submit(namespace, *variables, job="qat"):
    process = make(job, "RUNNER=k8s", f"NAMESPACE={namespace.name}", *variables, **namespace.environment)
    assert process.returncode == 0 and "warning" not in process.stdout, process.stdout + process.stderr
    return process.stdout


def settings_in(namespace, pod, folder):
    """What the job in this pod would parse, once a kubelet had expanded its variables and mounted its ConfigMap."""
    [container] = pod["spec"]["containers"]
    fields = {each["name"]: each["valueFrom"]["fieldRef"] for each in container["env"] if "fieldRef" in str(each)}
    marks = pod["metadata"]["labels"] | pod["metadata"].get("annotations", {})
    values = {name: marks[field["fieldPath"].split("'")[1]] for name, field in fields.items()}
    job, *flags = [
        re.sub(r"\$\$|\$\((\w+)\)", lambda m: values[m[1]] if m[1] else "$", each) for each in container["args"]
    ]
    [source] = [volume["configMap"]["name"] for volume in pod["spec"]["volumes"] if volume["name"] == "settings"]
    for name, text in json.loads(namespace.kubectl("get", "configmap", source, "--output=json"))["data"].items():
        (folder / name).write_text(text)
    [mount] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "settings"]
    return parse_settings(job, settings_class(job), [flag.replace(mount, str(folder)) for flag in flags])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_plain_kubectl_places_every_job_on_its_vendors_node(new_namespace, tmp_path, overlay):
    namespace, vendor = new_namespace("baseline" if overlay.endswith("root") else "restricted"), overlay.split("-")[0]
    namespace.kubectl("apply", "--warnings-as-errors", "--validate=strict", "-k", f"k8s/overlays/{overlay}")
    pods = namespace.placed_pods(len(job_names()))
    assert sorted(pod["spec"]["containers"][0]["args"][0] for pod in pods) == job_names()
    for pod in pods:
        [container] = pod["spec"]["containers"]
        assert pod["spec"]["nodeName"] == vendor and container["resources"]["limits"][f"{vendor}.com/gpu"] == "1"
        assert {"name": "STROP_DEVICE", "value": "cuda"} in container["env"]
        assert container["image"] == {"nvidia": "strop:cuda", "amd": "strop:rocm"}[vendor]
        assert settings_in(namespace, pod, tmp_path).out.startswith(f"runs/{container['args'][0]}/")


def test_pod_security_is_really_on(namespace):
    arguments = ["apply", "--dry-run=server", "--warnings-as-errors", "-k", "k8s/overlays/amd-root"]
    assert "runAsUser=0" in namespace.kubectl(*arguments, expect=1)


def test_make_submits_jobs_that_do_not_collide(namespace, tmp_path):
    awkward = "data/$(JOB_NAME) $$ 'a': b.jsonl"
    (tmp_path / "mine.yaml").write_text("seed: 010\nalpha: 0.5\n", encoding="utf-16")
    said = submit(namespace, "GPU=amd", "LAYERS=3,4", f"DATA={awkward}", f"CONFIG={tmp_path}/mine.yaml")
    [pod] = namespace.placed_pods(1)
    settings = settings_in(namespace, pod, tmp_path)
    assert (pod["spec"]["nodeName"], settings.layers, settings.data, settings.seed) == ("amd", "3,4", awkward, 10)
    assert settings.out in said

    submit(namespace, "IMAGE=example/strop:1", "CONFIG=bonsai-27b", "STUDENT=data/student.gguf")
    [second] = [each for each in namespace.placed_pods(2) if each["spec"]["nodeName"] == "nvidia"]
    assert second["spec"]["containers"][0]["image"] == "example/strop:1"
    assert settings_in(namespace, second, tmp_path).out != settings.out
    assert settings_in(namespace, second, tmp_path).max_length == 2600
    namespace.kubectl("delete", "jobs", "--all", "--wait=false")
    assert wait_for(
        lambda: not any(each["metadata"]["name"].startswith("strop") for each in namespace.items("configmaps"))
    )
    assert len(namespace.items("persistentvolumeclaims")) == 1


@pytest.mark.parametrize(("evicted", "exit_code", "counted"), [(True, 137, 0), (False, 143, 0), (False, 1, 1)])
def test_a_replaced_pod_resumes_in_the_same_folder(namespace, tmp_path, evicted, exit_code, counted):
    submit(namespace)
    [first] = namespace.placed_pods(1)
    name = first["metadata"]["name"]
    if evicted:
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        namespace.kubectl(
            "create", f"--raw=/api/v1/namespaces/{namespace.name}/pods/{name}/eviction", "-f-", stdin=eviction
        )
    namespace.end(first, exit_code)
    [second] = namespace.placed_pods(1)
    assert second["metadata"]["name"] != name
    assert settings_in(namespace, second, tmp_path) == settings_in(namespace, first, tmp_path)
    assert namespace.items("jobs")[0]["status"].get("failed", 0) == counted


@pytest.mark.parametrize("exit_code", [2, 3])
def test_bad_input_and_failed_checks_are_not_retried(namespace, exit_code):
    submit(namespace)
    namespace.end(namespace.placed_pods(1)[0], exit_code)
    conditions = wait_for(lambda: namespace.items("jobs")[0]["status"].get("conditions"))
    assert conditions[0]["reason"] == "PodFailurePolicy" and len(namespace.items("pods")) == 1


def test_the_gpu_limit_follows_the_jobs_gpus(namespace):
    submit(namespace, "CONFIG=fsdp-8b", job="sft")
    limits = namespace.placed_pods(1)[0]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "8", "cpu": "64", "memory": "768Gi"}


def test_an_output_must_lie_on_the_claim(namespace, tmp_path):
    (config := tmp_path / "mine.yaml").write_text("out: /tmp/x\n")
    for variable in ("OUT=/tmp/x", "OUT=runs/../../x", "OUT=/workspace2", "OUT=~/x", f"CONFIG={config}"):
        process = make("sft", "RUNNER=k8s", f"NAMESPACE={namespace.name}", variable, **namespace.environment)
        assert "is not on the claim" in process.stderr, variable
    assert not namespace.items("jobs")
    config.write_text("out: /workspace/mine\n")
    submit(namespace, f"CONFIG={config}")
    assert settings_in(namespace, namespace.placed_pods(1)[0], tmp_path).out == "/workspace/mine"


def assert_only_its_own_pods_are_admitted(namespace, pods):
    """As the API server resolves the policy's selectors, with another Job's pod beside them."""
    [policy] = (each["spec"] for each in namespace.items("networkpolicies"))
    [[peer]], own = [rule["from"] for rule in policy["ingress"]], {f"pod/{pod['metadata']['name']}" for pod in pods}
    submit(namespace, job="bench")
    wait_for(lambda: len(namespace.items("pods")) > len(pods))
    assert policy["policyTypes"] == ["Ingress"] and list(peer) == ["podSelector"]
    for selector in (policy["podSelector"], peer["podSelector"]):
        labels = ",".join(map("=".join, selector["matchLabels"].items()))
        assert set(namespace.kubectl("get", "pods", f"--selector={labels}", "--output=name").split()) == own


@pytest.mark.parametrize("job", ["sft", "draft", "qat"])
def test_each_node_gets_its_rank_and_the_leaders_name(namespace, tmp_path, job):
    said = submit(namespace, "NODES=3", "GPUS=2", "QUEUE=research", job=job)
    pods = sorted(namespace.placed_pods(3), key=lambda pod: pod["spec"]["hostname"])
    parsed, [service] = [settings_in(namespace, pod, tmp_path) for pod in pods], namespace.items("services")
    assert [(each.node_rank, each.nodes, each.gpus) for each in parsed] == [(0, 3, 2), (1, 3, 2), (2, 3, 2)]
    leader = f"{pods[0]['spec']['hostname']}.{service['metadata']['name']}"
    assert {(each.leader, each.out) for each in parsed} == {(leader, parsed[0].out)}
    assert (service["spec"]["clusterIP"], pods[0]["spec"]["subdomain"]) == ("None", service["metadata"]["name"])
    assert service["spec"]["selector"].items() <= pods[0]["metadata"]["labels"].items()
    assert pods[0]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    [submitted] = namespace.items("jobs")
    assert submitted["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert submitted["spec"]["backoffLimit"] == 4 * 3 - 1
    assert submitted["spec"]["successPolicy"] == {"rules": [{"succeededIndexes": "0"}]}
    assert_only_its_own_pods_are_admitted(namespace, pods)
    assert (
        namespace.items("networkpolicies")[0]["metadata"]["ownerReferences"][0]["uid"] == submitted["metadata"]["uid"]
    )
    [selector] = re.findall(r"--selector=\S+", said)
    assert namespace.kubectl("get", "pods", selector, "--output=name").split() == [f"pod/{pods[0]['metadata']['name']}"]


def test_a_claim_of_one_node_is_refused_for_several(namespace):
    submit(namespace)
    process = make("sft", "RUNNER=k8s", f"NAMESPACE={namespace.name}", "NODES=2", **namespace.environment)
    assert "not ReadWriteMany" in process.stderr and len(namespace.items("jobs")) == 1


def test_plain_kubectl_takes_the_nodes_component(namespace, tmp_path):
    parts = {"resources": "k8s/overlays/amd", "components": "k8s/nodes"}
    relative = {key: [os.path.relpath(ROOT / path, tmp_path)] for key, path in parts.items()}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(relative))
    selector = "app.kubernetes.io/component in (storage,nodes,draft)"
    namespace.kubectl("apply", "--warnings-as-errors", "--validate=strict", "-k", tmp_path, "-l", selector)
    parsed = [settings_in(namespace, pod, tmp_path) for pod in namespace.placed_pods(2)]
    assert_only_its_own_pods_are_admitted(namespace, namespace.placed_pods(2))
    assert {(each.node_rank, each.nodes, each.leader) for each in parsed} == {
        (rank, 2, "strop-draft-0.strop-nodes") for rank in range(2)
    }
