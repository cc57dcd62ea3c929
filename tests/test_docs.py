"""What the docs take from the code, or offer as code, is true of it."""

import importlib
import math
import re

import pytest

from jobs import job_names, settings_class
from shared import cli
from shared.config.settings import JobSettings, flag
from shared.model.families import markdown_table
from tests.helpers import ROOT, flags, report_of


def test_the_table_of_model_families_is_the_one_that_the_jobs_go_by():
    assert markdown_table() in (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize("job", job_names())
def test_the_settings_that_may_change_on_resume_are_listed(job):
    rows = dict(re.findall(r"^\| (every job|`\w+`) \| (`--.*) \|$", (ROOT / "docs/running.md").read_text(), re.M))
    common, listed = (set(re.findall(r"`(--[a-z-]+)`", rows[name])) for name in ("every job", f"`{job}`"))
    assert common == set(map(flag, JobSettings.FREE_TO_CHANGE))
    assert common | listed == set(map(flag, settings_class(job).FREE_TO_CHANGE))


def test_the_skeleton_of_a_new_job_is_short_and_runs(tmp_path, monkeypatch):
    files = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S))
    assert sum(text.count("\n") for text in files.values()) < 60
    (tmp_path / "perplexity").mkdir()
    for name, text in files.items():
        (tmp_path / "perplexity" / name).write_text(text)
    monkeypatch.setattr("jobs.__path__", [str(tmp_path)])
    kind = importlib.import_module("jobs.perplexity.settings").PerplexitySettings

    assert cli.main(kind, flags(smoke=True, dry_run=True)) == 0
    assert cli.main(kind, flags(smoke=True, out=tmp_path / "failed")) == 3
    assert cli.main(kind, flags(smoke=True, max_perplexity=1e6, out=tmp_path / "run")) == 0
    # A random model is about as good as a uniform guess over its few hundred tokens.
    assert 4 < math.log(report_of(tmp_path / "run")["metrics"]["perplexity"]) < 8
