import pytest
import torch

from shared.model import tuning


@pytest.fixture(autouse=True)
def on_a_gpu_with_every_tuned_path(monkeypatch):
    """A job would pass on its plain path, and hide that the tuned one fails on this GPU."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    dropped, drop = [], tuning._drop
    monkeypatch.setattr(tuning, "_drop", lambda *why: dropped.append(why) or drop(*why))
    yield
    assert not dropped
