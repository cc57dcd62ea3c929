import base64
import functools
import json
import os
from pathlib import Path

import pytest

from shared.tiny import save_tiny_model
from tests.helpers import MODELS, QUICK_BENCH, QUICK_DRAFT, QUICK_QAT, QUICK_SFT, strop, token_rows, write_rows


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("STROP_TEST_DATA"):
        pytest.skip("STROP_TEST_DATA does not name the folder with data/ and vectors/")
    return Path(os.environ["STROP_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @functools.cache
    def build(name="llama"):
        return save_tiny_model(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])

    return build


@pytest.fixture(scope="session")
def token_data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "ids.jsonl", token_rows())


@pytest.fixture(scope="session")
def qat_settings(tiny_model, token_data):
    return QUICK_QAT | {"model": tiny_model(), "data": token_data}


@pytest.fixture(scope="session")
def sft_settings(tiny_model):
    return QUICK_SFT | {"model": tiny_model()}


def runner(job, defaults, folder):
    """Runs a quick job in this process, asserts its exit code, and returns its folder."""

    def run(out="run", expect=0, **settings):
        assert strop(job, **defaults | settings, out=folder / out) == expect
        return folder / out

    return run


@pytest.fixture
def qat(qat_settings, tmp_path):
    return runner("qat", qat_settings, tmp_path)


@pytest.fixture
def sft(sft_settings, tmp_path):
    return runner("sft", sft_settings, tmp_path)


@pytest.fixture(scope="session")
def draft_settings(tmp_path_factory):
    return QUICK_DRAFT | {
        "model": save_tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=4, hidden_size=128)
    }


@pytest.fixture
def draft(draft_settings, tmp_path):
    return runner("draft", draft_settings, tmp_path)


@pytest.fixture(scope="session")
def finished_draft(draft_settings, tmp_path_factory):
    return runner("draft", draft_settings, tmp_path_factory.mktemp("finished"))()


@pytest.fixture
def bench(tiny_model, tmp_path):
    return runner("bench", QUICK_BENCH | {"model": tiny_model()}, tmp_path)


@pytest.fixture(scope="session")
def finished_qat(qat_settings, tmp_path_factory):
    """One run for the tests that only read it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert strop("qat", **qat_settings, out=folder) == 0
    return folder


@pytest.fixture(scope="session")
def folded_qwen35(test_data, tmp_path_factory):
    """The recorded tiny Qwen3.5: its vector, and its file in each format."""
    vector = json.loads((test_data / "vectors/tiny_qwen35_folded.json").read_text())
    files = {name: tmp_path_factory.mktemp("qwen35") / f"{name}.gguf" for name in ("q2_0", "pq2_0")}
    for name, path in files.items():
        path.write_bytes(base64.b64decode(vector[f"gguf_{name}"]["base64"]))
    return vector, files
