"""--prompt-format, --system, and the split of labelled rows."""

from collections import Counter
from dataclasses import replace

import pytest

from shared.data.reading import read_rows
from shared.data.rows import RowCounts
from shared.data.sources import find_source
from shared.data.store import RowStore
from shared.errors import InputError
from tests.helpers import strop, write_rows


def turns_of(path, columns=(), **prompting):
    rows = read_rows(replace(find_source(str(path)), **prompting), dict(columns), RowCounts())
    return [[turn["content"] for turn in row.messages] for row in rows]


def test_a_prompt_is_made_of_columns_and_their_text_stays_text(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "Export of May\nSubject;Input;Team\nNo. 007;{body} costs 1.10;billing\nHelp;;it\n"
    )
    turns = turns_of(table, {"answer": "team"}, prompt_format="{{{subject}}}: {input}", system="Route it.")
    assert turns == [["Route it.", "{No. 007}: {body} costs 1.10", "billing"], ["Route it.", "{Help}: ", "it"]]


def test_a_rows_own_system_prompt_stays(tmp_path, capsys):
    file = write_rows(tmp_path / "rows.jsonl", [{"system": "Mine.", "prompt": "a"}, {"prompt": "b"}])
    assert turns_of(file, system="Given.") == [["Mine.", "a"], ["Given.", "b"]]
    assert "1 rows" in capsys.readouterr().out


def test_a_column_that_no_row_has_is_named(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"subject": "a", "body": "b", "answer": "c"}])
    with pytest.raises(InputError, match=r"has \{bdy\}.*Did you mean body"):
        turns_of(file, prompt_format="{subject} {bdy}")


@pytest.mark.parametrize("text", ["no column", "{", "{}", '{"a": 1}', "{a!r}"])
def test_a_format_without_plain_columns_is_refused(text, capsys):
    assert strop("sft", prompt_format=text) == 2 and "columns in braces" in capsys.readouterr().err


def test_labelled_rows_are_held_out_by_class_and_each_class_keeps_one(tmp_path):
    sizes = {"common": 60, "usual": 30, "rare": 3, "once": 1}
    rows = [{"prompt": f"{label} {n}", "answer": label} for label, size in sizes.items() for n in range(size)]
    store = RowStore(find_source(str(write_rows(tmp_path / "rows.jsonl", rows))), {})
    store.find_classes(are_stated=False)
    order = [store.take_question(digest)[0].last_answer["content"] for digest in store.question_digests(by_class=True)]
    assert Counter(order[:10]) == {"common": 6, "usual": 3, "rare": 1} and {*order[-4:]} == {*sizes}
