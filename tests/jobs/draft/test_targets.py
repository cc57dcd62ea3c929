import json

import pytest
import torch
from safetensors.torch import load_file

from jobs.draft import stock, training
from jobs.draft.blocks import collate_blocks, draft_blocks, draw_anchors
from jobs.draft.dflash import Drafter
from jobs.draft.folder import load_drafter, new_config
from jobs.draft.settings import DraftSettings
from shared.data.examples import Example
from shared.model import generation
from shared.model.loading import open_model
from tests.helpers import CPU, in_release, not_passed, report_of
from tests.published import CONFIGS, changed_copy, save_kimi, save_published


@pytest.mark.parametrize("kind", ["gemma4", *in_release(*(kind for kind in CONFIGS if kind != "gemma4"))])
@pytest.mark.integration
def test_published_families_get_a_drafter(draft, tmp_path, kind):
    folder = draft(model=save_published(tmp_path / "model", kind))
    assert not_passed(folder) == {"served"}
    scale = json.loads((folder / "drafter/config.json").read_text())["dflash_config"].get("input_embedding_scale")
    assert scale == (8 if kind.startswith("gemma") else None)
    assert ("Serve it in vLLM" in report_of(folder)["commands"]) == (scale is None)


@pytest.mark.parametrize("with_vision", [False, True])
def test_kimi_is_built_without_its_own_code(tmp_path, with_vision):
    source = open_model(str(save_kimi(tmp_path, with_vision)), trust_remote_code=True)
    assert stock.embedding_scale(source, DraftSettings(trust_remote_code=True)) == 1
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(
        stock.embedding_and_head(source, True)[1], stored["language_model." * with_vision + "lm_head.weight"]
    )


def test_the_export_reads_scaled_embeddings_as_training_read_plain_ones(draft_settings, tmp_path, monkeypatch):
    source, settings = open_model(str(draft_settings["model"])), DraftSettings(taps=[0], block_size=4)
    trained = Drafter(new_config(settings, source))
    monkeypatch.setattr(training, "best_weights", lambda *_: trained.state_dict().items())
    training.export_drafter(tmp_path, None, torch.ones(128), new_config(settings, source, 8), source.config)
    served = Drafter(new_config(settings, source))  # as SGLang, which gets the scale from the target's embedding
    served.load_state_dict(load_file(tmp_path / "drafter/model.safetensors"))

    row, embedding = draw_anchors(Example.of([3, 4, 5], [6, 7, 8, 9]), 4), torch.randn(512, 128)
    blocks = collate_blocks([row], lambda ids: torch.randn(len(ids), 128), CPU.device)
    wanted = draft_blocks(trained, blocks, blocks.states, embedding)
    for drafter, table in (
        (served, 8 * embedding),
        (load_drafter(tmp_path / "drafter", source.config, CPU, 8), embedding),
    ):
        torch.testing.assert_close(draft_blocks(drafter, blocks, blocks.states, table), wanted, atol=1e-4, rtol=0)


def test_a_drafters_own_config_scales_and_caps_its_logits(draft_settings):
    config = new_config(DraftSettings(taps=[0]), open_model(str(draft_settings["model"])))
    config.dflash_config |= {"output_multiplier": 0.5, "final_logit_softcapping": 2}
    assert Drafter(config).scaled(torch.tensor([4.0, 1e3])).tolist() == pytest.approx([1.52319, 2], abs=1e-5)


def test_a_head_of_its_own_is_used_though_the_config_says_tied(draft, draft_settings, finished_draft, tmp_path):
    folder = draft(model=changed_copy(draft_settings["model"], tmp_path / "model", tie_word_embeddings=True))
    trained, wanted = (load_file(each / "drafter/model.safetensors") for each in (folder, finished_draft))
    torch.testing.assert_close(trained, wanted)
    assert "--json-model-override-args" in report_of(folder)["commands"]["Serve it in SGLang"]


def other_scale(patch):
    patch.setattr(stock, "embedding_scale", lambda *_: 2)


def embedding_as_head(patch):
    tables = stock.embedding_and_head
    patch.setattr(stock, "embedding_and_head", lambda *arguments: [tables(*arguments)[0]] * 2)


def shifted_taps(patch):
    patch.setattr(stock, "Decoder", lambda model, taps: generation.Decoder(model, [tap + 1 for tap in taps]))


def other_logits(patch):
    run = generation.Decoder.run

    def doubled(*arguments, **options):
        logits, states = run(*arguments, **options)
        return 2 * logits, states

    patch.setattr(generation.Decoder, "run", doubled)


def forgetful_cache(patch):
    patch.setattr(generation.Decoder, "new_cache", lambda _: None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (other_scale, "its scale"),
        (embedding_as_head, "head's"),
        (shifted_taps, "layer 0"),
        (forgetful_cache, "layer 0"),
        (other_logits, "cached logits"),
    ],
)
def test_a_target_that_differs_from_stock_transformers_is_refused_at_once(draft, monkeypatch, capsys, fault, cause):
    fault(monkeypatch)
    assert not draft(expect=2).exists()
    assert cause in " ".join(capsys.readouterr().err.split())
