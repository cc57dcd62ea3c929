import csv
import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from jobs.bench import api, cache, distillation, timing, verify
from jobs.bench.data import Data
from jobs.bench.plan import Plan
from shared.model.loading import open_model
from shared.model.tiny import save_tiny_model
from tests.helpers import lines_of, report_of, signal_at, statuses, strop, token_rows, write_rows
from tests.published import changed_copy, save_published


def heads(folder, name="q25"):
    return json.loads((folder / f"plan-{name}.json").read_text())["global_heads"]


def test_a_sweep_gives_a_line_for_each_cell_and_variant(bench, capsys):
    folder = bench(global_heads="0.5,0.25", prefix_lengths="24,40", batch_sizes="1,3", warmup=1)
    results = lines_of(folder / "results.jsonl")
    cells = [
        (prefix, batch, name) for prefix in (24, 40) for batch in (1, 3) for name in ("stock", "dense", "q25", "q50")
    ]
    assert [(each["prefix_length"], each["batch_size"], each["variant"]) for each in results] == cells
    stock, dense, q25, _ = results[-4:]
    assert stock["persistent_kv_bytes"] == dense["persistent_kv_bytes"] == 2 * 3 * 64 * 4 * 4 * 43
    assert q25["persistent_kv_bytes"] == 2 * 3 * 64 * 4 * (43 + 3 * 10)
    assert q25["decode_speedup_vs_dense"] == q25["decode_tokens_per_second"] / dense["decode_tokens_per_second"]
    weights = 4 * (512 * 64 + 2 * (64 * (2 * 256 + 2 * 128 + 3 * 64) + 2 * 64))
    limit = (weights + dense["persistent_kv_bytes"]) / (weights + q25["persistent_kv_bytes"])
    assert q25["decode_limit_vs_dense"] == pytest.approx(limit)
    speeds = [each for each in report_of(folder)["figures"] if "speed" in each["label"]]
    assert len(speeds) == 2 and all("perplexity" in each["detail"] for each in speeds)
    assert len(q25["samples"]["prefill_seconds"]) == 2 and q25["peak_memory_bytes"] > 0
    with (folder / "results.csv").open() as file:
        assert [row["variant"] for row in csv.DictReader(file)] == [name for *_, name in cells]
    assert set(report_of(folder)["metrics"]["quality"]) == {"dense", "q25", "q50", "q25-random1", "q50-random1"}
    assert "decode tok/s" in capsys.readouterr().out


def test_variants_take_turns_on_distinct_rows(bench, monkeypatch):
    order, run_once = [], timing._run_once

    def watched(model, plan, ids, *rest):
        assert len({tuple(row) for row in ids.tolist()}) == 4
        order.append("stock" if plan is None else "dense" if plan.is_global.all() else "q25")
        return run_once(model, plan, ids, *rest)

    monkeypatch.setattr(timing, "_run_once", watched)
    bench(batch_sizes=4)
    assert order == ["stock", "dense", "q25", "dense", "q25", "stock"]


def one_short(patch):
    patch.setattr(
        verify,
        "SplitDecoder",
        lambda model, plan, *rest: cache.SplitDecoder(model, replace(plan, window=plan.window - 1), *rest),
    )


def stuck_ring(patch):
    patch.setattr(cache, "ring_slots", lambda positions, sinks, window: positions.clamp_max(sinks + window - 1))


def overwritten_sinks(patch):
    patch.setattr(cache, "ring_slots", lambda positions, sinks, window: positions % (sinks + window))


def wrong_scale(patch):
    causal = cache.causal_attention
    patch.setattr(cache, "causal_attention", lambda query, key, value, scale: causal(query, key, value, 1.01 * scale))


@pytest.mark.parametrize("fault", [one_short, stuck_ring, overwritten_sinks, wrong_scale])
@pytest.mark.plants("gate_*")
def test_a_faulty_cache_fails_the_gate_and_is_never_timed(bench, monkeypatch, fault):
    fault(monkeypatch)
    monkeypatch.setattr(timing, "time_cell", lambda *_: pytest.fail("it was timed"))
    folder = bench(expect=3)
    failing = "dense" if fault is wrong_scale else "q25"  # after dense has failed, no plan is made
    assert statuses(folder) == {"gate_dense": "passed", f"gate_{failing}": "failed"}
    assert report_of(folder)["metrics"]["gate"][failing]["max_logit_difference"] > 1e-3
    assert not (folder / "results.jsonl").exists()


@pytest.mark.plants("kv_bytes")
def test_a_cache_that_only_looks_small_fails(bench, monkeypatch):
    init = cache.SplitDecoder.__init__

    def with_views(self, *arguments):
        init(self, *arguments)
        self._stores[0][1] = torch.cat([self._stores[0][1]] * 2)[:2]

    monkeypatch.setattr(cache.SplitDecoder, "__init__", with_views)
    assert statuses(bench(expect=3, global_heads=0))["kv_bytes"] == "failed"


def test_the_timed_precision_is_reported_beside_the_gate(bench):
    figures = report_of(bench(dtype="bf16", prefill_chunk=7))["metrics"]["gate"]
    assert figures["q25"]["max_logit_difference"] < 1e-3 < figures["q25-bf16"]["max_logit_difference"] < 0.5


@pytest.mark.plants("timed")
def test_a_cell_that_runs_out_of_memory_is_recorded_and_the_sweep_goes_on(bench, monkeypatch):
    prefill = timing._StockDecoder.prefill
    too_much = lambda self, ids: torch.empty(2**50) if len(ids) == 1 else prefill(self, ids)  # noqa: E731
    monkeypatch.setattr(timing._StockDecoder, "prefill", too_much)
    results = lines_of(bench(batch_sizes="1,2") / "results.jsonl")
    assert [each["status"] for each in results] == ["out of memory", *["ok"] * 5]
    monkeypatch.setattr(timing, "available_memory", lambda: 1)
    assert statuses(bench("none", expect=3))["timed"] == "failed"


def test_finished_cells_survive_an_interruption(bench, monkeypatch):
    cells = signal_at(monkeypatch, timing, "time_cell", 2, signal.SIGTERM)
    [saved] = lines_of(bench(expect=143, batch_sizes="1,2,3") / "metrics.jsonl")
    assert lines_of(bench(batch_sizes="1,2,3") / "results.jsonl")[:3] == saved["results"]
    assert len(cells) == 3 + 1


@pytest.mark.parametrize(
    ("factor", "regressions", "code"), [(1e-3, 0, 0), pytest.param(1e3, 6, 3, marks=pytest.mark.plants("baseline"))]
)
def test_a_baseline_flags_what_is_slower(bench, tmp_path, factor, regressions, code):
    results = lines_of(bench("old") / "results.jsonl")
    for result in results:
        result["samples"] = {key: [factor * value for value in values] for key, values in result["samples"].items()}
    write_rows(tmp_path / "old/results.jsonl", results)
    assert report_of(bench(baseline=tmp_path / "old"))["metrics"]["regressions"] == regressions
    strict = bench("strict", expect=code, baseline=tmp_path / "old", fail_on_regression=True, window=9)
    assert (strict / "results.jsonl").exists() and "window was 8" in report_of(strict)["notes"][0]


def test_a_plan_reads_back(bench):
    first = bench("first", window=12, global_heads=0.5)
    again = bench(plan=first / "plan-q50.json", window=None, sinks=None)
    assert (again / "plan-q50.json").read_text() == (first / "plan-q50.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_duo_attention_pattern_is_clipped_and_ranked_over_the_whole_model(bench, tmp_path, encoding):
    pattern = tmp_path / "pattern"
    pattern.mkdir()
    (pattern / "full_attention_heads.tsv").write_bytes("0.1\t1.0e0\r\n1.7\t-0.2\r\n\r\n".encode(encoding))
    (pattern / "config.json").write_bytes('{"sink_size": 3, "recent_size": 10, "lr": 0.02}'.encode(encoding))
    folder = bench(plan=pattern, global_heads="0.25,0.75", sinks=None, window=None)
    assert (heads(folder), heads(folder, "q75")) == ([[1], []], [[0, 1], [0]])
    assert json.loads((folder / "plan-q25.json").read_text())["window"] == 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"global_heads": [[0]]}, "has 1 layers of 2 KV heads, and the model has 2 of 2"),
        ({"global_heads": [[2], []]}, "a head beyond 1"),
        ({"window": 0}, "window: Input should be greater"),
        ({"format": 2}, "format"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(bench, tmp_path, capsys, change, cause):
    plan = {"format": 1, "sinks": 2, "window": 8, "kv_heads": 2, "global_heads": [[0], []]}
    assert not bench(expect=2, plan=write_rows(tmp_path / "plan.json", [plan | change])).exists()
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prefix_lengths": "24,4094"}, "needs 4097 tokens, and the model's context is 4096"),
        ({"repeats": 0}, "--repeats"),
        ({"global_heads": 25}, "less than or equal to 1"),
        ({"window": 90}, "no room for a pass key"),
        ({"granularity": "layer"}, "vLLM keeps no sink tokens"),
        ({"task_lengths": 5000}, "Lower --task-lengths"),
        ({"baseline": "nowhere"}, "Cannot read"),
    ],
)
def test_bad_settings_are_refused_before_any_work(bench, capsys, settings, cause):
    assert not bench(expect=2, **settings).exists()
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "config", "feature"),
    [
        ("mistral", {"sliding_window": 16}, "a native sliding window"),
        ("gemma2", {}, "soft-capped attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(bench, tmp_path, capsys, model_type, config, feature):
    assert not bench(expect=2, model=save_tiny_model(tmp_path / "model", model_type, **config)).exists()
    assert feature in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.integration)])
def test_a_published_model_with_a_vision_tower_is_planned_and_healed_on_its_full_layers(bench, tmp_path, kind):
    folder = bench(model=save_published(tmp_path / "model", kind), global_heads=0.5, heal_steps=12, heal_lr=2e-3)
    healed = api.load(folder / "model-q50", dtype="fp32")
    assert healed.plan.native and [len(each) for each in heads(folder, "q50")] == healed.plan.is_global.sum(1).tolist()
    assert set(statuses(folder).values()) == {"passed"} and len(healed.generate([5, 6, 7], 1)) == 1


def test_experts_are_timed_and_their_attention_is_healed(bench, narrow_model):
    folder = bench(model=narrow_model("qwen3_moe"), heal_steps=12, heal_lr=2e-3)
    assert statuses(folder)["gate_q25-healed"] == "passed"


def test_token_ids_need_no_tokenizer_and_too_few_are_refused(bench, tiny_model, token_data, tmp_path, capsys):
    bare = shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja", "tokenizer*"))
    assert report_of(bench(model=bare, data=token_data))["metrics"]["rows"] == 120
    bench("short", expect=2, data=write_rows(tmp_path / "short.jsonl", token_rows(3)))
    assert "Give more text" in capsys.readouterr().err
    bench("book", dry_run=True, data=write_rows(tmp_path / "book.jsonl", [{"text": "One long row. " * 200}]))


def test_longrope_is_held_to_the_context_in_which_cached_keys_stay_valid(bench, tmp_path, capsys):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32, "rope_theta": 1e4}
    config = {"rope_parameters": rope, "original_max_position_embeddings": 128, "pad_token_id": None}
    bench(expect=2, model=save_tiny_model(tmp_path / "model", "phi3", **config), prefix_lengths=200)
    assert "context is 128" in capsys.readouterr().err


def test_pass_keys_lie_beyond_the_window_and_only_their_digits_are_scored(tiny_model):
    source = open_model(str(tiny_model()))
    example = Data(source, [], [], 2048, 2048, Plan.dense(source.config, 4, 256)).with_pass_keys([400] * 2048, "seed")
    first = example.is_answer.index(True)
    digits = source.tokenizer.decode([token for token, scored in zip(*example, strict=True) if scored])
    assert len(example.ids) == 2048 and digits.isdigit() and len(digits) == 40
    hidden = source.tokenizer.decode(example.ids[4 : first - 256])
    assert all(digits[at : at + 5] in hidden for at in range(0, 40, 5))


@pytest.mark.parametrize("scoring", ["attribution", "probe", "gates"])
def test_scoring_prefers_a_head_that_looks_far_and_matters(bench, tiny_model, tmp_path, scoring):
    from safetensors.torch import save_file

    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.o_proj.weight"].zero_()
    weights["model.layers.1.self_attn.o_proj.weight"][:, :128] = 0
    # The other three heads change nothing, and with equal queries and keys they attend to the token itself.
    for layer, count in ((0, 2), (1, 1)):
        query, key = (weights[f"model.layers.{layer}.self_attn.{name}_proj.weight"] for name in "qk")
        query[: 128 * count] = 20 * key[: 64 * count].view(count, 1, 64, -1).expand(-1, 2, -1, -1).flatten(0, 2)
    save_file(weights, model / "model.safetensors")
    assert heads(bench(model=model, scoring=scoring, gate_steps=8, recompute=True)) == [[], [1]]


def test_healing_changes_only_the_affected_attention_and_its_folder_generates(bench, tiny_model, tmp_path):
    plan = {"format": 1, "sinks": 2, "window": 8, "kv_heads": 2, "global_heads": [[], [0, 1]]}
    given = {"model": tiny_model(), "plan": write_rows(tmp_path / "plan.json", [plan])}
    folder = bench(**given, heal_steps=60, heal_lr=3e-3, recompute=True)
    quality = report_of(folder)["metrics"]["quality"]
    assert quality["q50-healed"]["kl_from_dense"] < 0.97 * quality["q50"]["kl_from_dense"]
    before, after = (load_file(path / "model.safetensors") for path in (tiny_model(), folder / "model-q50"))
    assert all(torch.equal(before[key], after[key]) != ("layers.0.self_attn" in key) for key in before)

    for loaded in (
        api.load(folder / "model-q50", dtype="fp32"),
        api.load(tiny_model(), folder / "plan-q50.json", dtype="fp32"),
    ):
        prompt = loaded.tokenizer.encode("The river ran past the old mill")
        answer = replace(loaded, stop_ids=[]).generate(prompt, 20)
        assert replace(loaded, stop_ids=answer[:1]).generate(prompt) == answer[:1]
        wanted = verify.masked_logits(
            loaded.model, loaded.plan, torch.tensor([prompt + answer], device=loaded.model.device)
        )
        assert len(answer) == 20 and wanted[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer


@pytest.mark.plants("healed_*")
def test_healing_that_does_harm_fails(bench, monkeypatch):
    weights = distillation.best_weights
    monkeypatch.setattr(
        distillation, "best_weights", lambda *given: ((name, each + 0.1) for name, each in weights(*given))
    )
    folder = bench(expect=3, heal_steps=2)
    assert statuses(folder)["healed_q25"] == "failed" and not (folder / "model-q25").exists()


@pytest.mark.integration
def test_smoke_needs_no_network_and_a_dry_run_measures_nothing(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    assert strop("bench", smoke=True, out=tmp_path / "smoke") == 0
    assert report_of(bench(dry_run=True))["metrics"]["dense_kv_bytes"] == 2 * 2 * 4 * 27 * 64 * 4


def test_healing_keeps_a_head_of_its_own_though_the_config_says_tied(bench, tiny_model, tmp_path):
    model = changed_copy(tiny_model(hidden_size=64, intermediate_size=64), tmp_path / "model", tie_word_embeddings=True)
    healed = bench(model=model, heal_steps=2, random_plans=0) / "model-q25"
    assert torch.equal(*(load_file(each / "model.safetensors")["lm_head.weight"] for each in (model, healed)))
