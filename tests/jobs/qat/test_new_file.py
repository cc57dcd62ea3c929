import json
import shutil

import pytest
import torch

from jobs.qat import job
from jobs.qat.data import DOMAINS
from jobs.qat.gguf import codecs, container
from jobs.qat.gguf.rotation import EMBEDDING, HEAD, read_rotation
from jobs.qat.training import trainable
from shared.files import sha256
from shared.model.tiny import save_tiny_model
from shared.run.checkpoints import load_checkpoint
from tests.helpers import in_release, lines_of, open_student, report_of, statuses, strop, token_rows, write_rows


def types(folder):
    return {name: packed.type.name for name, packed in container.read(folder / "model.gguf").tensors.items()}


def test_a_run_leaves_a_checked_file_and_its_report(finished_qat):
    report = report_of(finished_qat)
    assert (report["format"], report["job"], report["status"]) == (1, "qat", "passed")
    assert report["outputs"] == {"model.gguf": sha256(finished_qat / "model.gguf")}
    metrics = report["metrics"]
    assert metrics["kl_after"] < 0.5 * metrics["kl_before"]
    assert metrics["distance_after"] < metrics["distance_before"]
    assert metrics["codes_changed_share"] > 0.05
    assert (metrics["rows"], metrics["rows_dropped"]) == (120, 0)
    assert (finished_qat / "report.html").read_text().count("data:image/svg+xml") == 4 + ("kl_stock" in metrics)
    assert not (finished_qat / "checkpoint/cache").exists()
    assert not any(key.startswith("prism.") for key in container.read(finished_qat / "model.gguf").metadata)


@pytest.mark.parametrize("name", ["qwen2", "qwen35", *in_release("tied", "qwen3")])
def test_each_architecture_trains(qat, narrow_model, name):
    folder = qat(model=narrow_model(name), block_tokens=2048, rotate=name != "qwen2")
    assert report_of(folder)["metrics"]["kl_after"] < 0.6 * report_of(folder)["metrics"]["kl_before"]
    assert (read_rotation(container.read(folder / "model.gguf")) is None) == (name == "qwen2")


@pytest.mark.parametrize(("kind", "rest"), [("q2_0", None), ("pq2_0", "f16"), ("tq2_0", "q4_0")])
def test_only_the_named_layers_become_ternary(qat, tiny_model, kind, rest):
    found = types(qat(model=tiny_model(), block_tokens=128, layers=1, format=kind, rest=rest, rotate=False, steps=0))
    for name, stored in found.items():
        wanted = "f32" if "norm" in name else kind if name.startswith("blk.1.") else rest or "q8_0"
        assert stored == wanted.upper(), name


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_ternary_embeddings(qat, tiny_model, name):
    folder = qat(model=tiny_model(name), block_tokens=128, steps=0, layers="all", ternary_embeddings=True, rotate=True)
    file = container.read(folder / "model.gguf")
    assert {stored for tensor, stored in types(folder).items() if "norm" not in tensor} == {"Q2_0"}
    assert EMBEDDING in read_rotation(file).names
    assert (file.get("prism.hadamard.version"), HEAD in file.tensors) == ((2, False) if name == "tied" else (1, True))
    assert report_of(folder)["metrics"]["bits_per_weight"] < 2.3


@pytest.mark.parametrize("stage", ["block", "end_to_end"])
def test_gradient_steps_move_codes_scales_and_norm_gains(qat, monkeypatch, stage):
    moved, step = [], trainable.Trainable.step

    def watched(self, optimizer, rate):
        before = self.packed()
        step(self, optimizer, rate)
        for name, data in self.packed().items():
            old, new = (container.Packed(*self._student.tensors[name].spec, each) for each in (before[name], data))
            if old.type.ternary:
                pairs = zip(("codes", "scales"), codecs.unpack(old), codecs.unpack(new), strict=False)
                moved.extend(part for part, a, b in pairs if not torch.equal(a, b))
            elif not torch.equal(old.data, new.data):
                moved.append("norms")

    monkeypatch.setattr(trainable.Trainable, "step", watched)
    qat(layers=1, **({"steps": 0} if stage == "block" else {"block_epochs": 0, "steps": 4, "end_to_end_code_lr": 0.4}))
    assert set(moved) == {"codes", "scales", "norms"}


@pytest.mark.release
def test_end_to_end_steps_are_kept_only_where_they_help(qat):
    none, ruinous, helpful = (qat(f"lr-{lr}", lr=lr, steps=30) for lr in (0, 1, 1e-3))
    assert sha256(ruinous / "model.gguf") == sha256(none / "model.gguf")
    assert report_of(helpful)["metrics"]["kl_after"] < report_of(none)["metrics"]["kl_after"]


@pytest.mark.release
def test_alpha_pulls_the_states_towards_the_teachers(qat, tiny_model):
    # Both start their steps from one state, and go far enough that the effect (4%) outweighs a CPU's rounding.
    settings = {"model": tiny_model(), "block_epochs": 0, "steps": 40, "lr": 0.02}
    low, high = (report_of(qat(f"alpha-{alpha}", alpha=alpha, **settings))["metrics"] for alpha in (0, 100))
    assert high["distance_after"] < 0.98 * low["distance_after"]


def test_recomputing_changes_no_byte(qat, finished_qat):
    assert sha256(qat(recompute=False) / "model.gguf") == sha256(finished_qat / "model.gguf")


def test_bf16_compute(qat, finished_qat):
    kl = report_of(qat(dtype="bf16"))["metrics"]["kl_after"]
    assert kl == pytest.approx(report_of(finished_qat)["metrics"]["kl_after"], rel=0.25)


def test_the_teacher_answers_bare_prompts_and_samples_stay_text(qat, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"<script>{n}</script>"} for n in range(30)])
    folder = qat(data=data, max_new_tokens=6, samples=2, sample_tokens=4, other_rows=1)
    answers = [each for path in folder.glob("checkpoint/answers-*") for each in load_checkpoint(path)[1]["answers"]]
    assert len(answers) == 30 and max(map(len, answers)) == 6
    page = (folder / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
    metrics = report_of(folder)["metrics"]
    assert metrics["kl_other_after"] > 0 and list(metrics["domains"]) == list(DOMAINS)
    assert all(0 < each["kl"] < each["kl_p99"] and each["agreement"] < 1 for each in metrics["domains"].values())


@pytest.mark.integration
def test_smoke_needs_no_network_and_is_never_the_latest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    assert strop("qat", smoke=True) == 0
    [folder] = (tmp_path / "runs/qat").iterdir()
    assert statuses(folder)["kl"] == "passed"


def test_a_dry_run_reads_no_weights_and_writes_only_where_asked(qat, qat_settings, narrow_model, tmp_path, monkeypatch):
    bare = shutil.copytree(narrow_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.chdir(tmp_path)
    assert strop("qat", **qat_settings | {"model": bare}, dry_run=True) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["bare"]
    report = report_of(qat(model=bare, dry_run=True))
    assert report["status"] == "dry-run" and report["metrics"]["memory_bytes"] > 0 and report["metrics"]["rows"] == 120
    assert report_of(qat())["status"] == "passed"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layers": 2}, "layers are 0-1"),
        ({"size": "5GB", "bits": 4}, "--size and --bits each decide the file's size"),
        ({"size": "big"}, "--size"),
        ({"format": "q4_k_m", "rotate": True}, "--rotate is for ternary files"),
        ({"bits": 5, "llama_cpp": False}, "--bits needs llama.cpp"),
        ({"max_length": 4}, "its prompt fills --max-length 4"),
        ({"data": "no/such.jsonl"}, "No data at no/such.jsonl"),
        ({"model": "./no-such-model"}, "has no config.json"),
        ({"student": "missing.gguf"}, "missing.gguf: No such file"),
        ({"device": "cuda:63"}, "use --device cpu"),
    ],
)
def test_bad_input_is_refused_before_any_work(qat, capsys, settings, cause):
    assert not qat(expect=2, **settings).exists()
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "config", "settings", "cause"),
    [
        ("llama", {"intermediate_size": 192}, {"format": "pq2_0"}, "192 wide, and PQ2_0 needs a multiple of 128. Use"),
        ("llama", {"intermediate_size": 96}, {}, "No ternary format holds it"),
        ("mistral", {"sliding_window": 64}, {}, "a sliding window of 64 tokens, which a llama GGUF file cannot"),
        ("llama", {"hidden_act": "relu"}, {}, "the activation relu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "RoPE scaling of type dynamic"),
        ("gpt2", {}, {}, "which qat cannot follow"),
        ("llama", {}, {"size": "100kB"}, "too small for this model. Give at least --size"),
        ("qwen2", {}, {"rotate": True}, "does not load rotated qwen2"),
    ],
)
def test_a_model_that_the_file_cannot_hold_is_refused(qat, tmp_path, capsys, model_type, config, settings, cause):
    assert not qat(expect=2, model=save_tiny_model(tmp_path / "model", model_type, **config), **settings).exists()
    assert cause in capsys.readouterr().err


def test_a_checkpoint_with_a_vision_tower(qat, narrow_model, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(narrow_model("qwen35"), tmp_path / "multimodal")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    weights = load_file(narrow_model("qwen35") / "model.safetensors")
    nested = {
        k.replace("language_model.", "").replace("model.", "model.language_model."): v for k, v in weights.items()
    }
    save_file(nested | {"model.visual.pos_embed.weight": torch.ones(4, 4)}, folder / "model.safetensors")
    assert open_student(qat(model=folder) / "model.gguf", folder).file.get("general.architecture") == "qwen35"


def test_prompts_are_answered_until_there_are_enough_tokens(qat, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in token_rows(400)])
    metrics = report_of(qat(data=data, max_new_tokens=500, max_length=30, answer_batch=4))["metrics"]
    assert 1280 <= metrics["training_tokens"] < 1280 + 8 * 30


def test_a_dry_run_sees_damaged_weights(qat, narrow_model, tmp_path, capsys):
    model = shutil.copytree(narrow_model(), tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"cut")
    qat(expect=2, model=model, dry_run=True)
    assert "is damaged" in capsys.readouterr().err


def test_the_stated_share_of_built_in_text_is_mixed_into_the_data(qat, monkeypatch):
    made, answer = [], job.add_answers
    monkeypatch.setattr(job, "add_answers", lambda *arguments: made.append(answer(*arguments)) or made[-1])
    qat(built_in_share=0.5, layers=1, steps=0, max_length=64, max_new_tokens=4)
    own, built_in = (sum(len(each.ids) for each in part) for part in (made[0].train, made[0].built_in))
    assert 512 <= own < 512 + 32 and own <= built_in < own + 64
    assert all(each.has_answer for each in made[0].built_in)


def test_fisher_matrices_that_are_too_large_to_save_are_measured_again(qat, finished_qat, monkeypatch):
    monkeypatch.setattr("jobs.qat.training.sensitivity.LARGEST_SAVED", 0)
    again, saved = (lines_of(folder / "metrics.jsonl")[0] | {"stage": 0} for folder in (qat(), finished_qat))
    assert again == pytest.approx(saved, rel=0.1) and again["start"] == pytest.approx(saved["start"], rel=1e-2)


def test_built_in_prompts_that_do_not_fit_the_context_are_no_error(qat):
    metrics = report_of(qat(data=None, max_length=96, dry_run=True))["metrics"]
    assert metrics["rows"] == 192 and metrics["rows_dropped"] > 0.2 * 192
