import pytest

from shared.engines import install
from shared.errors import InputError


@pytest.mark.parametrize(
    ("release", "compiler", "lacks"),
    [
        (None, True, "nvcc of CUDA 13"),
        ("12.8", True, "is of CUDA 12"),
        ("13.0", False, "C\\+\\+"),
        ("13.0", True, None),
    ],
)
def test_sglang_is_not_installed_for_a_gpu_that_it_cannot_compile_for(tmp_path, monkeypatch, release, compiler, lacks):
    (tmp_path / "bin").mkdir()
    for name in ["nvcc"] * bool(release) + ["c++"] * compiler:
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\n")
        (tmp_path / "bin" / name).chmod(0o755)
    for name, value in {"CUDA_HOME": "", "STROP_CACHE": "cache", "CXX": "bin/c++"}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    commands = []
    monkeypatch.setattr(
        install,
        "run_installer",
        lambda *given: commands.append(given) or given[-1] == "sglang==0.5.23" or given[-1].mkdir(),
    )
    if lacks:
        with pytest.raises(InputError, match=lacks):
            install.install("sglang", on_gpu=True)
    else:
        install.install("sglang", on_gpu=True)
    assert bool(commands) == (not lacks)
