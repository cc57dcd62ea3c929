import pytest

from tests.conftest import runner
from tests.helpers import QUICK_LIVE
from tests.servers import FaultyEngine, serving


@pytest.fixture
def engine(tiny_model, tmp_path):
    engine = FaultyEngine(tiny_model(), tmp_path / "share")
    with serving(engine) as url:
        engine.place = {"server": url, "share_dir": tmp_path / "share"}
        yield engine


@pytest.fixture
def live(engine, tmp_path):
    return runner("live", QUICK_LIVE | engine.place, tmp_path)
