from tests.helpers import lines_of, report_of, statuses, strop


def test_the_real_model_passes_the_gate_and_the_probe_keeps_its_retrieval(test_data, tmp_path):
    settings = {"model": "HuggingFaceTB/SmolLM2-135M", "data": test_data / "data/text/wikitext2_valid.txt"}
    settings |= {"global_heads": "0,0.5", "window": 32, "length": 512, "random_plans": 0, "dtype": "fp32"}
    assert strop("bench", **settings, prefix_lengths=128, batch_sizes=1, warmup=0, repeats=1, out=tmp_path) == 0
    assert set(statuses(tmp_path).values()) == {"passed"}
    loss = {name: each["pass_key_loss"] for name, each in report_of(tmp_path)["metrics"]["quality"].items()}
    assert loss["q50"] < 0.5 * loss["q0"]
    assert [each["variant"] for each in lines_of(tmp_path / "results.jsonl")] == ["stock", "dense", "q0", "q50"]
