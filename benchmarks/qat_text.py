"""Maths, code and prose for the qat benchmark: one set of rows to calibrate on, and another to score."""

import itertools
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from shared.data.reading import read_rows
from shared.data.rows import RowCounts
from shared.data.sources import find_source

_CHARACTERS = {"maths": 850, "code": 1150, "prose": 1150}  # about 256 tokens
_CALIBRATION_ROWS, _HELD_OUT_ROWS = 18, 5  # of each kind
_STRIDE = 4  # rows are this far apart, so that they cover several subjects
_MODULES = ("textwrap", "fractions", "tempfile", "gzip", "pprint", "cmd", "bdb", "netrc", "glob", "ftplib", "base64")


def _texts(source: str) -> Iterator[str]:
    for row in read_rows(find_source(source), {}, RowCounts()):
        yield row.text or "\n".join(message["content"] for message in row.messages or ())


def write_rows(gsm8k: str, wikitext: str, folder: Path) -> dict[str, list[str]]:
    """Write calibration.jsonl and held-out.jsonl, and return the held-out texts by kind."""
    library = Path(sysconfig.get_path("stdlib"))
    whole = {
        "maths": "\n\n".join(itertools.islice(_texts(gsm8k), 400)),
        "code": "".join((library / f"{name}.py").read_text() for name in _MODULES),
        "prose": "\n".join(itertools.islice(_texts(wikitext), 2000)),
    }
    calibration, held_out = [], {}
    for kind, size in _CHARACTERS.items():
        pieces = [whole[kind][start : start + size] for start in range(0, len(whole[kind]), _STRIDE * size)]
        calibration += pieces[:_CALIBRATION_ROWS]
        held_out[kind] = pieces[_CALIBRATION_ROWS + 2 :][: 2 * _HELD_OUT_ROWS : 2]
    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in (("calibration", calibration), ("held-out", list(itertools.chain(*held_out.values())))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return held_out
