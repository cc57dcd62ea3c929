"""Calling outside programs."""

import json
import os
import subprocess

from tests.helpers import ROOT

COMPOSE_FILES = {
    "cuda": ["docker-compose.yml"],
    "rocm": ["docker-compose.yml", "docker-compose.rocm.yml"],
    "cpu": ["docker-compose.yml", "docker-compose.cpu.yml"],
}


def run(*command, expect=0, stdin=None, cwd=ROOT, **environment):
    process = subprocess.run(
        list(map(str, command)), input=stdin, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == expect, f"{command}\n{process.stdout[-3000:]}\n{process.stderr[-3000:]}"
    return process.stderr if expect else process.stdout


def compose_services(programs, flavour, folder=ROOT, profile="*", **environment):
    """The services as Compose resolves them for a checkout in `folder`."""
    files = [f"--file={ROOT / name}" for name in COMPOSE_FILES[flavour]]
    options = [*files, f"--project-directory={folder}", f"--profile={profile}"]
    return json.loads(run(programs / "docker-compose", *options, "config", "--format=json", **environment))["services"]
