"""QLoRA, the adapter's targets, going on from one, and keeping it alone."""

import json
import shutil
import signal

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from jobs.sft.lora import find_targets
from jobs.sft.settings import SftSettings
from shared.config.parsing import parse_settings
from shared.model.loading import empty_model, open_model
from shared.training.loop import Trainer
from tests.helpers import in_release, lines_of, report_of, signal_at, statuses, strop
from tests.jobs.sft.test_gradients import save_family
from tests.published import save_published

IDS = torch.tensor([[1, 50, 2, 9, 77, 300]])


def adapted(base, adapter, **options):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, **options), adapter)


def assert_merged_is(model, folder):
    merged = AutoModelForCausalLM.from_pretrained(folder / "model")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)


def adapted_modules(folder):
    names = load_file(folder / "adapter/adapter_model.safetensors")
    return {name.partition(".layers.0.")[2].partition(".lora_")[0] for name in names} - {""}


@pytest.mark.parametrize("bits", ["4bit", *in_release("8bit")])
def test_an_adapter_over_quantised_weights_is_merged_onto_the_original_ones(sft, narrow_model, monkeypatch, bits):
    kinds, step = set(), Trainer.step

    def watched(trainer, *arguments):
        kinds.update(each.dtype for name, each in trainer.module.named_parameters() if "_proj.base_layer" in name)
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", watched)
    monkeypatch.setattr("shared.model.saving.SHARD_BYTES", 100_000)
    folder = sft(load_in=bits, lora_rank=4, lr=1e-2)
    assert kinds == {torch.uint8 if bits == "4bit" else torch.int8}
    assert_merged_is(adapted(narrow_model(), folder / "adapter"), folder)
    metrics = report_of(folder)["metrics"]
    assert 1e-6 < abs(metrics["eval_loss_after"] - metrics["eval_loss_trained"]) < 0.05
    assert len(list(folder.glob("model/model-*.safetensors"))) > 2


@pytest.mark.parametrize(("bits", "storage"), [(4, "bfloat16"), *in_release((4, "uint8"), (8, "uint8"))])
def test_a_base_that_is_published_quantised_is_merged_unquantised(sft, narrow_model, tmp_path, bits, storage):
    base, config = tmp_path / "base", BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_storage=storage)
    shutil.copytree(narrow_model(), base)
    AutoModelForCausalLM.from_pretrained(narrow_model(), quantization_config=config).save_pretrained(base)
    sft("full", expect=2, model=base)
    folder = sft(model=base, lora_rank=4, lr=1e-2)
    assert "quantization_config" not in json.loads((folder / "model/config.json").read_text())
    dequantised = AutoModelForCausalLM.from_pretrained(base).dequantize(torch.float32)
    assert_merged_is(peft.PeftModel.from_pretrained(dequantised, folder / "adapter"), folder)


ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}


@pytest.mark.parametrize(
    ("targets", "wanted"),
    [
        ("v_proj,q_proj", {"self_attn.q_proj", "self_attn.v_proj"}),
        *in_release(("attention", ATTENTION), ("mlp", {"mlp.up_proj", "mlp.gate_proj", "mlp.down_proj"})),
    ],
)
def test_lora_targets(sft, targets, wanted):
    assert adapted_modules(sft(lora_rank=2, lora_targets=targets)) == wanted


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen2_moe", *in_release("qwen3_moe", "granitemoe", "olmoe", "qwen35_moe")]
)
def test_every_mixture_gets_an_adapter_on_its_experts_and_none_on_its_router(sft, tmp_path, name):
    base = save_family(tmp_path / "base", name)
    folder = sft(model=base, lora_rank=2, lr=1e-2, max_steps=2)
    before, after = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (base, folder / "model"))
    for key in before:
        assert torch.equal(before[key], after[key]) != ("_proj" in key and "bias" not in key), key
    stored, saved = (load_file(path / "model.safetensors").keys() for path in (base, folder / "model"))
    assert saved == (before.keys() if name == "qwen35_moe" else stored)
    assert_merged_is(adapted(base, folder / "adapter"), folder)


def test_an_adapter_goes_on_from_where_it_was_and_can_be_kept_alone(sft, narrow_model, tmp_path):
    first = sft("first", lora_rank=4, lr=1e-2, template="alpaca", merge=False)
    assert set(report_of(first)["outputs"]) == {"adapter"} and not (first / "model").exists()
    assert "vllm serve" in (first / "report.html").read_text()
    second = sft("second", model=None, adapter=first, lr=1e-3)
    before, after = (report_of(folder)["metrics"] for folder in (first, second))
    assert after["eval_loss_before"] == pytest.approx(before["eval_loss_after"], rel=1e-5)
    assert after["eval_loss_after"] < after["eval_loss_before"] < before["eval_loss_before"]
    assert_merged_is(adapted(narrow_model(), second / "adapter"), second)
    sft("twice", expect=2, model=second / "model", adapter=second / "adapter")
    sft("other rank", expect=2, adapter=first, lora_rank=8)
    assert strop("eval", model=first, max_new_tokens=2, eval_rows=2, device="cpu", out=tmp_path / "eval") == 0


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"init_lora_weights": "pissa"},
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_that_is_not_plain_lora_on_the_blocks_is_refused(sft, narrow_model, tmp_path, capsys, config):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(narrow_model()), peft.LoraConfig(**config))
    model.save_pretrained(tmp_path / "foreign", save_embedding_layers=False)
    sft(expect=2, adapter=tmp_path / "foreign")
    assert "not plain LoRA" in capsys.readouterr().err


def test_targets_go_by_what_a_layer_is_where_all_are_called_mixer(tmp_path):
    model = empty_model(open_model(str(save_published(tmp_path, "nemotron_h"))).config, False)
    names = [{path.rpartition(".")[2] for path in find_targets(model, [group])[0]} for group in ("attention", "mlp")]
    assert names == [{"in_proj", "q_proj", "k_proj", "v_proj", "o_proj"}, {"up_proj", "down_proj"}]


@pytest.mark.plants("reload")
def test_an_adapter_alone_that_is_not_the_trained_one_fails(sft, monkeypatch):
    save = peft.PeftModel.save_pretrained

    def halved(model, *arguments, **options):
        model.peft_config["default"].lora_alpha /= 2
        save(model, *arguments, **options)

    monkeypatch.setattr(peft.PeftModel, "save_pretrained", halved)
    assert statuses(sft(expect=3, lora_rank=4, lr=1e-2, merge=False))["reload"] == "failed"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"load_in": "4bit"}, "Add --lora-rank"),
        ({"merge": False}, "--no-merge is for an adapter"),
        ({"lora_targets": "mlp"}, "Add --lora-rank"),
        ({"load_in": "8bit", "lora_rank": 2, "gpus": 2, "sharding": "fsdp"}, "cannot split"),
        ({"lora_rank": 2, "lora_targets": "q_porj"}, "Did you mean q_proj"),
        ({"lora_rank": 2, "lora_targets": "experts"}, "has no experts"),
        ({"adapter": "."}, "has no adapter_config.json"),
        ({"beta": 0.5}, "Add --loss dpo"),
        ({"loss": "dpo", "lora_rank": 2, "lora_dropout": 0.1}, "Leave out --lora-dropout"),
        ({"mix": "3,1"}, "Repeat --data"),
        ({"patience": 2, "eval_share": 0.01}, "needs validation rows"),
    ],
)
def test_what_cannot_be_done_is_refused_before_weights_are_loaded(sft, monkeypatch, capsys, settings, said):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("it loaded"))
    assert not sft(expect=2, **settings).exists()
    assert said in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("flags", "lr"),
    [
        ("", 5e-5),
        ("--lora-rank 8", 2e-4),
        ("--adapter a", 2e-4),
        ("--lora-rank 8 --lr 5e-5", 5e-5),
        ("--loss dpo", 2e-6),
    ],
)
def test_the_default_learning_rate_suits_the_method(flags, lr):
    settings = parse_settings("sft", SftSettings, flags.split())
    assert settings.lr == lr and ("lr" in settings.model_fields_set) == ("--lr" in flags)


MODES = {
    "qlora": {"load_in": "4bit", "lora_rank": 4},
    "dpo": {"loss": "dpo"},
    "8bit": {"load_in": "8bit", "lora_rank": 4, "merge": False},
    "qlora-dpo": {"load_in": "4bit", "lora_rank": 4, "loss": "dpo"},
}


def curve(folder):
    return [entry["loss"] for entry in lines_of(folder / "metrics.jsonl")]


@pytest.mark.parametrize("mode", ["qlora-dpo", *in_release("qlora", "dpo", "8bit")])
def test_each_mode_resumes_to_the_same_result(sft, monkeypatch, mode):
    unbroken = sft("unbroken", **MODES[mode])
    signal_at(monkeypatch, Trainer, "step", 2, signal.SIGTERM)
    sft(expect=143, **MODES[mode])
    monkeypatch.setattr("jobs.sft.dpo.margins", lambda *_: pytest.fail("the reference was computed again"))
    resumed = sft(**MODES[mode])
    assert curve(resumed) == curve(unbroken)
    assert report_of(resumed)["metrics"]["eval_loss_after"] == report_of(unbroken)["metrics"]["eval_loss_after"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("llama", MODES["qlora-dpo"], marks=pytest.mark.integration),
        *in_release(("llama", MODES["dpo"] | {"sharding": "fsdp"}), ("llama", MODES["8bit"])),
        *in_release(("mixtral", {"lora_rank": 2}), ("qwen35_moe", {}), ("qwen35", MODES["dpo"])),
    ],
)
def test_two_ranks_train_as_one_does(sft, tmp_path, name, settings):
    settings = settings | {"model": save_family(tmp_path / "base", name), "batch_size": 3}
    one, two = sft("one", **settings | {"sharding": None}), sft("two", gpus=2, **settings)
    assert curve(two) == pytest.approx(curve(one), rel=1e-2 if settings.get("load_in") == "8bit" else 1e-3)
