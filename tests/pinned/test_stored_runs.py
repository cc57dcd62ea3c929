"""Today's code on the run folders that releases wrote. Each test has them, and their inputs, at another path."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from jobs.bench import api
from shared.data.rows import Record
from shared.files import sha256
from shared.model.loading import load_model
from tests.helpers import lines_of, report_of, strop, token_rows, write_rows
from tests.later_release import become_a_later_release
from tests.pinned.record import located
from tests.servers import FaultyEngine, serving

RELEASE = Path(__file__).with_name("8838823")
RUNS = json.loads(RELEASE.with_suffix(".json").read_text())
FINISHED = [name for name, run in RUNS.items() if run["exit_code"] in (0, 3) and "dry_run" not in run["settings"]]
INTERRUPTED = [name for name, run in RUNS.items() if run["exit_code"] == 143]
# With the share by which another CPU's rounding may move each. The first of a job tells the held-out rows.
FIGURES = {
    "qat": {"kl_before": 1e-3, "held_out_tokens": 0, "training_tokens": 0, "kl_after": 0.1},
    "sft": {"eval_loss_before": 1e-5, "trained_tokens": 0, "eval_loss_after": 1e-3},
    "draft": {"lookup_acceptance_length": 0, "regenerated_tokens": 0, "acceptance_length": 0.1},
    "live": {"guard_loss_before": 1e-4, "server_loss_before": 1e-4, "server_loss_after": 3e-3, "updates": 0},
    "bench": {"quality": 2e-3, "results": 0},
}


class Recording:
    def __init__(self, folder, stack):
        self.folder, self.runs, self._stack = folder, folder / "runs", stack

    def serve(self, model="inputs/model"):
        """A new engine, and the settings that name it."""
        engine = FaultyEngine(self.folder / model, self.folder / "share")
        return engine, {"server": self._stack.enter_context(serving(engine)), "share_dir": self.folder / "share"}

    def repeat(self, name, **changes):
        """The exit code of the command that made this run."""
        job, settings = RUNS[name]["job"], located(RUNS[name]["settings"], self.folder) | {"out": self.runs / name}
        if job == "live" and "server" not in changes:
            settings |= self.serve()[1]
        return strop(job, **settings | changes)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    shutil.unpack_archive(RELEASE.with_suffix(".tar.xz"), folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


@pytest.fixture
def recording(unpacked, tmp_path):
    with ExitStack() as stack:
        yield Recording(shutil.copytree(unpacked, tmp_path / "moved"), stack)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leaves(value, path=()):
    """Each value within lists and objects, with the keys that lead to it."""
    if isinstance(value, dict):
        return [leaf for key, item in value.items() for leaf in leaves(item, (*path, key))]
    return [leaf for item in value for leaf in leaves(item, path)] if isinstance(value, list) else [(path, value)]


def fields_of(path):
    """The keys of each document in a JSON or JSON Lines file, without those that are paths or package names."""
    documents = lines_of(path) if path.suffix == ".jsonl" else [json.loads(path.read_bytes())]
    return [{keys for keys, _ in leaves(each) if keys[0] not in ("inputs", "environment")} for each in documents]


def serving_the_run(recording, name):
    """An engine in the state that a finished live run leaves."""
    engine, place = recording.serve()
    engine.model.load_state_dict(load_model(recording.runs / name / "model", False).state_dict())
    ledger = json.loads((recording.runs / name / "optimizer/notes.json").read_text())["ledger"]
    identity = json.loads((place["share_dir"] / "manifest.json").read_text())["id"]
    write_rows(place["share_dir"] / "ledger.json", [{"format": 1, "engine": identity, "ledger": ledger}])
    return engine, place


@pytest.mark.parametrize("name", FINISHED)
@pytest.mark.integration
def test_a_finished_run_ends_as_it_did_and_stays_as_it_is(recording, name, capsys, monkeypatch, tmp_path):
    become_a_later_release(monkeypatch, tmp_path / "samples")
    place = serving_the_run(recording, name)[1] if RUNS[name]["job"] == "live" else {}
    folder, before = recording.runs / name, contents(recording.runs / name)
    assert recording.repeat(name, **place) == RUNS[name]["exit_code"]
    assert "holds this run already" in "".join(capsys.readouterr())
    if name == RUNS[name]["job"]:
        assert recording.repeat(name, config=folder / "settings.yaml", **place) == 0
    assert contents(folder) == before


def assert_resumes_as_its_twin(recording, name):
    folder, twin = recording.runs / name, recording.runs / name.partition(".")[0]
    # A step that is taken again replaces its line, and a file that is made again has a new time.
    logs = {path: [line | {"stored": True} for line in lines_of(path)] for path in folder.rglob("metrics.jsonl")}
    for path, lines in logs.items():
        write_rows(path, lines)
    costly = ("answers-*", "layer-*", "scores.*", "before/*")
    kept = {path: path.stat().st_mtime_ns for pattern in costly for path in folder.glob(f"checkpoint/{pattern}")}
    answers = b"".join(path.read_bytes() for path in folder.rglob("regenerated.jsonl"))
    assert any(logs.values()) or kept or answers

    assert recording.repeat(name) == 0
    # A line is logged before its checkpoint is written, so the last one may come again.
    assert all(line in lines_of(path) for path, lines in logs.items() for line in lines[:-1])
    assert all(path.stat().st_mtime_ns == written for path, written in kept.items())
    assert not answers or (folder / "regenerated.jsonl").read_bytes().startswith(answers)

    report, stored = report_of(folder), report_of(twin)
    for metric, share in FIGURES[report["job"]].items():
        now, then = (dict(leaves(each["metrics"][metric])) for each in (report, stored))
        assert now == pytest.approx(then, rel=share, abs=share / 2 if metric == "quality" else 0), metric
    if report["job"] in ("sft", "draft", "live"):  # the later steps tell whether the optimiser's state was kept
        now, then = ([line["loss"] for line in lines_of(each / "metrics.jsonl")] for each in (folder, twin))
        assert now == pytest.approx(then, rel=5e-3, abs=1e-3)
    places = {*(key for key, value in RUNS[name]["settings"].items() if str(value)[0] == "@"), "server", "share_dir"}
    assert all(report["settings"][key] == value for key, value in stored["settings"].items() if key not in places)
    assert {each["name"] for each in report["checks"]} >= {each["name"] for each in stored["checks"]}
    for path in twin.rglob("*.json*"):
        if path.name != "run.json" and "config" not in path.name and "tokenizer" not in path.name:
            wanted = fields_of(path)
            for fields in fields_of(folder / path.relative_to(twin)):
                assert any(fields >= each for each in wanted), f"{path.name} has lost {wanted[0] - fields}"
    assert json.loads((folder / "run.json").read_text())["format"] == 3


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.release] * ("sharded" in name)) for name in INTERRUPTED]
)
@pytest.mark.integration
def test_an_interrupted_run_ends_as_an_unbroken_one_did_whatever_a_later_release_changes(
    recording, name, monkeypatch, tmp_path
):
    become_a_later_release(monkeypatch, tmp_path / "samples")
    assert_resumes_as_its_twin(recording, name)


@pytest.mark.integration
def test_it_is_found_without_out_and_only_by_its_own_command(recording, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(recording.runs / "sft-lora.training", tmp_path / "runs/sft/20260101-000000")
    assert recording.repeat("sft-lora.training", out=None, lr=None) == 0 and not (folder / "report.json").exists()
    assert recording.repeat("sft-lora.training", out=None) == 0 and (folder / "adapter").exists()


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("sft-lora.training", {"lr": None}, "--lr was 0.01 and is now 0.0002"),
        ("sft-lora.training", {"data": "@inputs/eval.jsonl", "eval_data": "@inputs/train.jsonl"}, "--data was"),
        ("sft-lora.training", {"eval_data": None}, "--eval-data was"),
        ("sft-lora.training", {"template": "alpaca"}, "--template was tools"),
        ("sft.training", {"data": "@inputs/train.jsonl"}, "--data was None"),
        ("sft.training", {"model": "@runs/sft/model"}, "--model was"),
        ("qat-refined.end-to-end", {"student": "@inputs/other.gguf"}, "--student was"),
    ],
)
def test_another_run_is_still_refused(recording, capsys, name, change, named):
    (recording.folder / "inputs/other.gguf").write_bytes((recording.runs / "qat/model.gguf").read_bytes() + bytes(32))
    before = contents(recording.runs / name)
    assert recording.repeat(name, **located(change, recording.folder)) == 2
    assert named in capsys.readouterr().err and contents(recording.runs / name) == before


def as_if_begun_with(folder, settings, inputs):
    """For commands that were not recorded. `inputs` changes run.json's entries as that release would have them."""
    record = json.loads((folder / "run.json").read_text())
    write_rows(
        folder / "run.json", [record | {"settings": record["settings"] | settings, "inputs": inputs(record["inputs"])}]
    )


def test_a_template_that_is_also_a_file_of_the_model_is_known_again(recording):
    template = recording.folder / "inputs/model/chat_template.jinja"
    entry = {"the template": sha256(template)}
    as_if_begun_with(recording.runs / "sft-lora", {"template": str(template)}, lambda inputs: inputs | entry)
    assert recording.repeat("sft-lora", template=template) == 0


def test_another_split_of_a_hub_data_set_is_refused(recording, monkeypatch):
    monkeypatch.setattr("shared.data.sources.hub_commit", lambda _: "0" * 40)
    monkeypatch.setattr("shared.data.sources.hub_records", lambda *_: (Record("", row) for row in token_rows()))

    def from_the_hub(inputs):
        return {name: x for name, x in inputs.items() if "sample:" not in name} | {"owner/rows:train": "0" * 40}

    as_if_begun_with(recording.runs / "sft", {"data": "owner/rows:train"}, from_the_hub)
    assert [recording.repeat("sft", data=f"owner/rows:{split}") for split in ("train", "test")] == [0, 2]


def test_live_resumes_only_with_its_own_optimiser_folder_and_without_out_only_on_its_own_inbox(
    recording, monkeypatch, tmp_path
):
    place = recording.serve()[1]
    own, other = (recording.runs / name / "optimizer" for name in ("live", "live-watch"))
    as_if_begun_with(recording.runs / "live.updating", {"optimizer_state": str(own)}, dict)
    assert recording.repeat("live.updating", optimizer_state=other, **place) == 2

    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(recording.runs / "live-watch.updating", tmp_path / "runs/live/20260101-000000")
    before = contents(folder)
    assert recording.repeat("live-watch.updating", out=None, **place) == 0 and contents(folder) == before


@pytest.mark.parametrize("name", ["draft-regenerated", "draft-trained"])
def test_draft_goes_on_with_its_later_stages(recording, name):
    assert recording.repeat(name, stages=None) == 0
    report, stored = report_of(recording.runs / name), report_of(recording.runs / "draft")
    assert report["outputs"]["regenerated.jsonl"] == stored["outputs"]["regenerated.jsonl"]
    assert report["metrics"]["acceptance_length"] == pytest.approx(stored["metrics"]["acceptance_length"], rel=0.1)


def test_a_failed_run_is_judged_again_and_a_dry_run_gives_way(recording):
    before = report_of(recording.runs / "sft-failed")["metrics"]
    assert recording.repeat("sft-failed", min_stop_share=0) == 0
    after = report_of(recording.runs / "sft-failed")["metrics"]
    assert after["trained_tokens_per_second"] == before["trained_tokens_per_second"]
    assert after["eval_loss_after"] == pytest.approx(before["eval_loss_after"], rel=1e-4)
    assert recording.repeat("sft", out=recording.runs / "sft-dry") == 0


@pytest.mark.parametrize(
    ("like", "inputs"),
    [
        ("bench-sizes", {"model": "@runs/sft/model", "window": 8, "length": 96}),
        ("qat", {"model": "@runs/sft-lora/model", "data": "@runs/draft/regenerated.jsonl", "layers": 1}),
        ("sft", {"model": "@runs/bench/model-q25", "data": "@runs/draft/regenerated.jsonl"}),
        ("draft", {"data": "@runs/draft/regenerated.jsonl", "stages": "train"}),
        ("qat-refined", {"student": "@runs/qat-converted/model.gguf"}),
        ("qat-converted", {"student": "@runs/qat-refined/model.gguf"}),
    ],
)
def test_models_files_and_answers_feed_a_new_run(recording, tmp_path, like, inputs):
    given = located(inputs, recording.folder)
    assert recording.repeat(like, out=tmp_path / "new", **given) == 0
    read = report_of(tmp_path / "new")["inputs"]
    assert all(any(name.startswith(str(x)) for name in read) for x in given.values() if isinstance(x, Path))


def test_the_drafter_is_judged_as_it_was(recording, tmp_path):
    stored, new = recording.runs / "draft", tmp_path / "new"
    assert recording.repeat("draft", out=new, drafter=stored / "drafter", stages="evaluate") == 0
    now, then = (report_of(each)["metrics"]["acceptance_length"] for each in (new, stored))
    assert now == pytest.approx(then, rel=0.1)


def test_the_adapter_loads_in_peft(recording):
    stored, ids = recording.runs / "sft-lora", torch.tensor([[1, 50, 2, 9]])
    base, merged = (load_model(each, False).float() for each in (recording.folder / "inputs/model", stored / "model"))
    untuned, tuned = base(ids).logits, merged(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, stored / "adapter")
    assert (adapted(ids).logits - tuned).norm() < 0.1 * (untuned - tuned).norm()


def test_the_plan_the_results_and_the_healed_model_are_read_back(recording, tmp_path):
    stored = recording.runs / "bench"
    assert recording.repeat("bench-planned", out=tmp_path / "new", batch_sizes="1,2") == 0
    assert (tmp_path / "new/plan-q25.json").read_text() == (stored / "plan-q25.json").read_text()
    assert report_of(tmp_path / "new")["metrics"]["compared_with_baseline"] == 6
    heads = json.loads((stored / "plan-q25.json").read_text())["global_heads"]
    planned = api.load(recording.folder / "inputs/model", stored / "plan-q25.json")
    for model in (planned, api.load(stored / "model-q25")):
        assert [row.nonzero()[:, 0].tolist() for row in model.plan.is_global] == heads
        assert (model.plan.sinks, model.plan.window, len(model.generate("The river", 1))) == (2, 8, 1)


def test_a_live_run_is_rolled_back(recording):
    engine, place = serving_the_run(recording, "live")
    assert not engine.holds(engine.loaded)
    assert strop("live", rollback=recording.runs / "live", **place) == 0
    assert engine.holds(engine.loaded)


@pytest.mark.integration
def test_live_goes_on_from_a_runs_model_with_its_optimiser_and_its_learnt_files(recording, tmp_path):
    place = recording.serve("runs/live-watch/model")[1] | {"model": None, "out": tmp_path / "new"}
    assert recording.repeat("live-watch", data=recording.folder / "inputs/train.jsonl", **place) == 0
    assert report_of(tmp_path / "new")["metrics"]["updates"] == 3  # for --data, and none for the watched file
    assert load_file(tmp_path / "new/optimizer/optimizer-0.safetensors")["steps"] == 3 + 3


@pytest.mark.integration
def test_a_run_of_format_2_keeps_the_rules_that_it_began_with(recording):
    folder = recording.runs / "qat.layers"
    assert recording.repeat("qat.layers") == 0
    record, made = json.loads((folder / "run.json").read_text()), sha256(folder / "model.gguf")
    del record["written"], record["commits"], record["built_in"]["rotate"], record["settings"]["max_unusable"]
    write_rows(folder / "run.json", [record | {"format": 2, "defaults": record["defaults"][:-1]}])
    for name in ("report.json", "model.gguf", "README.md"):
        (folder / name).unlink()
    assert recording.repeat("qat.layers") == 0 and sha256(folder / "model.gguf") == made


def test_a_stored_run_is_overwritten_unless_its_output_has_changed(recording, capsys):
    (mine := recording.runs / "sft/model/mine.jinja").touch()
    assert recording.repeat("sft", overwrite=True) == 2 and "did not write" in capsys.readouterr().err
    mine.unlink()
    assert (
        recording.repeat("sft", overwrite=True, seed=1)
        == 0
        == report_of(recording.runs / "sft")["settings"]["seed"] - 1
    )
