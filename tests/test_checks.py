"""Each check has a quick test that plants its fault. conftest.py holds such a test to making that check fail."""

import pytest

from jobs import job_names
from tests.checks import checks_in, checks_of, planted_for


@pytest.mark.parametrize("job", job_names())
def test_every_check_in_the_code_has_its_planted_fault(job):
    assert checks_of(job) == planted_for(job) != set()


def test_a_check_is_found_however_it_is_made(tmp_path):
    lines = [
        'Check("a", status, "")',
        'Check.at_most(f"b_{n}", 1, 0, "")',
        'Check(name="c")',
        'Check(n, "skipped", "")',
    ]
    (path := tmp_path / "verify.py").write_text("\n".join(lines))
    assert checks_in(path) == {"a", "b_*", "c"}
    path.write_text('Check(name, "failed", "")')
    with pytest.raises(AssertionError, match="write the check's name out"):
        checks_in(path)
