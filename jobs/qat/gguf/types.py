"""GGUF tensor types: those that the `gguf` package knows, and the ternary ones that it lacks."""

import math
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES


@dataclass(frozen=True)
class TensorType:
    name: str
    id: int
    group: int  # weights in one block
    block_bytes: int

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.group * self.block_bytes

    @property
    def ternary(self) -> bool:
        return self in FILE_TYPES


Q2_0 = TensorType("Q2_0", 42, 64, 18)
PQ2_0 = TensorType("PQ2_0", 142, 128, 34)
PTQ1_0 = TensorType("PTQ1_0", 143, 128, 28)
TQ1_0 = TensorType("TQ1_0", 34, 256, 54)
TQ2_0 = TensorType("TQ2_0", 35, 256, 66)
# The PrismML fork once wrote PQ2_0 blocks under the id that mainline then gave to Q2_0.
OLD_Q2_0 = TensorType("Q2_0_128", 42, 128, 34)

# The value of general.file_type for each ternary type.
FILE_TYPES = {Q2_0: 41, PQ2_0: 141, PTQ1_0: 143, TQ1_0: 36, TQ2_0: 37, OLD_Q2_0: 41}
# Types that are only read, and the written type that holds the same values.
SUCCESSORS = {OLD_Q2_0: PQ2_0, PTQ1_0: PQ2_0, TQ1_0: TQ2_0}

BY_ID = {int(kind): TensorType(kind.name, int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
BY_ID |= {kind.id: kind for kind in FILE_TYPES if kind != OLD_Q2_0}
BY_NAME = {kind.name.lower(): kind for kind in BY_ID.values()}
F32, F16, BF16, Q8_0 = (BY_NAME[name] for name in ("f32", "f16", "bf16", "q8_0"))

# The types that --size chooses from, which every llama.cpp and Ollama runs. Each has its squared error relative to the
# weights: measured under error feedback for those with a grid, and on Gaussian weights for those with a codebook.
_CODEBOOKS = {"iq1_s": 0.24, "iq1_m": 0.21, "iq2_xxs": 0.12, "iq2_xs": 0.091, "iq2_s": 0.062, "iq3_xxs": 0.033}
_OTHERS = {"q2_k": 0.085, "q3_k": 0.021, "iq4_xs": 0.0058, "iq4_nl": 0.0053, "q4_k": 0.0052, "q5_0": 0.0019}
_OTHERS |= {"q5_k": 0.0013, "q6_k": 0.00033, "q8_0": 0.00003, "f16": 0.0}
ERRORS = {BY_NAME[name]: error for name, error in (_CODEBOOKS | _OTHERS).items()}


def candidates(width: int, is_table: bool) -> list[TensorType]:
    """The types that a matrix may get. Not every back end looks up rows in a codebook type."""
    return [kind for kind in ERRORS if width % kind.group == 0 and not (is_table and kind.name.lower() in _CODEBOOKS)]
