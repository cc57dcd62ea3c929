"""The GPU tests and benchmarks on a machine without network, in a Python that has torch, transformers and triton.

`python -m tools.offline collect FOLDER VERSION` fetches all else that they need, for that version of Python.
`python -m tools.offline run FOLDER MODULE ...` runs a module with it, and installs nothing.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
# What that Python has already, and the large readers of Parquet and hub data sets.
_LEFT_OUT = {"torch", "transformers", "huggingface-hub", "safetensors", "numpy", "datasets", "pyarrow"}
_NEED_TORCH = {"accelerate", "peft"}
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")
_CACHE, _VERSION = "cache.zip", "python-version.txt"


def _name(requirement: str) -> str:
    return re.split(r"[<>=]", requirement)[0]


def collect(folder: Path, version: str) -> None:
    from shared.engines import converter, install

    listed = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [each for each in [*listed, "pytest"] if _name(each) not in _LEFT_OUT]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={version}"]
    pip += [f"--dest={folder}", *(f"--platform={each}_{os.uname().machine}" for each in _PLATFORMS)]
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    subprocess.run([*pip, *(each for each in wanted if _name(each) not in _NEED_TORCH)], check=True)
    subprocess.run(
        [*pip, "--no-deps", *(each for each in wanted if _name(each) in _NEED_TORCH), "diskcache"], check=True
    )
    for numpy in folder.glob("numpy-*"):
        numpy.unlink()
    for llama_cpp in sorted((install.cache_folder() / "wheels").glob("llama_cpp_python-*"))[-1:]:
        shutil.copy(llama_cpp, folder)  # it loads a plain C library, so it suits any Python
    source = converter.install()
    with zipfile.ZipFile(folder / _CACHE, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in [*source.glob("conversion/**/*.py"), *source.glob("gguf-py/**/*.py"), source / "LICENSE"]:
            archive.write(path, Path("engines", source.name, path.relative_to(source)))
        archive.writestr(f"engines/{source.name}/{install.STAMP}", "")
    (folder / _VERSION).write_text(version)
    print(f"{folder} holds {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.0f} MB for Python {version}.")


def run(folder: Path, command: list[str]) -> int | str:
    """Returns the module's exit code, or what is wrong with the folder."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    if not (folder / _VERSION).is_file() or (folder / _VERSION).read_text() != version:
        return f"{folder} has no wheels for this Python. Fill it with `make gpu-wheels GPU_PYTHON={version}`."
    with tempfile.TemporaryDirectory() as name:
        packages, cache = Path(name, "packages"), Path(name, "cache")
        for wheel in folder.glob("*.whl"):
            shutil.unpack_archive(wheel, packages, "zip")
        shutil.unpack_archive(folder / _CACHE, cache)
        paths = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, "STROP_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
        return subprocess.run([sys.executable, "-m", *command], env=os.environ | variables, check=False).returncode


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["collect", place, python]:
            collect(Path(place), python)
        case ["run", place, *module] if module:
            sys.exit(run(Path(place), module))
        case _:
            sys.exit(__doc__)
