from shared.engines.install import install
from tests.helpers import QUICK_BENCH, lines_of, report_of, statuses, strop


def test_the_real_model_passes_the_gate_and_its_plan_keeps_its_retrieval(test_data, tmp_path):
    settings = {"model": "HuggingFaceTB/SmolLM2-135M", "data": test_data / "data/text/wikitext2_valid.txt"}
    settings |= {"global_heads": "0,0.5", "window": 32, "length": 512, "random_plans": 0, "dtype": "fp32"}
    assert strop("bench", **settings, prefix_lengths=128, batch_sizes=1, warmup=0, repeats=1, out=tmp_path) == 0
    assert set(statuses(tmp_path).values()) == {"passed"}
    loss = {name: each["pass_key_loss"] for name, each in report_of(tmp_path)["metrics"]["quality"].items()}
    assert loss["q50"] < 0.5 * loss["q0"]
    accuracy = report_of(tmp_path)["metrics"]["task_accuracy"]
    assert accuracy["q0"] < 0.5 <= accuracy["dense"] and accuracy["q0"] < accuracy["q50"]
    assert [each["variant"] for each in lines_of(tmp_path / "results.jsonl")] == ["stock", "dense", "q0", "q50"]


def test_vllm_serves_a_plan_of_layers_with_more_room_in_its_cache(tiny_model, tmp_path):
    install("vllm", on_gpu=False)
    settings = QUICK_BENCH | {"sinks": None, "window": 32, "length": 700, "heal_steps": 0, "random_plans": 0}
    assert strop("bench", **settings, model=tiny_model(), granularity="layer", task_rows=0, out=tmp_path) == 0
    served = report_of(tmp_path)["metrics"]["served"]["q50"]
    assert served["logprob_gap"] < 1e-3 < 0.1 < served["logprob_gap_to_unwindowed"]
    assert served["kv_capacity_tokens"] > 1.4 * served["dense_kv_capacity_tokens"]
