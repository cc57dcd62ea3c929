import itertools
import re
import subprocess
import sys

import pytest

from jobs import job_names, settings_class
from jobs.__main__ import main
from jobs.qat.settings import QatSettings
from shared.config.parsing import parse_settings
from shared.config.settings import flag
from shared.errors import InputError
from tests.helpers import ROOT


def parse(*argv):
    return parse_settings("qat", QatSettings, argv)


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return f"--config={tmp_path / 'c.yaml'}"

    return write


def test_flags_beat_the_environment_which_beats_the_file(config, monkeypatch):
    file = config("layers: [1, 2]\nseed: 1\nalpha: 1e-2\n")
    monkeypatch.setenv("STROP_SEED", "2")
    monkeypatch.setenv("STROP_LAYERS", "3,4")
    settings = parse("--layers", "5-6", file)
    assert (settings.layers, settings.seed, settings.alpha) == ("5,6", 2, 0.01)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("7,8", [7, 8]), ("8, 7,", [7, 8]), ("[7, 8]", [7, 8]), ("0-3,9", [0, 1, 2, 3, 9]), ("ALL", list(range(10)))],
)
def test_layers(text, numbers):
    assert parse("--layers", text).layer_numbers(10) == numbers


@pytest.mark.parametrize("text", [",", "-1", "3-1", "7 8", "7.5", "seven", "0-99999999999"])
def test_bad_layers(text):
    with pytest.raises(InputError, match="such as 7,8"):
        parse(f"--layers={text}")


def test_a_misspelt_name_gets_a_suggestion_wherever_it_stands(config, monkeypatch):
    with pytest.raises(InputError, match="Did you mean --layers"):
        parse("--layer", "7")
    with pytest.raises(InputError, match=r"line 2.*Did you mean layers"):
        parse(config("seed: 1\nlayrs: 7\n"))
    monkeypatch.setenv("STROP_LAYER", "7")
    with pytest.raises(InputError, match="Did you mean STROP_LAYERS"):
        parse()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nseed: 2", "set twice"),
        ("- seed", "setting: value"),
        ("seed: [1", "cannot be read"),
        ("alpha: .nan", "alpha in"),
        ("layers: [[7]]", "nested too deeply"),
        ("convert: true", "--student"),
    ],
)
def test_a_bad_file_names_its_fault(config, text, cause):
    with pytest.raises(InputError, match=cause):
        parse(config(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_in_a_file_are_not_retyped(config, encoding):
    settings = parse(config("Data: 1.10\r\nmodel: no\r\nseed: 010\r\nmax-kl:\r\n", encoding))
    assert (settings.data, settings.model, settings.seed, settings.max_kl) == ("1.10", "no", 10, 1.0)


def test_switches():
    assert [parse(*argv).rotate for argv in ([], ["--rotate"], ["--no-rotate"], ["--rotate=0"])] == [None, 1, 0, 0]


def test_a_runs_settings_file_gives_the_same_run(finished_qat, capsys):
    assert main(["qat", "--config", str(finished_qat / "settings.yaml"), "--out", str(finished_qat)]) == 0
    assert "holds this run already" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("jobs/*/recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_loads_by_name_and_by_path(recipe):
    job = recipe.parts[-3]
    loaded = [parse_settings(job, settings_class(job), ["--config", name]) for name in (recipe.stem, str(recipe))]
    assert loaded[0] == loaded[1] != settings_class(job)()


@pytest.mark.parametrize("job", job_names())
@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("--sed=1", 2)])
def test_help_and_errors_come_before_torch_is_imported(job, argument, code):
    command = [sys.executable, "-X", "importtime", "-m", f"jobs.{job}", argument]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == code and "--seed" in process.stdout + process.stderr
    assert " torch" not in process.stderr and "Traceback" not in process.stderr


def test_an_unknown_job(capsys):
    assert main(["qta"]) == 2
    assert "Did you mean qat?" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["data", "columns", "config", "dry_run"])
def test_an_empty_value_is_refused(monkeypatch, name):
    with pytest.raises(InputError, match="is empty"):
        parse(f"--{name.replace('_', '-')}=")
    monkeypatch.setenv(f"STROP_{name.upper()}", "")
    with pytest.raises(InputError, match=f"STROP_{name.upper()} is empty"):
        parse()


@pytest.mark.parametrize(
    "text",
    [
        "seed: 1\nhf_token: [s3cret\n",
        'seed: 1\napi_key: "s3cret\n',
        "seed: 1\ntoken s3cret\n",
        "seed: 1\n  token s3cret\n",
        "seed: 1\ntoken: *s3cret\n",
        "seed: 1\ntoken=s3cret: 1\n",
        "seed: 1\n\ttoken: s3cret\n",
    ],
)
def test_a_secret_on_a_broken_line_is_not_shown(config, text):
    with pytest.raises(InputError, match=r"line 2|seed in") as raised:
        parse(config(text))
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("job", job_names())
def test_no_count_is_taken_that_would_overflow(job):
    kind = settings_class(job)
    counts = [name for name, field in kind.model_fields.items() if re.search(r"\bint\b", str(field.annotation))]
    assert len(counts) > 3
    for name, value in itertools.product(counts, ["1e30", str(10**30), str(2**63), "9" * 5000, "nan"]):
        with pytest.raises(InputError, match=flag(name)) as refusal:
            parse_settings(job, kind, [f"{flag(name)}={value}"])
        assert len(str(refusal.value)) < 300
