import shutil
import signal
from dataclasses import replace

import pytest
import torch
import transformers

from jobs.qat import job, verify
from jobs.qat.gguf import codecs, container
from jobs.qat.gguf.container import Packed
from jobs.qat.gguf.layout import join_rows
from jobs.qat.gguf.rotation import read_rotation
from jobs.qat.gguf.types import F32, OLD_Q2_0, PQ2_0, PTQ1_0, Q2_0
from jobs.qat.verify_student import TEACHER_SAMPLE
from shared.files import sha256
from shared.model.tiny import save_tiny_model
from tests.helpers import (
    HYBRID,
    LLAMA3,
    NARROW,
    in_release,
    logits_of,
    open_student,
    report_of,
    rewrite,
    signal_at,
    statuses,
    strop,
    token_rows,
    write_rows,
)
from tests.published import changed_copy


def vector_config():
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    return transformers.AutoConfig.for_model("qwen3_5_text", **sizes, **heads, **HYBRID, eos_token_id=None)


@pytest.fixture(scope="module")
def vector_teacher(folded_qwen35, tmp_path_factory):
    """A teacher of which the recorded file is a rough copy: its own weights, with noise."""
    model, folder = transformers.AutoModelForCausalLM.from_config(vector_config()), tmp_path_factory.mktemp("teacher")
    vector_config().save_pretrained(folder)
    student = open_student(folded_qwen35[1]["pq2_0"], folder)
    torch.manual_seed(0)
    for slot in student.slots.values():
        weight = join_rows([slot], [student.rows(slot)])
        noise = 0.5 * weight.std() * torch.randn_like(weight) if slot.role == "matrix" else 0
        name = slot.parameter if slot.layer is None else f"model.layers.{slot.layer}.{slot.parameter}"
        model.get_parameter(name).data.copy_(weight + noise)
    model.save_pretrained(folder)
    return folder


def differing(first, second):
    first, second = container.read(first), container.read(second)
    assert list(first.tensors) == list(second.tensors)
    return {name for name, packed in first.tensors.items() if not torch.equal(packed.data, second.tensors[name].data)}


@pytest.mark.parametrize("kind", ["q2_0", "pq2_0"])
def test_the_recorded_qwen35_gives_its_recorded_logits(folded_qwen35, vector_teacher, kind):
    vector, files = folded_qwen35
    logits = logits_of(open_student(files[kind], vector_teacher), vector["token_ids"])
    torch.testing.assert_close(logits, torch.tensor(vector["logits_transformers_5_27_float32"]), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kind", "layer"), [("pq2_0", 0), *in_release(("q2_0", 1))])
def test_refining_it_changes_that_layer_and_no_other_byte(qat, folded_qwen35, vector_teacher, kind, layer):
    student = folded_qwen35[1][kind]
    before = student.read_bytes()
    folder = qat(model=vector_teacher, student=student, layers=layer, alpha=1)
    metrics, after = report_of(folder)["metrics"], (folder / "model.gguf").read_bytes()
    assert metrics["kl_after"] < metrics["kl_before"] and metrics["codes_changed"] > 0
    changed = differing(student, folder / "model.gguf")
    assert changed and all(name.startswith(f"blk.{layer}.") for name in changed)
    header = len(before) - sum(packed.data.numel() + 31 for packed in container.read(student).tensors.values())
    assert len(after) == len(before) and after[:header] == before[:header]
    assert student.read_bytes() == before


def test_layers_that_are_not_ternary_yet_become_so_and_join_the_rotation(qat, rotated_gguf):
    first = rotated_gguf
    folder = qat("second", student=first, layers=1)
    assert all(name.startswith("blk.1.") for name in differing(first, folder / "model.gguf"))
    file, metrics = container.read(folder / "model.gguf"), report_of(folder)["metrics"]
    assert file.tensors["blk.1.ffn_up.weight"].type == Q2_0
    assert {"blk.0.ffn_up.weight", "blk.1.ffn_up.weight"} <= set(read_rotation(file).names)
    assert metrics["kl_student"] < metrics["kl_after"] < metrics["kl_before"]


def test_a_result_that_is_worse_on_the_validation_rows_gives_way_to_the_student(qat, finished_qat, monkeypatch):
    def spoil(training):
        name = "blk.1.ffn_down.weight"
        training.student.update({name: training.student.tensors[name].data.flip(0)})

    monkeypatch.setattr(job, "train_end_to_end", spoil)
    folder = qat(student=finished_qat / "model.gguf", layers=1)
    metrics = report_of(folder)["metrics"]
    assert sha256(folder / "model.gguf") == sha256(finished_qat / "model.gguf")
    assert metrics["kl_rejected"] > metrics["kl_after"] == metrics["kl_before"]
    assert "did not beat the student" in " ".join(report_of(folder)["notes"])


@pytest.mark.plants("kl")
def test_held_out_rows_can_fail_a_refinement_and_never_change_its_file(qat, tmp_path, monkeypatch):
    held_out = [write_rows(tmp_path / f"{seed}.jsonl", token_rows(8, seed=seed)) for seed in (1, 2)]
    settings = {"student": qat("rough", layers=1, block_tokens=128, steps=0) / "model.gguf", "layers": 1}
    passed = qat("passed", eval_data=held_out[0], **settings)
    evaluate = verify.evaluate

    def worse_after(*arguments):
        scores = evaluate(*arguments)
        if "after" in scores[""]:  # the held-out rows, and not the validation rows
            scores[""]["after"] = replace(scores[""]["after"], kl=1.01 * scores[""]["before"].kl)
        return scores

    monkeypatch.setattr(verify, "evaluate", worse_after)
    failed = qat("failed", expect=3, eval_data=held_out[1], **settings)
    assert sha256(failed / "checkpoint/candidate.gguf") == sha256(passed / "model.gguf") != sha256(settings["student"])


def test_tensors_that_mainline_merges_are_refined_in_place(qat, narrow_model, tmp_path):
    model = narrow_model("qwen35")
    plain = qat("plain", model=model, layers=1, rotate=False) / "model.gguf"
    tensors, changes = container.read(plain).tensors, {}
    for merged, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        weight = torch.cat([codecs.decode(tensors[f"blk.0.{part}.weight"]) for part in parts])
        changes |= {f"blk.0.{part}.weight": None for part in parts} | {
            f"blk.0.{merged}.weight": codecs.encode(weight, F32)
        }
    folder = qat(model=model, student=rewrite(plain, tmp_path / "merged.gguf", tensors=changes), layers=0)
    assert container.read(folder / "model.gguf").tensors["blk.0.attn_qkv_gate.weight"].type == Q2_0
    assert report_of(folder)["metrics"]["kl_student"] == pytest.approx(report_of(plain.parent)["metrics"]["kl_after"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_hidden_layers": 3}, "llama.block_count is 2, and the teacher's is 3"),
        ({"vocab_size": 520, "eos_token_id": 515}, "vocab_size is 512"),
        ({"rope_parameters": LLAMA3}, "lacks the teacher's RoPE factors"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope.freq_base"),
        ({"model_type": "qwen3"}, "general.architecture is llama"),
    ],
)
def test_a_student_of_another_model_is_refused(qat, finished_qat, tmp_path, capsys, config, cause):
    other = save_tiny_model(tmp_path / "other", **NARROW | config)
    assert not qat(expect=2, model=other, student=finished_qat / "model.gguf").exists()
    assert cause in capsys.readouterr().err


def resaved(model, folder, dtype=torch.float32, noise=0.0):
    """With noise on the attention's queries alone, as a light LoRA leaves a model."""
    network = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(model, folder))
    torch.manual_seed(0)
    for layer in network.model.layers:
        layer.self_attn.q_proj.weight.data += noise * torch.randn_like(layer.self_attn.q_proj.weight)
    network.to(dtype).save_pretrained(folder)
    return folder


def test_a_teacher_of_the_same_shape_is_told_by_its_weights(
    qat, finished_qat, rotated_gguf, narrow_model, tmp_path, capsys
):
    teachers = {
        "in bf16": resaved(narrow_model(), tmp_path / "bf16", torch.bfloat16),
        "tuned": resaved(narrow_model(), tmp_path / "tuned", noise=3e-4),
        "unrelated": save_tiny_model(tmp_path / "unrelated", seed=1, **NARROW),
    }
    all_ternary = finished_qat / "model.gguf"
    of_another_tool = rewrite(rotated_gguf, tmp_path / "other.gguf", {TEACHER_SAMPLE: None})
    for student, cause in [(all_ternary, "had other weights"), (of_another_tool, "was rounded from other weights")]:
        for name, teacher in teachers.items():
            qat(model=teacher, student=student, dry_run=True, expect=0 if name == "in bf16" else 2)
            assert name == "in bf16" or cause in capsys.readouterr().err


def test_a_file_that_is_all_trained_is_told_from_an_unrelated_teacher(qat, folded_qwen35, tmp_path, capsys):
    transformers.AutoModelForCausalLM.from_config(vector_config()).save_pretrained(tmp_path / "unrelated")
    assert not qat(expect=2, model=tmp_path / "unrelated", student=folded_qwen35[1]["pq2_0"]).exists()
    assert "does not match" in capsys.readouterr().err


def as_ptq1_0(packed):
    """An independent packer: five base-3 digits a byte, in runs of 16 and 8 bytes, then four in each of 2 bytes."""
    codes, scales, _ = codecs.unpack(packed)
    parts = []
    for run, size in zip((codes.long() + 1).split([80, 40, 8], -1), (16, 8, 2), strict=True):
        digits = run.unflatten(-1, (-1, size))
        number = sum(digits[..., position, :] * 3 ** (4 - position) for position in range(digits.shape[-2]))
        parts.append(((number * 256 + 242) // 243).to(torch.uint8))
    return Packed(PTQ1_0, packed.shape, torch.cat([*parts, scales.half().view(torch.uint8)], -1).flatten(1))


@pytest.mark.parametrize("old", [as_ptq1_0, lambda packed: Packed(OLD_Q2_0, packed.shape, packed.data)])
def test_read_only_types_convert_value_for_value_and_can_be_refined(qat, folded_qwen35, vector_teacher, tmp_path, old):
    files = folded_qwen35[1]
    tensors = {name: old(each) for name, each in container.read(files["pq2_0"]).tensors.items() if each.type == PQ2_0}
    student = rewrite(files["pq2_0"], tmp_path / "old.gguf", tensors=tensors)
    for kind, wanted in ((None, "pq2_0"), ("q2_0", "q2_0")):
        assert strop("qat", convert=True, student=student, format=kind, out=tmp_path / wanted) == 0
        assert not differing(tmp_path / wanted / "model.gguf", files[wanted])
    assert (
        statuses(qat(model=vector_teacher, student=student, layers=0, block_tokens=128, steps=0))["untouched"]
        == "passed"
    )


def test_a_conversion_that_would_lose_values_is_refused(qat, tiny_model, tmp_path, capsys):
    student = qat(model=tiny_model(hidden_size=128, intermediate_size=128), layers=1, steps=0) / "model.gguf"
    assert strop("qat", convert=True, student=student, format="pq2_0", out=tmp_path / "out") == 2
    assert "a scale for every 64 weights" in capsys.readouterr().err


def test_the_latest_runs_file_can_be_refined_and_that_run_resumed(qat_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert strop("qat", **qat_settings | {"layers": 0, "steps": 0}) == 0
    first = (latest := tmp_path / "runs/qat/latest").resolve()
    signal_at(monkeypatch, job, "train_end_to_end", 1, signal.SIGTERM)
    assert [strop("qat", **qat_settings, student="runs/qat/latest/model.gguf") for _ in range(2)] == [143, 0]
    assert latest.resolve() != first and len(list(latest.parent.iterdir())) == 3


@pytest.mark.plants("kl_student")
def test_ternary_layers_that_get_worse_in_a_coarser_format_fail(qat, tiny_model):
    settings = {"model": tiny_model(), "layers": 1, "steps": 0}
    folder = qat(expect=3, student=qat("fine", **settings) / "model.gguf", format="tq2_0", block_tokens=1, **settings)
    assert statuses(folder)["kl_student"] == "failed"


def test_a_student_with_its_own_yarn_and_without_the_teachers_padding_is_refined(qat, bonsai_like):
    teacher, student, its_own_model = bonsai_like
    ids, plain = list(range(3, 60)), changed_copy(teacher, student.parent / "plain", vocab_size=512)
    torch.testing.assert_close(*(logits_of(open_student(student, each), ids) for each in (its_own_model, plain)))
    folder = qat(model=teacher, student=student, layers=1, samples=1, sample_tokens=8)
    metrics = report_of(folder)["metrics"]
    assert metrics["kl_after"] < metrics["kl_before"] and statuses(folder)["untouched"] == "passed"
