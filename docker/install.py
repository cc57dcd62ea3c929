"""Installs Strop's dependencies into an image, and keeps the base's own torch and transformers.

`python3 docker/install.py` installs them, preferring the wheels in wheels/.
`python3 docker/install.py --collect` puts the wheels that this Python lacks there instead, for a build without network.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

# The base built these for its GPUs and its serving engine. pip's replacements would be for other hardware.
_KEPT = ("torch", "torchvision", "torchaudio", "triton", "transformers")


def _kept_versions() -> dict[str, str]:
    return {name: found.version for name in _KEPT for found in list(metadata.distributions(name=name))[:1]}


def _pip(*arguments: str) -> bool:
    return subprocess.run([sys.executable, "-m", "pip", *arguments], check=False).returncode == 0


def main(root: Path, collect: bool) -> str | None:
    """Returns what went wrong, if anything."""
    if importlib.util.find_spec("tomllib") is None:
        return "Strop needs Python 3.11 or later, and this base has an older one. Choose another BASE_IMAGE."
    import tomllib

    if importlib.util.find_spec("pip") is None:
        subprocess.run([sys.executable, "-m", "ensurepip"], check=True)
    project = tomllib.loads((root / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    wanted = project["project"]["dependencies"] + extras["llama-cpp"] + extras["bitsandbytes"]
    wanted += project["build-system"]["requires"]
    lines = (root / "constraints.txt").read_text().splitlines()
    kept, wheels = _kept_versions(), str(root / "wheels")
    pins = dict(line.split("==") for line in lines if "==" in line) | kept

    with tempfile.TemporaryDirectory() as folder:
        constraints, report = Path(folder, "constraints.txt"), Path(folder, "report.json")
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        options = ["--dry-run", "--report", str(report)] if collect else []
        if not _pip("install", *options, "--constraint", str(constraints), "--find-links", wheels, *wanted):
            have = ", ".join(f"{name} {version}" for name, version in kept.items()) or "no torch"
            return (
                f"pip cannot install the dependencies and keep what the base has ({have}). If it reports a conflict "
                "above, choose a BASE_IMAGE within the ranges in pyproject.toml."
            )
        if not collect and "triton" in kept:  # only a GPU build of torch brings it
            for kernels in extras["linear-attention"]:
                # causal-conv1d compiles against the base's torch.
                if not _pip(
                    "install", "--no-build-isolation", "--constraint", str(constraints), "--find-links", wheels, kernels
                ):
                    print(f"The image lacks {kernels}, so Qwen3.5 will run slower in it.", file=sys.stderr)
        if collect:
            missing = (item["metadata"] for item in json.loads(report.read_bytes())["install"])
            names = [f"{item['name']}=={item['version']}" for item in missing]
            if names and not _pip("wheel", "--no-deps", "--find-links", wheels, "--wheel-dir", wheels, *names):
                return "pip cannot fetch or build a wheel; see above."
            # llama.cpp's converter is only in the source archive.
            source = "--no-binary=llama-cpp-python", *extras["llama-cpp"]
            if not _pip("download", "--no-deps", "--dest", wheels, *source):
                return "pip cannot fetch the source archive of llama-cpp-python; see above."
    return None


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent.parent, collect=sys.argv[1:] == ["--collect"]))
