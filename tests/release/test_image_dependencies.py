"""The images' install script, with real pip in an empty environment and stand-ins for the large packages."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

PROJECT = """
[build-system]
requires = []
[project]
dependencies = ["torch>=2.11"]
optional-dependencies = {llama-cpp = [], bitsandbytes = []}
"""


@pytest.fixture(scope="module")
def empty_base(tmp_path_factory):
    subprocess.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("base")], check=True)
    return folder


@pytest.mark.parametrize(
    ("has", "ends_with", "code"), [(None, "2.13.0", 0), ("2.11.0+rocm", "2.11.0+rocm", 0), ("2.9.1", "2.9.1", 1)]
)
def test_the_bases_torch_is_kept_or_the_build_fails(empty_base, tmp_path, has, ends_with, code):
    shutil.copytree(ROOT / "docker", tmp_path / "docker")
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "wheels").mkdir()
    for version in ("2.9.1", "2.11.0+rocm", "2.13.0", "2.14.0"):
        with zipfile.ZipFile(tmp_path / f"wheels/torch-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                f"torch-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
            )
            wheel.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"torch-{version}.dist-info/RECORD", "")

    def python(*arguments):
        environment = {"PATH": os.environ["PATH"], "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
        command = [empty_base / "bin/python", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    python("-m", "pip", *(["install", "-f", "wheels", f"torch=={has}"] if has else ["uninstall", "--yes", "torch"]))
    process = python("docker/install.py")
    assert process.returncode == code, process.stderr
    assert python("-m", "pip", "freeze").stdout.strip() == f"torch=={ends_with}"
    assert ("keep what the base has (torch 2.9.1)" in process.stderr) == bool(code)
