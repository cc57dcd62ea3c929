"""Jobs meet only through files."""

import pytest

from tests.conftest import runner
from tests.helpers import QUICK_LIVE, report_of
from tests.servers import FaultyEngine, serving


@pytest.fixture(scope="module")
def trained_in_place(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    with serving(FaultyEngine(tiny_model(), folder / "share")) as url:
        return runner("live", QUICK_LIVE, folder)(server=url, share_dir=folder / "share")


@pytest.mark.parametrize(("job", "settings"), [("sft", {}), ("qat", {}), ("draft", {"taps": 0}), ("bench", {})])
@pytest.mark.integration
def test_the_model_that_live_saves_feeds_the_others(request, trained_in_place, job, settings):
    weights = trained_in_place / "model/model.safetensors"
    report = report_of(request.getfixturevalue(job)(model=weights.parent, **settings))
    assert report["status"] == "passed" and str(weights) in report["inputs"]
