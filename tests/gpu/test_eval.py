import pytest

from tests.helpers import report_of


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_the_gpu_scores_as_the_cpu_does(evaluate, narrow_model, dtype, tolerance):
    settings = {"against": narrow_model(), "eval_rows": 6}
    on_gpu, on_cpu = evaluate("gpu", device="cuda", dtype=dtype, **settings), evaluate("cpu", **settings)
    for name in ("accuracy", "loss", "loss_against", "kl"):
        assert report_of(on_gpu)["metrics"][name] == pytest.approx(report_of(on_cpu)["metrics"][name], rel=tolerance)


def test_sft_and_qat_measure_accuracy_there(sft, qat, router, tickets):
    settings = {"model": router / "model", "data": tickets, "device": "cuda", "dtype": "bf16", "max_drop": 1}
    for folder in (sft("sft", lr=1e-4, **settings), qat("qat", steps=0, layers=1, llama_cpp=False, **settings)):
        assert report_of(folder)["metrics"]["accuracy_before"] == 1
