import base64
import contextlib
import fnmatch
import functools
import gc
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from shared.logs import configure_logging
from shared.model.tiny import save_tiny_model
from shared.run.report import Check
from tests.helpers import (
    GGUF_MODELS,
    QUICK_BENCH,
    QUICK_DRAFT,
    QUICK_EVAL,
    QUICK_QAT,
    QUICK_SFT,
    narrow,
    strop,
    token_rows,
    write_rows,
)
from tests.tickets import LEARNING, ticket_rows

SLOW_TIERS = ("release", "integration")


def tier_of(item):
    """The slowest that its folder or one of its marks names."""
    named = {item.path.parent.name, *(mark.name for mark in item.iter_markers())}
    return next((tier for tier in ("gpu", *SLOW_TIERS) if tier in named), "quick")


def pytest_configure():
    configure_logging()


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", *SLOW_TIERS], help="run only the tests of this tier")


def pytest_ignore_collect(collection_path, config):
    """These folders import programs that the quick tests do without."""
    return (config.getoption("tier") == "quick" and collection_path.name in SLOW_TIERS) or None


def pytest_collection_modifyitems(config, items):
    if tier := config.getoption("tier"):
        config.hook.pytest_deselected(items=[item for item in items if tier_of(item) != tier])
        items[:] = [item for item in items if tier_of(item) == tier]
    gc.freeze()  # or every collection walks all that has been imported


@pytest.fixture(autouse=True, scope="session")
def nothing_is_compiled():
    """The slower tiers have llama.cpp installed, and the quick one does without."""
    with pytest.MonkeyPatch.context() as patch:
        for user in ("jobs.qat.runtime", "jobs.draft.served"):
            patch.setattr(f"{user}.compiling_llama_cpp", lambda: contextlib.nullcontext(lambda: "not in tests"))
        yield


@pytest.fixture(autouse=True)
def no_unread_work(request, monkeypatch):
    """Plots and llama.cpp's process would be much of a tiny run. The runs that fixtures share still have both."""
    if tier_of(request.node) == "quick":
        for user in ("jobs.qat.runtime", "jobs.draft.served"):
            monkeypatch.setattr(f"{user}.find_llama_cpp", lambda: None)
        for kind in () if request.node.get_closest_marker("plots") else ("Plot", "Map"):
            monkeypatch.setattr(f"shared.run.plots.{kind}.data_uri", lambda _: "")


@pytest.fixture(autouse=True)
def planted_faults_fail(request, monkeypatch):
    failed, init = [], Check.__init__

    def watched(check, *arguments, **keywords):
        init(check, *arguments, **keywords)
        if check.status == "failed":
            failed.append(check.name)

    monkeypatch.setattr(Check, "__init__", watched)
    yield
    for mark in request.node.iter_markers("plants"):
        assert fnmatch.filter(failed, *mark.args), f"the check {mark.args[0]} did not fail"


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("STROP_TEST_DATA"):
        pytest.skip("STROP_TEST_DATA does not name the folder with data/ and vectors/")
    return Path(os.environ["STROP_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @functools.cache
    def build(name="llama", **sizes):
        return save_tiny_model(tmp_path_factory.mktemp(name), GGUF_MODELS[name][0], **GGUF_MODELS[name][1] | sizes)

    return build


@pytest.fixture(scope="session")
def narrow_model(tiny_model):
    return lambda name="llama": tiny_model(name, **narrow(name))


@pytest.fixture(scope="session")
def token_data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "ids.jsonl", token_rows())


@pytest.fixture(scope="session")
def qat_settings(narrow_model, token_data):
    return QUICK_QAT | {"model": narrow_model(), "data": token_data}


@pytest.fixture(scope="session")
def sft_settings(narrow_model):
    return QUICK_SFT | {"model": narrow_model()}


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
def tickets(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "tickets.jsonl", ticket_rows())


@pytest.fixture(scope="session")
def router(sft_settings, tickets, tmp_path_factory):
    """The folder of an sft run whose model routes the tickets."""
    return runner("sft", sft_settings | LEARNING, tmp_path_factory.mktemp("router"))(data=tickets)


@pytest.fixture
def evaluate(router, tickets, tmp_path):
    return runner("eval", QUICK_EVAL | {"model": router, "data": tickets}, tmp_path)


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
    return runner("bench", QUICK_BENCH | {"model": tiny_model(hidden_size=64, intermediate_size=64)}, tmp_path)


@pytest.fixture(scope="session")
def finished_qat(qat_settings, tmp_path_factory):
    """One run for the tests that only read it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert strop("qat", **qat_settings, out=folder) == 0
    return folder


@pytest.fixture(scope="session")
def rotated_gguf(qat_settings, tmp_path_factory):
    return runner("qat", qat_settings, tmp_path_factory.mktemp("rotated"))(rotate=True, layers=0) / "model.gguf"


@pytest.fixture
def trained_qat(qat, finished_qat, tmp_path):
    """Like `qat`, in a run that was stopped after its training, so that only writing and checking are left."""
    shutil.copytree(finished_qat, tmp_path / "run", ignore=shutil.ignore_patterns("report.*", "model.gguf"))
    return qat


@pytest.fixture(scope="session")
def folded_qwen35(test_data, tmp_path_factory):
    """The recorded tiny Qwen3.5: its vector, and its file in each format."""
    vector = json.loads((test_data / "vectors/tiny_qwen35_folded.json").read_text())
    files = {name: tmp_path_factory.mktemp("qwen35") / f"{name}.gguf" for name in ("q2_0", "pq2_0")}
    for name, path in files.items():
        path.write_bytes(base64.b64decode(vector[f"gguf_{name}"]["base64"]))
    return vector, files


@pytest.fixture
def bonsai_like(qat, tmp_path):
    """As with Ternary Bonsai 1.7B: a teacher, a student that has YaRN and fewer embedding rows, and its own model."""
    sizes = narrow("qwen3") | {"tie_word_embeddings": True}
    teacher = save_tiny_model(tmp_path / "teacher", "qwen3", vocab_size=576, **sizes)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    own = save_tiny_model(tmp_path / "own", "qwen3", rope_parameters=yarn, **sizes)
    weights = load_file(teacher / "model.safetensors")
    save_file({name: weight[:512].clone() for name, weight in weights.items()}, own / "model.safetensors")
    return teacher, qat("student", model=own, block_tokens=128, steps=0) / "model.gguf", own
