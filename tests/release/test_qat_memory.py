import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from benchmarks.peak import measure
from jobs.qat.generation import assembled
from jobs.qat.plan import make_plan
from jobs.qat.settings import QatSettings
from jobs.qat.start import write_start
from shared.model.devices import free_memory, keeping_freed_memory
from shared.model.loading import open_model
from shared.model.tiny import save_tiny_model
from tests.helpers import flags, open_student, open_teacher, private_bytes, report_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SIZES = {"hidden_size": 512, "intermediate_size": 1280}
BLOCK_BYTES = 9.4e6  # in fp32


def test_the_estimate_covers_a_large_vocabulary(qat, qat_settings, tmp_path):
    model = save_tiny_model(tmp_path / "model", vocab_size=49152, hidden_size=128, intermediate_size=128)
    settings = {"model": model, "batch_tokens": 512, "eval_rows": 32, "samples": 0}
    peak = measure(["qat", *flags(**qat_settings | settings, out=tmp_path / "measured")])[1]
    assert peak < report_of(qat(dry_run=True, **settings))["metrics"]["memory_bytes"] < 2 * peak


def test_four_times_the_depth_adds_under_30_percent(qat, qat_settings, tmp_path):
    # The 48 extra layers are 450 MB in fp32, so holding them would show well beyond the limit.
    settings = {"block_tokens": 256, "sensitivity_tokens": 64, "steps": 1, "eval_rows": 2, "validation_rows": 1}
    settings |= {"samples": 1, "sample_tokens": 2, "max_length": 32, "max_kl": 10}
    peaks = []
    for depth in (16, 64):
        settings["model"] = save_tiny_model(tmp_path / f"model-{depth}", num_hidden_layers=depth, **SIZES)
        peaks.append(measure(["qat", *flags(**qat_settings | settings, out=tmp_path / str(depth))])[1])
    print(f"peak anonymous bytes at depth 16 and 64: {peaks}")
    assert peaks[1] < 1.3 * peaks[0]
    assert peaks[1] < report_of(qat(dry_run=True, **settings))["metrics"]["memory_bytes"] < 2 * peaks[1]


def growth_over_all_layers(file, model):
    student = open_student(file, model)
    with keeping_freed_memory(torch.device("cpu")):  # it leaves glibc serving blocks from the heap, as in a long run
        student.run_from(student.depth - 1, torch.randn(4, 32, 512, requires_grad=True), [])
    growth = {}
    for attempt in range(3):  # where blocks fall in the heap is partly chance
        free_memory()
        before = private_bytes()
        with assembled(student, file.parent):
            growth[f"assembly {attempt}"] = private_bytes() - before
    free_memory()
    before, last = private_bytes(), student.depth - 1
    student.run_from(0, torch.randn(4, 32, 512, requires_grad=True), [last])[last].sum().backward()
    return growth | {"backward": private_bytes() - before}


def test_freed_blocks_do_not_pile_up_in_the_heap(tmp_path):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=64, **SIZES)
    source = open_model(str(model))
    write_start(make_plan(QatSettings(layers="0,1"), source), open_teacher(model), tmp_path / "start.gguf")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        growth = fresh.submit(growth_over_all_layers, tmp_path / "start.gguf", model).result()
    print(growth)
    assert max(growth.values()) < 8 * BLOCK_BYTES, growth
