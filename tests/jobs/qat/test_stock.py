import time

import pytest
import torch
from pydantic import ValidationError
from transformers import AutoModelForCausalLM

from jobs.qat import network
from jobs.qat.models import Teacher
from jobs.qat.settings import QatSettings
from shared.errors import InputError
from shared.model.loading import open_model
from shared.model.stock import check_against_stock
from tests.helpers import CPU, in_release, logits_of, open_student, open_teacher, report_of
from tests.published import changed_copy, save_published

IDS = list(range(3, 40))


def scaled_embedding(patch):
    look_up = Teacher.look_up
    patch.setattr(Teacher, "look_up", lambda self, ids: 1.02 * look_up(self, ids))


def other_rope(patch):
    build = network.build_skeleton

    def faulty(config, device):
        skeleton = build(config, device)
        skeleton.model.rotary_emb.inv_freq /= 2
        return skeleton

    patch.setattr(network, "build_skeleton", faulty)


def no_final_gains(patch):
    patch.setattr(Teacher, "outer_weights", lambda *_: {"model.norm.weight": torch.ones(64)})


def embedding_as_head(patch):
    patch.setattr(Teacher, "head_slot", property(lambda self: self.slots["token_embd.weight"]))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (scaled_embedding, "embedding"),
        (other_rope, "RoPE"),
        (no_final_gains, "final norm"),
        (embedding_as_head, "head"),
    ],
)
def test_a_teacher_that_differs_from_stock_transformers_is_refused(narrow_model, monkeypatch, fault, cause):
    fault(monkeypatch)
    source = open_model(str(narrow_model()))
    with pytest.raises(InputError, match=f"first in [^:]*{cause}"):
        check_against_stock(source, False, [IDS], open_teacher(narrow_model()).activations, CPU)


def test_the_job_compares_before_it_makes_a_folder(qat, monkeypatch, capsys):
    embedding_as_head(monkeypatch)
    assert not qat(expect=2).exists() and "disagree" in capsys.readouterr().err


def test_a_head_of_its_own_is_used_though_the_config_says_tied(qat, finished_qat, narrow_model, tmp_path):
    model = changed_copy(narrow_model(), tmp_path / "model", tie_word_embeddings=True)
    folder = qat(model=model)
    assert report_of(folder)["metrics"]["kl_after"] == pytest.approx(report_of(finished_qat)["metrics"]["kl_after"])
    head = AutoModelForCausalLM.from_pretrained(model).lm_head.weight
    torch.testing.assert_close(open_student(folder / "model.gguf", narrow_model()).head, head, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", in_release("llava", "qwen3_5"))
def test_the_language_model_of_a_wrapper_is_the_teacher(qat, tmp_path, kind):
    model = save_published(tmp_path / "model", kind)
    folder = qat(model=model, max_kl=10)
    assert logits_of(open_student(folder / "model.gguf", model), IDS).isfinite().all()


def test_long_lists_of_layers_take_no_time():
    start = time.process_time()
    assert QatSettings(layers="5-9, 0-6,3,12").layers == "0,1,2,3,4,5,6,7,8,9,12"
    with pytest.raises(InputError, match="--layers has 9999"):
        QatSettings(layers=["0-9999"] * 50_000).layer_numbers(30)
    for layers in ("0-99999999999", "1" + " " * 200_000 + "2"):
        with pytest.raises(ValidationError, match="expected layers"):
            QatSettings(layers=layers)
    assert time.process_time() - start < 5  # minutes, if the work grew with the square of the length
