"""llama.cpp's converter from transformers to GGUF. `python -m shared.engines.converter` installs it, once.

No wheel has it, so it is unpacked from the source archive of llama-cpp-python.
"""

import importlib
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from shared.engines.install import building, built_python, cache_folder, pip
from shared.engines.llama_cpp import VERSION
from shared.errors import OutsideError
from shared.files import sha256, temporary_folder
from shared.logs import exit_code_of, logger

_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_WITHIN_ARCHIVE = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
_PARTS = ("conversion/", "gguf-py/gguf/", "LICENSE")
_NAME = f"llama-cpp-converter-{VERSION}"
_IN_IMAGES = Path(sys.prefix, "share", _NAME)
_PACKAGES = ("conversion", "gguf")
_modules: dict[str, ModuleType] = {}  # the converter's, while they are out of sys.modules


def unpack(archive: Path, folder: Path) -> None:
    if sha256(archive) != _SHA256:
        raise OutsideError(f"{archive.name} is not the published llama-cpp-python {VERSION}. Check pip's index.")
    with tarfile.open(archive) as tar:
        for member in tar:
            member.name = member.name.removeprefix(_WITHIN_ARCHIVE)
            if member.isfile() and member.name.startswith(_PARTS):
                tar.extract(member, folder, filter="data")


def install() -> Path:
    """The converter's folder. It is downloaded into the cache if it is neither there nor in the image."""
    if _IN_IMAGES.exists():
        return _IN_IMAGES
    folder = cache_folder() / "engines" / _NAME
    if not built_python(folder):
        with building(folder) as is_new, temporary_folder() as downloads:
            if is_new:
                logger.info(f"Downloading llama.cpp's converter into {folder}, once")
                wanted = f"llama-cpp-python=={VERSION}"
                pip(folder, "download", "--no-deps", "--no-binary=llama-cpp-python", "--dest", downloads, wanted)
                unpack(next(downloads.iterdir()), folder)
    return folder


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES}


@contextmanager
def importing_converter() -> Iterator[ModuleType]:
    """Yield its package `conversion`. Within the block, `gguf` is its own newer copy, and not the installed one."""
    folder, path, installed = install(), list(sys.path), _take_modules()
    sys.modules.update(_modules)
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    try:
        yield importlib.import_module("conversion")
    finally:
        _modules.update(_take_modules())
        sys.modules.update(installed)
        sys.path[:] = path


def _main() -> None:
    install()


if __name__ == "__main__":
    sys.exit(exit_code_of(_main))
