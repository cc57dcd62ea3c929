"""The outside programs, each installed once into a cache outside the checkout."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.integration.programs import run

ORACLES = ["dflash==0.1.0", "specforge==0.2.0", "trl==1.21.0"]
CONDA_PACKAGES = [
    "actionlint=1.7",
    "docker-compose=5",
    "etcd=3.4",
    "kubernetes-client=1.34",
    "kubernetes-server=1.34",
]


@contextmanager
def alone_in(cache):
    """The tests run in several processes, of which one installs."""
    with (cache / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def cache():
    folder = Path(os.environ.get("STROP_CACHE") or Path.home() / ".cache/strop")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def conda_programs(prefix, packages):
    """Install the packages from conda-forge, unless they are there, and return the folder with their programs."""
    stamp, wanted = prefix / "installed.txt", " ".join(packages)
    with alone_in(prefix.parent):
        if not stamp.exists() or stamp.read_text() != wanted:
            conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
            assert conda, "These tests install programs from conda-forge. Install micromamba."
            shutil.rmtree(prefix, ignore_errors=True)
            run(conda, "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", *packages)
            stamp.write_text(wanted)
    return prefix / "bin"


@pytest.fixture(scope="session")
def programs(cache):
    """The folder with kubectl, the control plane, Compose and the linters."""
    return conda_programs(cache / "programs", CONDA_PACKAGES)


@pytest.fixture(scope="session")
def llama_cpp_programs(cache):
    """The folder with the programs of a llama.cpp that is older than the job's."""
    return conda_programs(cache / "llama.cpp", ["llama.cpp=9222=cpu*"])


@pytest.fixture(scope="session")
def ollama_programs(cache):
    """In the same folder as llama.cpp, Ollama would load that one's ggml, and crash on every model."""
    return conda_programs(cache / "ollama", ["ollama=0.24.0=cpu*"])


@pytest.fixture(scope="session")
def debian_tools():
    if os.getuid() != 0 or not shutil.which("apt-get"):
        pytest.skip("building an image without a container engine needs root on Debian")
    if not all(map(shutil.which, ["buildah", "mmdebstrap"])):
        subprocess.run(["apt-get", "update"], check=False)
        run("apt-get", "install", "--yes", "--no-install-recommends", "buildah", "mmdebstrap")


@pytest.fixture(scope="session")
def oracles(cache):
    """Puts dflash, SpecForge and TRL on the path, without their own pins, which would replace torch."""
    folder = cache / "-".join(ORACLES)
    if not folder.exists():
        partial = cache / "oracles.partial"
        shutil.rmtree(partial, ignore_errors=True)
        run(sys.executable, "-m", "pip", "install", "--no-deps", f"--target={partial}", *ORACLES)
        partial.rename(folder)
    sys.path.append(str(folder))
    yield
    sys.path.remove(str(folder))
