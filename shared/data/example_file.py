"""Tokenised examples in a mapped file, so that memory does not grow with them."""

import shutil
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shared.data.example import Example


class ExampleFile(Sequence[Example]):
    """Each token is stored as twice its id, plus one where it is trained. `shared_as` hands it to other ranks."""

    def __init__(self, path: Path, examples: Iterable[Example]) -> None:
        self._path, self._ends, self.trained_tokens = path, array("q", [0]), 0
        with path.open("wb") as file:
            for example in examples:
                file.write((np.array(example.ids, np.uint32) * 2 + np.array(example.is_answer, np.uint32)).tobytes())
                self._ends.append(self._ends[-1] + len(example.ids))
                self.trained_tokens += example.trained_tokens

    def shared_as(self, path: Path) -> str:
        """Put the examples where `ExampleFile.opened` finds them in another process."""
        if path != self._path:
            shutil.copyfile(self._path, path)
        path.with_suffix(".ends").write_bytes(array("q", [self.trained_tokens]).tobytes() + self._ends.tobytes())
        return str(path.absolute())

    @classmethod
    def opened(cls, name: str) -> "ExampleFile":
        examples = cls.__new__(cls)
        examples._path, examples._ends = Path(name), array("q", Path(name).with_suffix(".ends").read_bytes())
        examples.trained_tokens = examples._ends.pop(0)
        return examples

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        start, end = self._ends[index : index + 2]
        stored = np.memmap(self._path, np.uint32, "r", offset=4 * start, shape=(end - start,))
        return Example((stored >> 1).tolist(), (stored & 1).astype(bool).tolist())

    def lengths(self) -> Any:
        return np.diff(self._ends)
