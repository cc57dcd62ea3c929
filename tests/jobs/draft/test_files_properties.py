import json
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.draft.answers import Answers, Turn
from jobs.draft.dflash import Drafter
from jobs.draft.folder import load_drafter, new_config, read_config, save_drafter
from jobs.draft.settings import DraftSettings
from shared.errors import InputError
from tests.helpers import CPU, lines_of, write_rows

seeded = settings(derandomize=True, deadline=None, max_examples=60)
IDS = st.lists(st.integers(0, 10**6), min_size=1, max_size=3)
TURNS = st.builds(Turn, IDS, IDS, st.sampled_from(["stop", "length"]), st.text(max_size=4), st.booleans())
ROWS = st.dictionaries(st.integers(0, 5), st.lists(TURNS, min_size=1, max_size=3), max_size=4)
JUNK = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2.5, 10**12, math.nan, math.inf, "", "4", "x", [], [0], [-1], [[1]], {}]
)
TARGET = SimpleNamespace(
    model_type="llama", vocab_size=32, hidden_size=16, num_hidden_layers=6, num_attention_heads=2, head_dim=8
)
SOURCE = SimpleNamespace(config=TARGET, tokenizer=None)
KEYS = [
    *("architectures", "dflash_config", "block_size", "num_target_layers", "vocab_size", "hidden_size", "head_dim"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size", "hidden_act"),
    *("rms_norm_eps", "rope_theta", "rope_parameters", "rope_scaling", "layer_types", "attention_bias", "is_causal"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def written(path, rows):
    path.unlink(missing_ok=True)
    answers = Answers(path, 6)
    for row, turns in rows.items():
        answers.add(row, turns)
    return path


def held(answers):
    return {row: answers.turns(row) for row in range(6) if row in answers}


@seeded
@given(ROWS, st.floats(0, 1) | st.just(1))
def test_answers_cut_anywhere_keep_their_whole_rows(folder, rows, share):
    path = written(folder / "answers", rows)
    content = path.read_bytes()
    cut = content[: int(share * len(content))]
    path.write_bytes(cut)
    whole, lines = {}, cut.count(b"\n")
    for row, turns in rows.items():
        lines -= len(turns)
        if lines >= 0:
            whole[row] = turns
    answers = Answers(path, 6)
    assert held(answers) == whole and answers.counts["rows_regenerated"] == len(whole)
    assert path.read_bytes() == written(folder / "whole", whole).read_bytes()


THREE_ROWS = {row: [Turn([row], [7], "stop"), Turn([row, 7], [8], "stop")] for row in range(3)}


@pytest.mark.parametrize(
    "change",
    [{"id": -1}, {"id": 6}, {"id": [0, 1]}, {"turns": 0}, {"turns": 99}, {"answer": "text"}, {"prompt": [-1]}],
    ids=str,
)
def test_a_wrong_value_in_the_answers_is_refused_and_costs_no_row(tmp_path, change):
    lines = lines_of(written(tmp_path / "answers", THREE_ROWS))
    path = write_rows(tmp_path / "answers", [lines[0] | change, lines[1] | change, *lines[2:]])
    with pytest.raises(InputError, match="damaged after byte 0"):
        Answers(path, 6)
    assert len(lines_of(path)) == 6


def test_a_removed_line_does_not_join_two_rows(tmp_path):
    path = write_rows(tmp_path / "answers", lines_of(written(tmp_path / "answers", THREE_ROWS))[1:])
    with pytest.raises(InputError, match="damaged after byte 0"):
        Answers(path, 6)


def test_answers_saved_by_an_editor_or_joined_twice_count_once(tmp_path):
    path = written(tmp_path / "answers", THREE_ROWS)
    path.write_text(path.read_text().replace("\n", "\r\n\r\n") * 2, "utf-8-sig")
    answers = Answers(path, 6)
    assert held(answers) == THREE_ROWS and answers.counts["rows_regenerated"] == 3


def test_answers_of_a_later_format_are_left_alone(tmp_path):
    path = write_rows(tmp_path / "answers", [{"format": 2}])
    with pytest.raises(InputError, match="another format"):
        Answers(path, 6)
    assert lines_of(path) == [{"format": 2}]


@pytest.fixture(scope="module")
def changed(folder):
    """The folder of a small drafter, with some keys of its config replaced."""
    config = new_config(DraftSettings(draft_layers=1, block_size=4), SOURCE)
    save_drafter(folder / "drafter", config, Drafter(config).state_dict(), torch.float32)
    fields = json.loads((folder / "drafter/config.json").read_text())
    del fields["rope_parameters"]  # as transformers 4 writes it
    return lambda change: write_rows(folder / "drafter/config.json", [fields | change]).parent


@settings(seeded, max_examples=20)
@given(st.integers(1, 3), st.integers(2, 32), st.sets(st.integers(0, 4), min_size=1), st.integers(0, 31))
def test_any_drafters_config_reads_back(tmp_path_factory, layers, block_size, taps, mask):
    chosen = DraftSettings(draft_layers=layers, block_size=block_size, taps=sorted(taps), mask_token_id=mask)
    path = tmp_path_factory.mktemp("any") / "drafter"
    save_drafter(path, new_config(chosen, SOURCE), {}, torch.float32)
    config = read_config(path, TARGET)
    assert (config.num_hidden_layers, config.block_size) == (layers, block_size)
    assert config.dflash_config == {"target_layer_ids": sorted(taps), "mask_token_id": mask}


@settings(seeded, max_examples=200)
@given(st.sampled_from(KEYS), JUNK)
def test_any_value_in_a_config_is_refused_or_gives_a_drafter_that_runs(changed, key, item):
    path = changed({key: item})
    try:
        drafter = load_drafter(path, TARGET, CPU)
    except InputError as error:
        assert str(path) in str(error)
        return

    def attend(_, *inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True)

    positions = torch.arange(2 + drafter.block_size)
    states = drafter(torch.ones(2, 16), torch.tensor([1]), torch.eye(32, 16), positions, attend)
    assert states.shape == (1, drafter.block_size - 1, 16) and states.isfinite().all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_act": "SILU"}, "hidden_act 'SILU' is unknown"),
        ({"rope_theta": math.nan}, "rope_theta"),
        ({"block_size": 4.5}, "block_size 4.5"),
        ({"num_hidden_layers": 10**12}, "from 1 to 4096"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"is_causal": "false"}, "is_causal"),
        ({"intermediate_size": 2**24}, "lacks layers.0.mlp"),
    ],
)
def test_a_config_that_cannot_run_is_named(changed, change, cause):
    with pytest.raises(InputError, match=cause):
        load_drafter(changed(change), TARGET, CPU)


def test_a_dead_link_to_the_weights_is_named(changed, tmp_path):
    (tmp_path / "config.json").symlink_to(changed({}) / "config.json")
    (tmp_path / "model.safetensors").symlink_to("../../blobs/gone")
    with pytest.raises(InputError, match="Copy them again"):
        load_drafter(tmp_path, TARGET, CPU)
