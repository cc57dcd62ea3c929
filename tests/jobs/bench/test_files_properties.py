import csv
import json
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.bench.plan import Plan, read_ranking
from jobs.bench.results import compare_with_baseline, read_baseline, write_results
from shared.errors import InputError
from shared.run.report import Report
from tests.helpers import lines_of, write_rows

seeded = settings(derandomize=True, deadline=None, max_examples=60)
SPEEDS = ("prefill_tokens_per_second", "decode_tokens_per_second")
PLAN = {"format": 1, "share": 0.5, "sinks": 2, "window": 8, "kv_heads": 4, "global_heads": [[0, 3], [1, 2]]}
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.sampled_from(["", "3", "ok", 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries(dict.fromkeys(SPEEDS, inner)),
    max_leaves=6,
)


def grids(cells):
    return st.integers(1, 5).flatmap(
        lambda n: st.lists(st.lists(cells, min_size=n, max_size=n), min_size=1, max_size=4)
    )


def model(layers, heads):
    return SimpleNamespace(num_hidden_layers=layers, num_key_value_heads=heads, max_position_embeddings=2**14)


def result(samples=(2.0, 3.0), **changes):
    cell = {"variant": "q25", "prefix_length": 24, "batch_size": 1, "status": "ok"}
    conditions = {"model": "m", "hardware": "cpu", "sinks": 2, "window": 8, "graphs": False, "prefill_chunk": 0}
    return cell | conditions | {"samples": dict.fromkeys(SPEEDS, samples)} | changes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@seeded
@given(grids(st.booleans()), st.integers(0, 99), st.integers(1, 9999), st.floats(0, 1))
def test_any_plan_reads_back_whatever_share_it_claims(folder, flags, sinks, window, share):
    Plan(torch.tensor(flags), sinks, window).write(folder / "plan.json", share)
    found = read_ranking(folder / "plan.json", model(len(flags), len(flags[0])))
    plan = Plan(torch.tensor(flags), found.sinks, found.window).keeping(found.share, found.scores)
    assert (plan.is_global.tolist(), plan.sinks, plan.window) == (flags, sinks, window)


@seeded
@given(
    grids(st.floats(-1, 2, width=32)),
    st.sampled_from(["{}", "{:.18e}", '"{}"']),
    st.sampled_from(["\t", " "]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_pattern_gives_its_clipped_scores(folder, scores, number_format, gap, line_end, encoding):
    pattern = folder / "pattern"
    pattern.mkdir(exist_ok=True)
    text = line_end.join(gap.join(map(number_format.format, row)) for row in scores)
    (pattern / "full_attention_heads.tsv").write_bytes(text.encode(encoding))
    (pattern / "config.json").write_text('{"sink_size": 4, "recent_size": 9, "lr": 0.1}', encoding)
    found = read_ranking(pattern, model(len(scores), len(scores[0])))
    assert found.scores.tolist() == [[min(1, max(0, score)) for score in row] for row in scores]
    assert (found.sinks, found.window, found.share) == (4, 9, None)


@seeded
@given(st.sampled_from(list(PLAN)), JUNK)
def test_any_value_in_a_plan_is_refused_or_means_what_it_says(folder, key, item):
    stored = PLAN | {key: item}
    try:
        found = read_ranking(write_rows(folder / "plan.json", [stored]), model(2, 4))
    except InputError as error:
        assert "plan.json" in str(error)
    else:
        assert (found.sinks, found.window) == (int(stored["sinks"]), int(stored["window"]))
        heads = [set(row.nonzero().flatten().tolist()) for row in found.scores]
        assert heads == [set(map(int, row)) for row in stored["global_heads"]]


@pytest.mark.parametrize("kind", [int, bool])
def test_a_flag_for_each_head_is_not_taken_for_head_numbers(tmp_path, kind):
    flags = [list(map(kind, row)) for row in ([0, 0, 0, 1], [0, 0, 1, 1])]
    with pytest.raises(InputError, match="the numbers of the global"):
        read_ranking(write_rows(tmp_path / "plan.json", [PLAN | {"global_heads": flags}]), model(2, 4))


@seeded
@given(
    st.dictionaries(st.integers(1, 99), st.lists(st.floats(1e-3, 1e9), min_size=1, max_size=3), min_size=1), st.text()
)
def test_any_results_serve_as_a_baseline(folder, samples, name):
    results = [result(each, batch_size=batch, model=name) for batch, each in samples.items()]
    write_results([*results, {"variant": "stock", "status": "out of memory"}], folder)
    baseline = read_baseline(str(folder))
    assert baseline.slowest == {("q25", 24, batch): dict.fromkeys(SPEEDS, min(each)) for batch, each in samples.items()}
    assert baseline.conditions["model"] == name and not baseline.regressions(results)
    slower = [result([0.9 * min(each)], batch_size=batch) for batch, each in samples.items()]
    assert len(baseline.regressions(slower)) == 2 * len(samples)


@seeded
@given(st.sampled_from(list(result())), JUNK)
def test_any_value_in_a_baseline_is_refused_or_can_be_compared(folder, key, item):
    try:
        baseline = read_baseline(str(write_rows(folder / "old.jsonl", [result(), result() | {key: item}])))
    except InputError as error:
        assert "old.jsonl is not a bench run's results (line 2" in str(error)
    else:
        report = Report()
        compare_with_baseline(report, [result()], baseline, must_pass=False)
        assert report.metrics["compared_with_baseline"] == 1
        assert all(0 <= speed < math.inf for speeds in baseline.slowest.values() for speed in speeds.values())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("[" * 100_000, "line 1"),
        (json.dumps(result([math.nan])), "finite"),
        (json.dumps(result("123")), "valid list"),
    ],
    ids=["empty", "deep", "NaN", "text"],
)
def test_a_baseline_that_would_hide_regressions_is_refused(tmp_path, text, cause):
    (tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_baseline(str(tmp_path))


def test_the_models_name_is_kept_but_reaches_no_spreadsheet(tmp_path):
    write_results([result(model='=SUM(1,"2")')], tmp_path)
    assert lines_of(tmp_path / "results.jsonl")[0]["model"] == '=SUM(1,"2")'
    [row] = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert row["variant"] == "q25" and "SUM" not in str(row)
