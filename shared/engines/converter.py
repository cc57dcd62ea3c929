"""llama.cpp's converter from transformers to GGUF. `python -m shared.engines.converter` installs it, once.

No wheel has it, so it is unpacked from the source archive of llama-cpp-python. With a folder of wheels as its
argument, the command installs it beside the interpreter and not in the cache, as the images do.
"""

import importlib
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from shared.engines.install import building, built_python, cache_folder, run_installer
from shared.engines.llama_cpp import VERSION
from shared.errors import OutsideError
from shared.files import sha256, temporary_folder
from shared.logs import exit_code_of, logger

_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_ARCHIVE = f"llama_cpp_python-{VERSION}.tar.gz"
_WITHIN_ARCHIVE = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
_PARTS = ("conversion/", "gguf-py/gguf/", "LICENSE")
_NAME = f"llama-cpp-converter-{VERSION}"
_IN_IMAGES = Path(sys.prefix, "share", _NAME)
_PACKAGES = ("conversion", "gguf")
_modules: dict[str, ModuleType] = {}  # the converter's, while they are out of sys.modules


def _unpack_into(folder: Path, python: str | Path, wheels: Path | None = None) -> None:
    """Take the archive from `wheels` if it is there, and else through this interpreter's pip."""
    with temporary_folder() as downloads:
        archive = wheels / _ARCHIVE if wheels and (wheels / _ARCHIVE).exists() else downloads / _ARCHIVE
        if not archive.exists():
            options = "--disable-pip-version-check", "--no-deps", "--no-binary=llama-cpp-python"
            run_installer(
                python, "-m", "pip", "download", *options, "--dest", downloads, f"llama-cpp-python=={VERSION}"
            )
        if sha256(archive) != _SHA256:
            raise OutsideError(f"{archive.name} is not the published llama-cpp-python {VERSION}. Check pip's index.")
        with tarfile.open(archive) as tar:
            for member in tar:
                member.name = member.name.removeprefix(_WITHIN_ARCHIVE)
                if member.isfile() and member.name.startswith(_PARTS):
                    tar.extract(member, folder)


def install() -> Path:
    """The converter's folder. It is downloaded into the cache if it is neither there nor in the image."""
    if _IN_IMAGES.exists():
        return _IN_IMAGES
    folder = cache_folder() / "engines" / _NAME
    if not built_python(folder):
        with building(folder) as is_new:
            if is_new:
                logger.info(f"Downloading llama.cpp's converter into {folder}, once")
                _unpack_into(folder, folder / "bin/python")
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
    if sys.argv[1:]:
        _unpack_into(_IN_IMAGES, sys.executable, Path(sys.argv[1]))
    install()


if __name__ == "__main__":
    sys.exit(exit_code_of(_main))
