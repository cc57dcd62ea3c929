import json
import re
import subprocess
import sys
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, make

AWKWARD = "a b;'c' \"d\" $(shell echo no) `id` $HOME #e \\ %f, é"


@pytest.fixture
def docker(tmp_path):
    """Runs make with a stand-in for the docker client, and returns the arguments that it got."""
    (tmp_path / "docker").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    (tmp_path / "docker").chmod(0o755)

    def run(*variables, **environment):
        process = make("qat", "RUNNER=docker", *variables, PATH=f"{tmp_path}:/usr/bin:/bin", **environment)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return run


@pytest.mark.integration
def test_variables_reach_the_job_as_text(tmp_path, tiny_model, token_data):
    out = tmp_path / AWKWARD
    process = make("qat", "LAYERS=0,1", "DRY_RUN=1", f"MODEL={tiny_model()}", f"DATA={token_data}", f"OUT={out}")
    assert process.returncode == 0, process.stderr
    assert yaml.safe_load((out / "settings.yaml").read_text())["layers"] == "0,1"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (["LAYER=7"], "Did you mean LAYERS?"),
        (["RUNER=k8s"], "Did you mean RUNNER?"),
        (["RUNNER=slurm"], "Choose from local, docker, k8s"),
        (["GPU=amd"], "no meaning with RUNNER=local"),
        (["RUNNER=k8s", "LAYERS=x"], "such as 7,8"),
        (["RUNNER=k8s", "GPU=intel"], "Choose from amd, amd-root, nvidia"),
        (["DATA="], "DATA is empty"),
        (["RUNNER=k8s", "OVERLAY=docs"], "no folder with a kustomization.yaml"),
        (["RUNNER=docker", "DATA_DIR=nowhere"], "is no folder"),
        (["RUNNER="], "RUNNER is empty"),
        (["RUNNER=k8s", "HF_TOKEN=s3cret"], "kubectl create secret generic strop-hub --from-file=token=FILE"),
    ],
)
def test_mistakes_are_named_before_anything_starts(variables, message):
    process = make("qat", *variables)
    assert process.returncode == 2 and message in process.stderr and "Traceback" not in process.stderr
    assert "s3cret" not in process.stdout + process.stderr


@pytest.mark.parametrize(("name", "value"), [("DATA", "x"), ("DATA", ""), ("DRY_RUN", "ture"), ("GPU", "amd")])
def test_a_setting_before_make_is_refused(name, value):
    assert f"{name} is set in the environment" in make("qat", "RUNNER=docker", **{name: value}).stderr


def test_the_variables_of_other_programs_are_no_settings(docker):
    unrelated = {"COLUMNS": "80", "DEVICE": "eth0", "FORMAT": "json", "CONFIG": "Release", "EPOCHS": "3", "DATA": "/x"}
    assert docker("DATA=mine", NODE_RANK="1", WORLD_SIZE="2", **unrelated)[-2:] == ["qat", "--data=mine"]


def test_help():
    assert "make test-integration" in make("help").stdout
    assert "--layers" in make("qat", "HELP=1").stdout


def test_the_docker_runner_picks_the_override_and_passes_settings(docker):
    arguments = docker("GPU=amd", "LAYERS=7,8", f"MODEL={AWKWARD}", "HF_TOKEN=hf_secret", STROP_SEED="4")
    files = [f"--file={ROOT}/docker-compose.yml", f"--file={ROOT}/docker-compose.rocm.yml"]
    assert arguments == ["compose", *files, "run", "--rm", "qat", f"--model={AWKWARD}", "--seed=4", "--layers=7,8"]


def test_the_docker_runner_mounts_inputs_read_only(docker, tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.jsonl").touch()
    arguments = docker(f"DATA={tmp_path}/rows/*.jsonl", f"OUT={tmp_path}/out", "STUDENT=runs/qat/latest/model.gguf")
    volumes = {argument for argument in arguments if argument.startswith("--volume")}
    assert volumes == {
        f"--volume={tmp_path}/{at}:{tmp_path}/{at}:{mode}" for at, mode in [("rows", "ro"), ("out", "rw")]
    }
    assert "--student=runs/qat/latest/model.gguf" in arguments


def test_the_docker_runner_mounts_what_a_config_file_names_and_where_its_links_lead(docker, tmp_path):
    for name in ("model", "blobs"):
        (tmp_path / name).mkdir()
    (tmp_path / "model/config.json").symlink_to("../blobs/abc")
    (tmp_path / "mine.yaml").write_text(f"model: {tmp_path}/model\nout: {tmp_path}/out\n")
    volumes = [each.split(":", 1)[1] for each in docker(f"CONFIG={tmp_path}/mine.yaml") if each.startswith("--volume")]
    assert sorted(volumes) == [f"{tmp_path}/{name}" for name in ("blobs:ro", "mine.yaml:ro", "model:ro", "out:rw")]


@pytest.mark.parametrize(
    ("image", "tags"),
    [
        ([], ["", ""]),
        (["IMAGE=a:5000/x"], ["a:5000/x:cuda", "a:5000/x:rocm"]),
        (["IMAGE=x:1"], ["x:1-cuda", "x:1-rocm"]),
    ],
)
def test_images_get_makes_variables_and_a_tag_each(tmp_path, image, tags):
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$BASE_IMAGE,$IMAGE,$*"\n')
    (tmp_path / "docker").chmod(0o755)
    built = make("--silent", "images", "BASE_IMAGE=mine", *image, PATH=f"{tmp_path}:/usr/bin:/bin").stdout.splitlines()
    calls = [(base, tag, "rocm" in arguments) for base, tag, arguments in (line.split(",") for line in built)]
    assert calls == [("mine", tags[0], False), ("mine", tags[1], True)]


@pytest.fixture
def echoing(tmp_path):
    """Runs make with a docker client that prints some variables and its arguments."""
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$IMAGE,$DATA_DIR,$*"\n')
    (tmp_path / "docker").chmod(0o755)
    return lambda *words: make(*words, PATH=f"{tmp_path}:/usr/bin:/bin").stdout.splitlines()


def test_one_image_is_built_and_pushed(echoing):
    built, pushed = echoing("image", "GPU=amd", "IMAGE=a/b:1", "PUSH=1")
    assert re.fullmatch(r"a/b:1,,compose .*rocm.yml build qat", built) and pushed == "a/b:1,,push a/b:1"
    assert len(echoing("image", "IMAGE=a/b:1")) == 1 and not echoing("image", "PUSH=1")


def test_the_folder_of_data_reaches_compose_as_a_path(echoing):
    [line] = echoing("pipeline", "RUNNER=docker", "DATA_DIR=docs", "DATA=data/a.jsonl", "QAT_LAYERS=1")
    assert line.startswith(f",{ROOT}/docs,") and line.endswith("--rm pipeline --data=data/a.jsonl --set=qat.layers=1")


def test_the_launcher_imports_only_what_make_installs_for_it():
    wanted = re.search(r"\$\(INSTALL\) ([a-z -]+)\n", (ROOT / "Makefile").read_text())[1].split()
    installed = set()
    while wanted:
        installed.add(name := canonicalize_name(wanted.pop()))
        wanted += [Requirement(each).name for each in metadata.requires(name) or () if "; " not in each]
    script = "import sys; before = set(sys.modules); import tools.launch; from jobs import *\n"
    script += "list(map(settings_class, job_names())); print(*set(sys.modules) - before)"
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split()
    packages = metadata.packages_distributions()
    needed = {canonicalize_name(each) for module in modules for each in packages.get(module, ())}
    assert "rich" in needed and needed - {"strop"} <= installed
