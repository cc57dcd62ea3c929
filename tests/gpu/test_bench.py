import pytest

from tests.helpers import lines_of, report_of


@pytest.mark.parametrize("graphs", [True, False])
def test_the_gate_passes_and_the_peak_counts_the_cache(bench, graphs):
    folder = bench(device="cuda", dtype="bf16", graphs=graphs, heal_steps=8, scoring="gates", gate_steps=4)
    assert report_of(folder)["metrics"]["gate"]["q25-bf16"]["max_logit_difference"] < 0.5
    assert all(each["peak_memory_bytes"] > each["persistent_kv_bytes"] for each in lines_of(folder / "results.jsonl"))
