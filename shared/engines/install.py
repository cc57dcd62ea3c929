"""An engine's own environment. `python -m shared.engines.install sglang` builds it, once, outside the checkout."""

import fcntl
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from shared.errors import InputError, OutsideError
from shared.logs import exit_code_of, logger

VERSIONS = {"sglang": "0.5.23", "vllm": "0.33.0"}
STAMP = "installed.txt"
_CUDA, _USUAL_NVCC = 13, "/usr/local/cuda/bin/nvcc"  # the release that SGLang's wheels are built for
# Both engines' wheels ask for CUDA packages. On a CPU they run without them, on the stand-ins in cpu/.
_CPU_TORCH, _CPU_TORCHVISION = "torch==2.13.0", "torchvision==0.28.0"
_SGLANG_NEEDS = """
    transformers==5.19.0 tokenizers==0.23.2 compressed-tensors==0.18.0 openai==2.8.0 openai-harmony==0.0.4 aiohttp
    anthropic cffi dill einops fastapi gguf IPython jsonschema msgspec numpy orjson packaging partial_json_parser pillow
    prometheus-client psutil pybase64 pydantic python-multipart pyzmq requests scipy sentencepiece setproctitle tiktoken
    triton uvicorn uvloop xxhash zstandard
"""
_SGLANG_ALONE = ("xgrammar==0.2.7", "apache-tvm-ffi==0.1.11", "soundfile==0.13.1")
_VLLM_GPU_ONLY = re.compile(
    "torch|pynv|nvidia|nvtx|flashinfer|apache-tvm|tilelang|quack|tokenspeed|humming|fastsafetensors|instanttensor", re.I
)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "strop")
    return Path(os.environ.get("STROP_CACHE") or default).absolute()


def _folder(engine: str, on_gpu: bool) -> Path:
    return cache_folder() / "engines" / f"{engine}-{VERSIONS[engine]}-{'gpu' if on_gpu else 'cpu'}"


def has_gpu() -> bool:
    return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"))


def find_python(engine: str, on_gpu: bool) -> Path | None:
    """The interpreter that can run the engine: that of its own environment, or this one, as in the images."""
    python = built_python(_folder(engine, on_gpu))
    if python:
        return python
    return Path(sys.executable) if on_gpu and importlib.util.find_spec(engine) else None


def _require_compilers(engine: str, on_gpu: bool) -> None:
    """On an NVIDIA GPU, SGLang compiles kernels as it starts. It looks for nvcc in these places."""
    if engine != "sglang" or not on_gpu or Path("/dev/kfd").exists():
        return
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which(_USUAL_NVCC)
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout if nvcc else ""
    release = re.search(r"release (\d+)", version)
    lacks = []
    if not release or (int(release[1]) < _CUDA and not importlib.util.find_spec(engine)):  # an image has its own CUDA
        lacks.append(f"nvcc of CUDA {_CUDA}" + (f" ({nvcc} is of CUDA {release[1]})" if release else ""))
    if not shutil.which(os.environ.get("CXX") or "c++"):
        lacks.append("a C++ compiler")
    if lacks:
        raise InputError(
            f"SGLang compiles kernels when it starts, and this machine lacks {' and '.join(lacks)}. Install the CUDA "
            "toolkit and g++ and set CUDA_HOME, or add RUNNER=docker, or name a running engine with --server."
        )


def require_python(engine: str, on_gpu: bool) -> Path:
    _require_compilers(engine, on_gpu)
    python = find_python(engine, on_gpu)
    if not python:
        raise InputError(
            f"{engine} is not installed for {'a GPU' if on_gpu else 'the CPU'}. Run `python -m shared.engines.install "
            f"{engine}{'' if on_gpu else ' --cpu'}`, which `make` does by itself, or name a running one with --server."
        )
    return python


def install(engine: str, on_gpu: bool) -> None:
    if find_python(engine, on_gpu):
        return
    if on_gpu and Path("/dev/kfd").exists():
        raise InputError(f"PyPI has no {engine} for AMD GPUs. Add RUNNER=docker GPU=amd, or name one with --server.")
    _require_compilers(engine, on_gpu)
    folder = _folder(engine, on_gpu)
    with building(folder) as is_new:
        if is_new:
            logger.info(f"Installing {engine} {VERSIONS[engine]} into {folder}. This takes a few minutes, once.")
            if on_gpu:
                pip_install(folder, f"{engine}=={VERSIONS[engine]}")
            else:
                _install_for_cpu(engine, folder)


def built_python(folder: Path) -> Path | None:
    return folder / "bin/python" if (folder / STAMP).exists() else None


@contextmanager
def building(folder: Path) -> Iterator[bool]:
    """Yield True with an empty environment, which counts as built once the block ends. Other builders wait."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        is_new = not built_python(folder)
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
            run_installer(sys.executable, "-m", "venv", folder)
        yield is_new
        (folder / STAMP).touch()


def _install_for_cpu(engine: str, folder: Path) -> None:
    [packages] = folder.glob("lib/*/site-packages")
    pip_install(folder, "--no-deps", f"{engine}=={VERSIONS[engine]}")
    needs = _SGLANG_NEEDS.split()
    if engine == "vllm":
        [wheel] = metadata.distributions(name=engine, path=[str(packages)])
        needs = [need for need in wheel.requires or () if "extra ==" not in need and not _VLLM_GPU_ONLY.match(need)]
    pip_install(folder, _CPU_TORCH, *needs)
    pip_install(folder, "--no-deps", _CPU_TORCHVISION, *(_SGLANG_ALONE if engine == "sglang" else ()))
    # Beside a CPU build of torch, torchvision's operators do not load, and these two lines fail its whole import.
    shapes = packages / "torchvision/_meta_registrations.py"
    shapes.write_text(re.sub(r'.*register_fake\("torchvision::q?nms"\).*\n', "", shapes.read_text()))


def pip(folder: Path, *arguments: str | Path) -> None:
    run_installer(folder / "bin/python", "-m", "pip", "--disable-pip-version-check", *arguments)


def pip_install(folder: Path, *arguments: str | Path) -> None:
    pip(folder, "install", "--no-compile", *arguments)


def run_installer(*command: str | Path) -> None:
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if process.returncode:
        raise OutsideError(f"The installation failed. Check the network and the disk.\n{process.stdout[-2000:]}")


def _main() -> None:
    engine, *options = sys.argv[1:] or [""]
    if engine not in VERSIONS or options not in ([], ["--cpu"]):
        raise InputError("Usage: python -m shared.engines.install sglang|vllm [--cpu]")
    install(engine, has_gpu() and not options)


if __name__ == "__main__":
    sys.exit(exit_code_of(_main))
