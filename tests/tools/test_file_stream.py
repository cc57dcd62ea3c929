import io
import json

import pytest

from tools.file_stream import RefusedError, receive, stream

FILES = {"a b.txt": b"x" * (2**20 + 1), "deep/é\n.bin": b"y", "empty": b""}


@pytest.fixture
def sent(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(content)
    chunks, count = stream(tmp_path / "source")
    chunks = list(chunks)
    assert len(chunks) == count
    return b"".join(chunks)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_join_those_that_are_there_and_replace_none_unasked(sent, tmp_path):
    (target := tmp_path / "target").mkdir()
    (target / "other").write_bytes(b"mine")
    for _ in range(2):
        assert files_in(receive(io.BytesIO(sent), target, False)) == FILES | {"other": b"mine"}
    (target / "empty").write_bytes(b"edited")
    with pytest.raises(RefusedError, match="OVERWRITE=1"):
        receive(io.BytesIO(sent), target, False)
    assert (target / "empty").read_bytes() == b"edited"
    assert files_in(receive(io.BytesIO(sent), target, True)) == FILES | {"other": b"mine"}


@pytest.mark.parametrize("damage", [lambda x: x[:-32], lambda x: x[:1000], lambda x: x.replace(b"xxx", b"xzx", 1)])
def test_a_damaged_copy_leaves_nothing(sent, tmp_path, damage):
    with pytest.raises(EOFError):
        receive(io.BytesIO(damage(sent)), tmp_path / "target", False)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("header", [{"path": "a", "sizes": {"../b": 0}}, {"path": "../a", "sizes": {"b": 0}}])
def test_no_name_leads_out_of_the_folder(header):
    with pytest.raises(RefusedError):
        receive(io.BytesIO(json.dumps(header).encode() + b"\n"), None, False)
