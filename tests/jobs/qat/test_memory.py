import sys

import pytest

from benchmarks.peak import measure
from shared.tiny import save_tiny_model
from tests.helpers import flags, report_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_estimate_covers_a_large_vocabulary(qat, qat_settings, tmp_path):
    model = save_tiny_model(tmp_path / "model", vocab_size=49152, hidden_size=128, intermediate_size=128)
    settings = {"model": model, "batch_tokens": 512, "eval_rows": 32, "samples": 0}
    peak = measure(["qat", *flags(**qat_settings | settings, out=tmp_path / "measured")])[1]
    assert peak < report_of(qat(dry_run=True, **settings))["metrics"]["memory_bytes"] < 2 * peak


def test_four_times_the_depth_adds_under_30_percent(qat, qat_settings, tmp_path):
    # The 48 extra layers are 450 MB in fp32, so holding them would show well beyond the limit.
    sizes = {"hidden_size": 512, "intermediate_size": 1280}
    settings = {"block_tokens": 256, "sensitivity_tokens": 64, "steps": 1, "eval_rows": 2, "validation_rows": 1}
    settings |= {"samples": 1, "sample_tokens": 2, "max_length": 32}
    peaks = []
    for depth in (16, 64):
        settings["model"] = save_tiny_model(tmp_path / f"model-{depth}", num_hidden_layers=depth, **sizes)
        peaks.append(measure(["qat", *flags(**qat_settings | settings, out=tmp_path / str(depth))])[1])
    print(f"peak anonymous bytes at depth 16 and 64: {peaks}")
    assert peaks[1] < 1.3 * peaks[0]
    assert peaks[1] < report_of(qat(dry_run=True, **settings))["metrics"]["memory_bytes"] < 2 * peaks[1]
