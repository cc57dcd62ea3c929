import sys
from pathlib import Path

import pytest

from jobs import job_names, settings_class
from jobs.pipeline_steps import PipelineSettings
from shared.config.parsing import parse_settings
from tests.helpers import ROOT
from tests.integration.programs import COMPOSE_FILES, compose_services, run


def test_hadolint():
    assert run(Path(sys.prefix, "bin/hadolint"), "Dockerfile.cuda", "Dockerfile.rocm") == ""


def test_actionlint(programs):
    assert run(programs / "actionlint", *ROOT.glob(".github/workflows/*.yml")) == ""


@pytest.mark.parametrize("flavour", COMPOSE_FILES)
def test_each_service_runs_its_job_on_the_right_hardware(programs, flavour, monkeypatch):
    services = compose_services(programs, flavour, HF_TOKEN="hf_example")
    assert sorted(services) == sorted([*job_names(), "pipeline"])
    for job, service in services.items():
        # With the job's name in the entry point, flags after the service name add to it.
        assert service["entrypoint"] == ["strop-entrypoint", job]
        for name, value in service["environment"].items():
            if value is not None:  # Compose leaves out one that the caller has not set
                monkeypatch.setenv(name, value)
        parse_settings(
            job, PipelineSettings if job == "pipeline" else settings_class(job), service.get("command") or []
        )
        assert service["environment"]["HF_TOKEN"] == "hf_example"
        assert service["image"] == f"strop:{flavour}"
        assert service["build"]["dockerfile"] == f"Dockerfile.{flavour.replace('cpu', 'cuda')}"
        assert ("nvidia" in str(service.get("deploy"))) == (flavour == "cuda")
        assert ("/dev/kfd" in str(service.get("devices"))) == (flavour == "rocm")
        assert service["init"] and sorted(service["cap_add"]) == ["KILL", "SETGID", "SETUID"]
        assert int(service["shm_size"]) >= 2**33
        mounts = {each["target"]: (each["type"], each.get("read_only", False)) for each in service["volumes"]}
        wanted = {"runs": ("bind", False), "data": ("bind", True), "cache": ("volume", False)}
        assert mounts.items() >= {f"/workspace/{name}": mount for name, mount in wanted.items()}.items()


def test_the_hosts_network_settings_gpus_and_models_reach_the_job(programs, tmp_path):
    names = "HF_ENDPOINT", "HF_HUB_OFFLINE", "HTTPS_PROXY", "no_proxy", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
    service = compose_services(programs, "cuda", MODEL_CACHE=str(tmp_path), **dict.fromkeys(names, "1"))["sft"]
    assert {service["environment"][name] for name in names} == {"1"}
    sources = {each["target"]: each["source"] for each in service["volumes"]}
    assert sources[service["environment"]["HF_HUB_CACHE"]] == str(tmp_path)


def test_a_bare_up_has_nothing_to_start(programs):
    assert not compose_services(programs, "cuda", profile="")
