"""Which rows a step trains on. It is a function of the step alone, so a resumed run goes on with the same rows."""

import math
from functools import lru_cache
from typing import Any

import numpy as np


@lru_cache(maxsize=1)
def _epoch_order(rows: int, seed: int, epoch: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def rows_at(steps_taken: int, rows: int, batch_size: int, seed: int) -> list[int]:
    epoch, position = divmod(steps_taken, math.ceil(rows / batch_size))
    return list(_epoch_order(rows, seed, epoch)[position * batch_size :][:batch_size])
