import shutil

from huggingface_hub import ModelCard

from shared.run.lineage import runs_behind
from tests.helpers import report_of
from tests.tickets import LEARNING


def test_a_card_has_the_data_the_settings_and_the_figures_and_no_path(router, tickets):
    card = ModelCard.load(router / "model/README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None
    assert all(
        text in card.text for text in ("`tickets.jsonl`", "| accuracy | 100.0% | before: 0.0%", "| lr | `0.01` |")
    )
    assert str(tickets.parent) not in card.content and str(router.parent.parent) not in card.content


def test_a_gguf_file_has_its_card_beside_it(finished_qat):
    card = ModelCard.load(finished_qat / "README.md")
    assert card.data.library_name == "gguf" and "held-out KL" in card.text
    assert "--include=README.md" in report_of(finished_qat)["commands"]["Publish it"]


def test_a_card_may_be_edited(sft, router, tickets, tmp_path):
    card = shutil.copytree(router, tmp_path / "run") / "model/README.md"
    card.write_text(card.read_text() + "Mine.")
    assert (sft(data=tickets, **LEARNING) / "model/README.md").read_text().endswith("Mine.")


def test_the_runs_behind_a_model_stay_the_same_when_a_link_moves_on(sft, router, tmp_path):
    (tmp_path / "latest").symlink_to(router)
    folder = sft(model=tmp_path / "latest/model")
    (tmp_path / "latest").unlink()
    assert [run.folder for run in runs_behind(str(folder))] == [folder, router]
