import json
import os
import re
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from jobs import job_names, settings_class
from jobs.pipeline_steps import PipelineSettings
from shared.config.parsing import parse_settings
from shared.data.sources import SAMPLES
from tests.helpers import QUICK_QAT, QUICK_SFT, ROOT, flip_a_byte, make, report_of, saved_step, wait_for
from tests.integration.cluster import Namespace, control_plane
from tests.integration.kubelet import Kubelet, command_of

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())


@pytest.fixture(scope="module")
def kubeconfig(programs, tmp_path_factory):
    with control_plane(programs, tmp_path_factory.mktemp("cluster")) as config:
        yield config


@pytest.fixture
def new_namespace(programs, kubeconfig, tmp_path_factory):
    def new(level="restricted", storage_class=""):
        namespace = Namespace(programs, kubeconfig, level, storage_class)
        kubelet = Kubelet(namespace, programs, kubeconfig, tmp_path_factory.mktemp("node"))
        namespace.kubelet = stack.enter_context(kubelet.running())
        return namespace

    with ExitStack() as stack:
        yield new


@pytest.fixture
def namespace(new_namespace):
    return new_namespace()


def submit(namespace, *variables, job="qat"):
    process = make(job, "RUNNER=k8s", f"NAMESPACE={namespace.name}", *variables, **namespace.environment)
    assert process.returncode == 0 and "warning" not in process.stdout, process.stdout + process.stderr
    return process.stdout


def settings_in(namespace, pod, folder):
    """What the job in this pod would parse, once a kubelet had expanded its variables and mounted its ConfigMap."""
    read = lambda name: json.loads(namespace.kubectl("get", "configmap", name, "--output=json"))  # noqa: E731
    (job, *flags), _ = command_of(pod, read, folder)
    return parse_settings(job, PipelineSettings if job == "pipeline" else settings_class(job), flags)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_plain_kubectl_places_every_job_on_its_vendors_node(new_namespace, tmp_path, overlay):
    namespace, vendor = new_namespace("baseline" if overlay.endswith("root") else "restricted"), overlay.split("-")[0]
    namespace.kubectl("apply", "--warnings-as-errors", "--validate=strict", "-k", f"k8s/overlays/{overlay}")
    pods = namespace.placed_pods(len(job_names()) + 1)
    assert sorted(pod["spec"]["containers"][0]["args"][0] for pod in pods) == sorted([*job_names(), "pipeline"])
    for pod in pods:
        [container] = pod["spec"]["containers"]
        assert pod["spec"]["nodeName"] == vendor and container["resources"]["limits"][f"{vendor}.com/gpu"] == "1"
        assert {"name": "STROP_DEVICE", "value": "cuda"} in container["env"]
        assert container["image"] == {"nvidia": "strop:cuda", "amd": "strop:rocm"}[vendor]
        assert not settings_in(namespace, pod, tmp_path).model_fields_set  # so no default fights a flag
        assert pod["metadata"]["labels"]["app.kubernetes.io/component"] == container["args"][0]
        assert container["imagePullPolicy"] == "Always"
        assert pod["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"
    assert all(job["spec"]["ttlSecondsAfterFinished"] for job in namespace.items("jobs"))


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
    assert "make fetch RUN=runs/qat/latest GPU=amd" in said

    submit(namespace, "IMAGE=example/strop:1", "CONFIG=bonsai-27b", "STUDENT=data/student.gguf")
    [second] = [each for each in namespace.placed_pods(2) if each["spec"]["nodeName"] == "nvidia"]
    assert second["spec"]["containers"][0]["image"] == "example/strop:1"
    assert settings_in(namespace, second, tmp_path).max_length == 2600
    namespace.kubectl("delete", "jobs", "--all", "--wait=false")
    assert wait_for(
        lambda: not any(each["metadata"]["name"].startswith("strop") for each in namespace.items("configmaps"))
    )
    assert len(namespace.items("persistentvolumeclaims")) == 1


@pytest.mark.parametrize(("evicted", "exit_code", "counted"), [(True, 137, 0), (False, 143, 0), (False, 1, 1)])
def test_a_replaced_pod_has_the_same_command(namespace, tmp_path, evicted, exit_code, counted):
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


def test_the_resources_follow_the_jobs_gpus(namespace):
    submit(namespace, "CONFIG=fsdp-8b", job="sft")
    pod = namespace.placed_pods(1)[0]["spec"]
    assert pod["containers"][0]["resources"] == {
        "limits": {"nvidia.com/gpu": "8", "cpu": "64", "memory": "768Gi"},
        "requests": {"nvidia.com/gpu": "8", "cpu": "32", "memory": "256Gi"},
    }
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "128Gi"}} in pod["volumes"]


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
    wait_for(lambda: len(namespace.job_pods()) > len(pods))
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
    assert {each.leader for each in parsed} == {leader}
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


@pytest.fixture
def site(new_namespace, tmp_path):
    """The example overlay, as a user would copy it and change it. Returns its namespace, and a way to call Make."""
    namespace, folder = new_namespace(storage_class="fast"), shutil.copytree(ROOT / "k8s/site", tmp_path / "my site")
    text = (folder / "kustomization.yaml").read_text().replace("namespace: ml", f"namespace: {namespace.name}")
    (folder / "kustomization.yaml").write_text(
        text.replace("../overlays", os.path.relpath(ROOT / "k8s/overlays", folder))
    )

    def call(*words, code=0):
        process = make(*words, f"OVERLAY={folder}", **namespace.environment)
        said = process.stdout + process.stderr
        assert f"Error {code}" in said if code else process.returncode == 0, said
        return said

    namespace.overlay = folder
    return namespace, call


def run_jobs(namespace, **settings):
    """From now on a Job's pod runs, on the CPU and with these settings."""
    variables = {f"STROP_{name.upper()}": str(value) for name, value in (settings | {"device": "cpu"}).items()}
    namespace.kubelet.job_environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables


def test_the_trip_that_the_manual_opens_with(site, narrow_model, tmp_path):
    (namespace, call), claim = site, site[0].kubelet.claim
    trip = re.search(r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1]
    commands = [shlex.split(line, comments=True) for line in trip.splitlines() if line.startswith("make")]
    assert [words[1] for words in commands] == ["image", "upload", "sft", "sft", "qat", "fetch"]
    call("upload", f"FROM={narrow_model()}", "TO=data/base")
    local = {"FROM=chats.jsonl": f"FROM={shutil.copy(SAMPLES / 'conversations.jsonl', tmp_path / 'chats.jsonl')}"}
    # A tiny model in place of the large one. Its matrices are too narrow for a stock format.
    local |= {"MODEL=Qwen/Qwen3-8B": "MODEL=data/base", "SIZE=5GB": "LAYERS=0,1"}
    for _, target, *words in commands[1:]:
        run_jobs(namespace, **{"sft": QUICK_SFT, "qat": QUICK_QAT | {"max_new_tokens": 4}}.get(target, {}))
        words = [local.get(word, word) for word in words if not word.startswith("OVERLAY=")]
        said = call(target, *words, *[f"TO={tmp_path}/result"] * (target == "fetch"))
        assert "WAIT=1" not in words or ("passed  fits_disk" if "DRY_RUN=1" in words else f"{target} passed") in said

    report = report_of(tmp_path / "result")
    assert (
        report["status"] == "passed"
        and str((claim / "runs/sft/latest/model/config.json").resolve()) in report["inputs"]
    )
    assert (tmp_path / "result/model.gguf").read_bytes() == (claim / "runs/qat/latest/model.gguf").read_bytes()
    pods = {"--dry-run=1" in pod["spec"]["containers"][0]["args"]: pod["spec"] for pod in namespace.job_pods()}
    assert "nvidia.com/gpu" not in str(pods[True]["containers"][0]["resources"]) and not pods[True].get("nodeSelector")
    assert (pods[False]["nodeName"], pods[False]["serviceAccountName"]) == ("nvidia", "strop")
    assert wait_for(lambda: len(namespace.items("pods")) == 3)  # those that copied have gone

    flip_a_byte(claim / "runs/qat/latest/model.gguf")
    assert "not the one that its report" in call("fetch", "RUN=runs/qat/latest", f"TO={tmp_path}/damaged", code=3)
    assert not (tmp_path / "damaged").exists()
    assert "runs/qat holds:" in call("fetch", "RUN=runs/qat/lastest", code=2)


def test_the_same_command_follows_a_running_job_and_resumes_a_deleted_one(site, narrow_model):
    (namespace, call), runs = site, site[0].kubelet.claim / "runs/sft"
    call("upload", f"FROM={narrow_model()}", "TO=data/base")
    run_jobs(namespace, **QUICK_SFT | {"max_steps": 100, "save_every": 2})
    command = "sft", "RUNNER=k8s", "MODEL=data/base"
    call(*command)
    [folder] = wait_for(lambda: [each for each in runs.glob("*") if saved_step(each)])
    [process] = namespace.kubelet.processes.values()
    process.send_signal(signal.SIGSTOP)
    assert "is running already" in call(*command)
    namespace.kubectl("delete", "jobs", "--selector=app.kubernetes.io/component=sft")
    wait_for(lambda: "deletionTimestamp" in namespace.job_pods()[0]["metadata"])
    time.sleep(1)  # for the kubelet's SIGTERM
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 143
    assert f"Resuming runs/sft/{folder.name}" in call(*command, "WAIT=1")
    assert (runs / "latest").resolve() == folder and report_of(folder)["metrics"]["steps"] == 100


@pytest.mark.release
def test_a_pipeline_is_one_job(site, narrow_model, tmp_path):
    namespace, call = site
    call("upload", f"FROM={narrow_model()}", "TO=data/base")
    steps = [{"sft": QUICK_SFT}, {"qat": QUICK_QAT | {"max_new_tokens": 4}}]
    (tmp_path / "steps.yaml").write_text(yaml.safe_dump({"model": "data/base", "steps": steps}))
    run_jobs(namespace)
    call("pipeline", "RUNNER=k8s", f"CONFIG={tmp_path}/steps.yaml", "QAT_LAYERS=1", "WAIT=1")
    said = call("fetch", "RUN=runs/pipeline", f"TO={tmp_path}/result")
    assert report_of(tmp_path / "result")["outputs"].keys() == {"sft/model", "qat/model.gguf"}
    assert "match their report's digest: 4" in said  # each is in its step's report too
    assert report_of(tmp_path / "result/qat")["settings"]["layers"] == "1" and len(namespace.items("jobs")) == 1


@pytest.mark.parametrize(
    ("code", "reason", "said"), [(3, "Error", "exit code 3"), (137, "OOMKilled", "memory, at its limit of 128Gi")]
)
def test_waiting_ends_with_the_jobs_exit_code_and_its_cause(site, code, reason, said):
    namespace, call = site
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(call, "qat", "RUNNER=k8s", "WAIT=1", code=code)
        namespace.end(namespace.placed_pods(1)[0], code, reason)
        assert said in waiting.result() and len(namespace.job_pods()) == 1
    call("qat", "RUNNER=k8s")  # in place of the failed one
    assert [job["status"].get("failed") for job in namespace.items("jobs")] == [None]


def test_what_is_rendered_is_what_is_applied_and_needs_no_cluster(site, tmp_path):
    namespace, call = site
    (tmp_path / "mine.yaml").write_text("epochs: 3\n")
    command = "sft", "RUNNER=k8s", "NODES=2", "GPUS=2", f"CONFIG={tmp_path}/mine.yaml"
    offline = namespace.environment | {"KUBECONFIG": str(tmp_path / "none")}
    rendered = make(*command, "RENDER=1", f"OVERLAY={namespace.overlay}", **offline).stdout
    objects = {each["kind"]: each["metadata"]["namespace"] for each in yaml.safe_load_all(rendered)}
    kinds = "ServiceAccount", "Service", "PersistentVolumeClaim", "NetworkPolicy", "ConfigMap", "Job"
    assert objects == dict.fromkeys(kinds, namespace.name) and not namespace.items("persistentvolumeclaims")
    call(*command)
    assert namespace.kubectl("diff", "--filename=-", stdin=rendered) == ""


def test_the_settings_of_an_overlay_count(site, programs):
    namespace, call = site
    patch = json.dumps([{"op": "replace", "path": "/data/settings.yaml", "value": "gpus: 4"}])
    with (namespace.overlay / "kustomization.yaml").open("a") as file:
        file.write(
            f"  - target: {{kind: ConfigMap, name: strop-sft}}\n    patch: {json.dumps(patch)}\nnamePrefix: team-\n"
        )
    rendered = call("sft", "RUNNER=k8s", "RENDER=1", "SHARDING=fsdp", "NAMESPACE=other")
    assert "nvidia.com/gpu: 4" in rendered and "claimName: team-strop" in rendered and namespace.name not in rendered


def test_a_path_of_this_machine_is_refused_with_the_command_that_uploads_it(site, tmp_path):
    namespace, call = site
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.jsonl").write_text("{}")
    for words in (("sft", f"DATA={tmp_path}/rows/*.jsonl"), ("pipeline", f"QAT_DATA={tmp_path}/rows/*.jsonl")):
        said = call(*words, "RUNNER=k8s", code=2)
        assert f"make upload FROM={tmp_path}/rows 'OVERLAY=" in said and "DATA=data/rows/*.jsonl" in said
    # Within data/, only the claim can tell.
    assert "make upload FROM=data/.gitkeep" in call("bench", "RUNNER=k8s", "PLAN=data/.gitkeep", code=2)
    assert not namespace.items("jobs")
    call("upload", "FROM=data/.gitkeep")
    call("bench", "RUNNER=k8s", "PLAN=data/.gitkeep")


def test_a_shared_claim_that_would_stay_pending_is_refused(namespace):
    namespace.kubectl("delete", "persistentvolume", namespace.name, "--wait=false")
    namespace.kubectl("patch", "persistentvolume", namespace.name, "-p", '{"metadata": {"finalizers": null}}')
    process = make("sft", "RUNNER=k8s", f"NAMESPACE={namespace.name}", "NODES=2", **namespace.environment)
    assert "storageClassName" in process.stderr and not namespace.items("jobs")


def test_and_so_is_one_that_the_jobs_user_cannot_write_to(namespace):
    namespace.kubelet.claim.chmod(0o555)
    namespace.kubelet.exec_through("setpriv --bounding-set=-dac_override" if os.getuid() == 0 else "")
    process = make("sft", "RUNNER=k8s", f"NAMESPACE={namespace.name}", "NODES=2", **namespace.environment)
    assert "fsGroup skips shared volumes" in process.stderr and not namespace.items("jobs")
