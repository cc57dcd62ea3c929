"""A folder under jobs/ is not a job until it can be run, deployed and looked up."""

import re

import pytest
import yaml

from jobs import settings_class
from tests.helpers import ROOT, make

JOBS = sorted(path.name for path in (ROOT / "jobs").iterdir() if any(path.glob("*.py")))


@pytest.mark.parametrize("job", JOBS)
def test_it_has_a_make_target(job):
    assert f"tools.launch {job}" in make("--dry-run", job).stdout


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("file", ["docker-compose.yml", "docker-compose.rocm.yml", "docker-compose.cpu.yml"])
def test_it_has_a_service(job, file):
    assert job in yaml.load((ROOT / file).read_text(), yaml.BaseLoader)["services"]


@pytest.mark.parametrize("job", JOBS)
def test_it_has_a_manifest(job):
    assert f"{job}.yaml" in yaml.safe_load((ROOT / "k8s/base/kustomization.yaml").read_text())["resources"]
    assert {each["kind"] for each in yaml.safe_load_all((ROOT / f"k8s/base/{job}.yaml").read_text())} >= {"Job"}


@pytest.mark.parametrize("job", JOBS)
def test_it_has_a_page_whose_flags_exist(job):
    assert f"docs/{job}.md" in (ROOT / "README.md").read_text()
    named = set(re.findall(r"`--(?:no-)?([a-z-]+)", (ROOT / f"docs/{job}.md").read_text()))
    assert named and named <= {name.replace("_", "-") for name in [*settings_class(job).model_fields, "config", "help"]}


def test_the_two_dockerfiles_differ_only_in_their_base():
    cuda, rocm = ((ROOT / f"Dockerfile.{name}").read_text().partition("\nFROM ") for name in ("cuda", "rocm"))
    assert cuda[2] == rocm[2] and "rocm10" in rocm[0] and "rocm10" not in cuda[0]
